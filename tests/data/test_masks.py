import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from swin_mm.data import check_dataset, read_dataset
from swin_mm.errors import UserError

RED, BLUE, BLACK = (250, 50, 83), (0, 0, 200), (0, 0, 0)


def stripes(files, **options):
    """The classes, and the labels of the first validation mask from left to right."""
    description = read_dataset(files.root, **options)
    row = description.label_map(description.splits["val"][0])[0].tolist()
    return description.classes, list(dict.fromkeys(row))


def resave(files, change):
    for path in sorted(files.root.glob("masks/*/*.png")):
        change(Image.open(path)).save(path)


@pytest.mark.parametrize("mode", ["L", "1", "RGB", "RGBA", "LA", "P", "I;16"])
def test_0_and_255_are_two_classes(files, semantic_scores, mode):
    files.masks([0, 255])
    resave(files, lambda mask: mask.convert(mode))
    assert stripes(files) == (["background", "foreground"], [0, 1])
    assert read_dataset(files.root).class_ids == [0, 255]
    assert semantic_scores(files.root, torch.zeros_like)["mIoU"] == 25


def test_0_is_a_class(files, semantic_scores):
    files.masks([0, 1])
    assert semantic_scores(files.root, torch.ones_like)["mIoU"] == 25


def test_values_are_kept_as_class_ids(files):
    files.masks([0, 1, 257, 255], dtype=np.uint16)
    assert stripes(files) == (["class 0", "class 1", "class 257"], [0, 1, 2, 255])
    assert read_dataset(files.root).class_ids == [0, 1, 257]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "\ufeffsky\r\nstreet lamp\r\ncar\r\n\r\n"),
        ("labels.txt", "__ignore__\nsky\nstreet lamp\ncar"),
        ("class_names.txt", "2 car\n0 sky\n1 street lamp\n255 void"),
        ("labelmap.txt", "# name:rgb\nsky:0,0,9::\nstreet lamp:9,0,0::\ncar:0,9,0::"),
        ("_classes.csv", "Pixel Value, Class\n0, sky\n1, street lamp\n2, car"),
        ("classes.csv", "My classes;\nname;id\nsky;0\nstreet lamp;1\n;\ncar;2"),
        ("classes.csv", "name\nsky\nstreet lamp\ncar"),
        ("classes.txt", "sky, street lamp, car"),
        ("id2label.json", {"1": "street lamp", "0": "sky", "2": "car"}),
    ],
)
def test_names_files(files, name, content):
    files.masks([2, 0, 255, 1])
    files.text(name, content)
    assert stripes(files) == (["sky", "street lamp", "car"], [2, 0, 255, 1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labelmap.txt", "ground:0,0,0::\nsea:0,0,200::\ntool:250,50,83::"),
        ("class_dict.csv", "name,r,g,b\nground,0,0,0\nsea,0,0,200\ntool,250,50,83"),
        ("label_colors.txt", "0 0 0\tground\n0 0 200\tsea\n250 50 83\ttool"),
    ],
)
@pytest.mark.parametrize("as_palette", [False, True])
def test_colours_map_to_classes(files, name, content, as_palette):
    files.masks([RED, BLACK, BLUE])
    files.text(name, content)
    if as_palette:
        resave(files, lambda mask: mask.quantize())
    assert stripes(files) == (["ground", "sea", "tool"], [2, 0, 1])
    assert read_dataset(files.root).palette == [BLACK, BLUE, RED]
    files.mask("masks/val/val1.png", [RED, (1, 2, 3)])
    with pytest.raises(UserError, match=r"val1\.png has colour \(1, 2, 3\)"):
        read_dataset(files.root)


def test_a_number_may_be_part_of_a_name_and_an_odd_line_is_named(files):
    files.masks([0, 1])
    files.text("classes.txt", "1 euro\n2 euro")
    assert stripes(files) == (["1 euro", "2 euro"], [0, 1])
    files.text("classes.txt", "a:0,0,0\nb:9,x,9\nc:1,2,3")
    with pytest.raises(UserError, match="not like the others: b:9,x,9"):
        read_dataset(files.root)


def test_palettes_that_differ_between_files_are_read_by_colour(files):
    files.masks([BLACK, RED, BLUE])
    files.mask("masks/val/val0.png", [BLUE, BLACK])

    def in_order_of_appearance(mask):
        pixels = mask.get_flattened_data()
        colours = list(dict.fromkeys(pixels))
        indexed = Image.new("P", mask.size)
        indexed.putpalette([channel for colour in colours for channel in colour])
        indexed.putdata([colours.index(pixel) for pixel in pixels])
        return indexed

    resave(files, in_order_of_appearance)
    assert stripes(files) == (["background", "#0000c8", "#fa3253"], [1, 0])


def as_jpeg(files):
    for path in list(files.root.glob("masks/*/*.png")):
        Image.open(path).save(path.with_suffix(".jpg"))
        path.unlink()


def smoothed(files):
    resave(files, lambda mask: mask.rotate(20, Image.Resampling.BILINEAR))


@pytest.mark.parametrize("harm", [as_jpeg, smoothed])
def test_blurred_black_and_white_masks_are_cut_at_128(files, harm):
    files.masks([0, 255, 0])
    harm(files)
    white = (np.array(Image.open(next(files.root.glob("masks/val/*")))) >= 128).sum()
    description = read_dataset(files.root)
    assert description.counts("val") == [2 * (64 * 48 - white), 2 * white]
    assert "two classes, cut at 128" in " ".join(description.problems)


@pytest.mark.parametrize(("harm", "cause"), [(as_jpeg, "is a JPEG"), (smoothed, "was smoothed")])
def test_blurred_masks_of_more_classes_are_refused(files, harm, cause):
    files.masks([0, 255, 100])
    harm(files)
    with pytest.raises(UserError, match=cause):
        read_dataset(files.root)


def test_a_label_beyond_the_classes_names_its_file(files, semantic_scores):
    files.masks([0, 1, 2])
    files.mask("masks/val/val1.png", [0, 7])
    with pytest.raises(UserError, match=r"masks/val/val1\.png has label 7"):
        semantic_scores(files.root, classes=["a", "b", "c"])
    files.text("classes.txt", "a\nb\nc")
    with pytest.raises(UserError, match=r"masks/val/val1\.png has value 7"):
        read_dataset(files.root)


def test_one_value_more_than_names_needs_a_flag(files):
    files.masks([0, 1, 2])
    files.text("classes.txt", "cat\ndog")
    with pytest.raises(UserError, match=r"--ignore-value 2.*--ignore-value 0.*--class-names"):
        read_dataset(files.root)
    assert stripes(files, ignore_value=2) == (["cat", "dog"], [0, 1, 255])
    assert stripes(files, ignore_value=0) == (["cat", "dog"], [255, 0, 1])
    assert stripes(files, class_names="floor,cat,dog") == (["floor", "cat", "dog"], [0, 1, 2])


def test_255_among_grey_levels_needs_a_flag(files):
    files.masks([0, 128, 255])
    with pytest.raises(UserError, match="--ignore-value -1"):
        read_dataset(files.root)
    assert stripes(files, ignore_value=255)[1] == [0, 1, 255]
    assert stripes(files, ignore_value=-1, class_names="a,b,c") == (["a", "b", "c"], [0, 1, 2])


def test_foreground_of_1_in_some_files_and_255_in_others_needs_a_flag(files):
    files.masks([0, 1])
    files.mask("masks/val/val0.png", [0, 255])
    with pytest.raises(UserError, match="--mask-threshold 1"):
        read_dataset(files.root)
    assert stripes(files, mask_threshold=1)[1] == [0, 1]


def test_masks_of_one_class_cannot_train(files):
    files.masks([0])
    with pytest.raises(UserError, match="nothing to learn"):
        check_dataset(files.root)


def test_a_mask_of_another_size_is_named(files):
    files.masks([0, 1])
    files.mask("masks/val/val1.png", [0, 1], (32, 24))
    description = check_dataset(files.root, max_lost=1)
    assert "masks/val/val1.png) is 64×48, its labels 32×24" in "".join(description.problems)
    assert len(description.splits["val"]) == 1
    assert read_dataset(files.root, size_mismatch="scale").counts("val") == [64 * 48] * 2


def test_a_mask_of_the_stored_pixels_turns_with_its_image(files):
    files.masks([0, 1, 2])
    files.image("images/val/val0.jpg", orientation=6)
    stored = Image.open(files.root / "masks/val/val0.png")
    stored.getexif()[0x0112] = 6
    description = read_dataset(files.root)
    upright = ImageOps.exif_transpose(stored)
    assert np.array_equal(description.label_map(description.splits["val"][0]), upright)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{s}/images/{n}.jpg", "{s}/masks/{n}.png"),
        ("road_segmentation/img_dir/{s}/{n}.png", "road_segmentation/ann_dir/{s}/{n}.png"),
        ("{s}/{n}.png", "{s}annot/{n}.png"),
        ("{s}/{n}.png", "{s}_labels/{n}_L.png"),
        ("{s}_images/img_{n}.JPG", "{s}_masks/mask_{n}.png"),
        ("{s}/{n}.jpg", "{s}/{n}_mask.png"),
        ("{s}/crack/Imgs/{n}.jpg", "{s}/crack/Imgs/{n}.png"),
        ("{s}/{n}_sat.jpg", "{s}/{n}_mask.png"),
        ("{s}/images/{n}.jpg", "{s}/GroundTruth/{n}.jpg.png"),
        ("images/{s}/scene{n}/0.jpg", "labels/{s}/scene{n}/0.png"),
        ("leftImg8bit/{s}/a/{n}_leftImg8bit.png", "gtFine/{s}/a/{n}_gtFine_labelIds.png"),
    ],
)
def test_arrangements(files, image, mask):
    expected = {}
    for split in ("train", "val"):
        for n in range(2):
            files.image(own := image.format(s=split, n=n))
            files.mask(mask.format(s=split, n=n), [0, 1])
            expected[split, files.root / own] = files.root / mask.format(s=split, n=n)
    splits = read_dataset(files.root).splits
    assert {(name, s.path): s.mask_path for name in splits for s in splits[name]} == expected


def test_voc_lists_give_the_splits(files):
    for name in ("a.1", "b 2", "c", "unlisted"):
        files.image(f"JPEGImages/{name}.jpg")
        files.mask(f"SegmentationClass/{name}.png", [0, 1])
        files.mask(f"SegmentationObject/{name}.png", [0, 1, 2])
    files.text("ImageSets/Segmentation/train.txt", "a.1\r\nc\r\n")
    files.text("ImageSets/Segmentation/val.txt", "b 2\r\n")
    files.text("ImageSets/Main/val.txt", "c\n")
    splits = read_dataset(files.root).splits
    stems = {name: [sample.path.stem for sample in samples] for name, samples in splits.items()}
    assert stems == {"train": ["a.1", "c"], "val": ["b 2"]}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("raw/scan_{n}.tif", "painted/scan_{n}_final.png"),
        ("case{n}/t1.png", "case{n}/drawn.png"),
        ("all/{n}a.png", "all/{n}b.png"),
    ],
)
def test_the_proposed_globs_read_any_other_layout(files, image, mask):
    for n in range(6):
        files.image(image.format(n=n))
        files.mask(mask.format(n=n), [0, 1])
    with pytest.raises(UserError, match="--images") as refusal:
        read_dataset(files.root)
    images, masks = re.search("--images '(.*)' --masks '(.*)'", str(refusal.value)).groups()
    samples = read_dataset(files.root, images=images, masks=masks).samples
    expected = {files.root / image.format(n=n): files.root / mask.format(n=n) for n in range(6)}
    assert {sample.path: sample.mask_path for sample in samples} == expected


@pytest.mark.parametrize(
    ("images", "masks"), [("a/**/*", "b/**/*-m.*"), ("a/*/*.jpg", "./b/*/*-M.png")]
)
def test_globs_pair_by_what_their_wildcards_match(files, images, masks):
    for name in ("train/x.1", "train/y", "val/x.1"):
        files.image(f"a/{name}.jpg")
        files.mask(f"b/{name}-m.png", [0, 1])
    splits = read_dataset(files.root, images=images, masks=masks).splits
    assert [sample.mask_path for sample in splits["val"]] == [files.root / "b/val/x.1-m.png"]
    with pytest.raises(UserError, match="matches no image"):
        read_dataset(files.root, images=images, masks="c/*")


def test_magnetic_tiles_are_two_classes_whatever_their_folders(shared):
    description = check_dataset(shared / "data/exports/magnetic_tile")
    assert description.classes == ["background", "foreground"]
    assert {sample.path.suffix for sample in description.samples} == {".jpg"}
    assert len(list(description.samples)) == 12
