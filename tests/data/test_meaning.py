"""A label means what the tool that wrote it meant."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from swin_mm.data import format_summary, geometry, inspect_dataset, read_dataset, summarise
from swin_mm.errors import UserError


def first(files, task=None, **options):
    description = read_dataset(files.root, task, **options)
    return description, description.splits["train"][0]


def square(label, low, high, **more):
    return dict(label=label, points=[[low, low], [high, low], [high, high], [low, high]], **more)


def labelme(files, *shapes):
    files.image("a.png")
    files.text("a.json", dict(imagePath="a.png", shapes=list(shapes)))


def test_labelmes_background_erases_only_what_was_drawn_before(files):
    labelme(files, square("ring", 2, 42), square("_background_", 12, 32), square("pin", 20, 24))
    assert [(i.area, i.box) for i in first(files)[1].instances] == [
        (1200, (2, 2, 42, 42)),
        (16, (20, 20, 24, 24)),
    ]
    description, sample = first(files, "semantic")
    assert description.label_map(sample)[[5, 15, 22], [5, 15, 22]].tolist() == [2, 0, 1]


def test_labelmes_later_shape_is_on_top_unless_it_would_hide_one(files):
    labelme(files, square("a", 0, 10), square("b", 20, 24), square("c", 5, 40))
    assert first(files, "semantic")[0].counts("train")[1:] == [100 - 25, 16, 35**2 - 16]


def test_labelmes_unknown_shapes_are_refused(files):
    labelme(files, square("a", 0, 10, shape_type="oriented_rectangle"))
    assert first(files)[1].instances[0].area == 100
    labelme(files, square("a", 0, 10, shape_type="cuboid"))
    with pytest.raises(UserError, match=r"a\.json.*'cuboid'"):
        first(files)


@pytest.mark.parametrize(
    ("fields", "box"),
    [
        (dict(bbox=[10, 20, 40, 8], attributes=dict(rotation=90.0)), (26, 4, 34, 44)),
        (dict(bbox=[10, 20, 40, 8], attributes=dict(rotation=0)), (10, 20, 50, 28)),
        (dict(bbox=[20, 14, 20, 20], attributes=dict(rotation=45)), (15.86, 9.86, 44.14, 38.14)),
        (dict(bbox=[10, 20, 50, 28], bbox_mode=0), (10, 20, 50, 28)),
        (dict(bbox=[10, 20, 40, 8], bbox_mode="BoxMode.XYWH_ABS"), (10, 20, 50, 28)),
        (dict(bbox=[30, 24, 40, 8, 90], bbox_mode=4), (26, 4, 34, 44)),
        (dict(bbox=[10, 20, 40, 8, 0.5]), None),
        (dict(bbox=[10, 20, 40, 8], angle=30), None),
        (dict(bbox=[0.1, 0.2, 0.4, 0.8], bbox_mode=3), None),
    ],
)
def test_a_field_that_changes_a_coco_box_is_applied_or_refused(files, fields, box):
    files.coco([files.annotation(segmentation=[]) | fields])
    if box is None:
        with pytest.raises(UserError, match=r"train1\.png has a box with an angle or a bbox_mode"):
            first(files)
    else:
        assert first(files)[1].instances[0].box == pytest.approx(box, abs=0.01)


def test_a_filled_box_turns_clockwise(files):
    files.coco(
        [files.annotation(box=(12, 22, 40, 4), segmentation=[], attributes={"rotation": 45})]
    )
    mask = first(files, box_only="fill")[1].instances[0].mask
    pixels = geometry.decode(geometry.to_rle(mask, (48, 64)))
    assert (pixels[34, 42], pixels[14, 42]) == (1, 0)  # its right end points down


def yolo(files, *rows, config=None):
    for n in range(3):
        files.image(f"images/{n}.png", (100, 100))
        files.text(f"labels/{n}.txt", "\n".join(rows))
    files.text(*(("data.yaml", config) if config else ("classes.txt", "fish")))


@pytest.mark.parametrize(
    ("rows", "has_mask"),
    [
        (["0 .5 .4 .4 .4 .87"], False),
        (["0 .5 .4 .4 .4", "0 .50 .4 .4 .4"], False),
        (["0 .5 .4 .4 .4 .35 .3 2 .65 .5 1"], False),
        (["0 .5 .4 .4 .4 .35 .3 2"], False),
        (["0 .3 .2 .7 .2 .7 .6 .3 .6"], True),
        (["0 .3 .2 .7 .2 .7 .6 .3 .6 .91"], True),
    ],
)
def test_yolo_rows(files, rows, has_mask):
    yolo(files, *rows)
    (instance,) = first(files)[1].instances
    assert instance.box == pytest.approx((30, 20, 70, 60))
    assert bool(instance.mask) == has_mask


def test_yolo_keypoints_without_visibility_are_a_question(files):
    yolo(files, "0 .5 .4 .4 .4 .35 .3 .65 .5")
    with pytest.raises(UserError, match="--yolo-rows keypoints or --yolo-rows polygons"):
        first(files)
    assert first(files, yolo_rows="keypoints")[0].task == "box"
    assert first(files, yolo_rows="polygons")[0].task == "instance"


def test_data_yaml_without_names_still_gives_the_splits(files):
    for place in ("day", "night"):
        files.image(f"images/{place}/{place}.png")
        files.text(f"labels/{place}/{place}.txt", "0 .5 .5 .2 .2")
    files.text("data.yaml", "train: images/day\nval: images/night\nnc: 2")
    description = read_dataset(files.root)
    assert [own[0].path.stem for own in description.splits.values()] == ["day", "night"]
    assert description.classes == ["class 0", "class 1"]


@pytest.mark.parametrize("names", [["name", "dob", "photo"], ["class", "b"], ["#", ",", '"', "#1"]])
def test_no_line_of_a_plain_list_is_taken_for_anything_but_a_class(files, names):
    yolo(files, "0 .5 .5 .2 .2")
    files.text("classes.txt", "# a comment\n" + "\n".join(names))
    assert read_dataset(files.root).classes == names


def test_names_files_that_number_the_classes_differently_are_named(files):
    yolo(files, "0 .5 .5 .2 .2", config="names: [cat, dog]")
    files.text("labels/classes.txt", "cat")
    assert read_dataset(files.root).classes == ["cat", "dog"]
    files.text("labels/classes.txt", "dog\ncat")
    with pytest.raises(UserError, match=r"dog is class 1 in data\.yaml and class 0 in labels/cl"):
        read_dataset(files.root)


def test_stray_pixels_do_not_make_white_unlabelled(files):
    files.masks([0, 255, 255, 255])
    for path in files.root.glob("masks/*/*.png"):
        mask = Image.open(path)
        mask.paste(1, (0, 0, 3, 1))
        mask.save(path)
    assert read_dataset(files.root).counts("val") == [16 * 96, 48 * 96]
    for path in files.root.glob("masks/*/*.png"):
        mask = Image.open(path)
        mask.paste(1, (0, 0, 3, 4))  # now it may be a rare class
        mask.save(path)
    with pytest.raises(UserError, match=r"but for 48 pixels.*--mask-threshold 128"):
        read_dataset(files.root)
    description = inspect_dataset(files.root, ignore_value=255)
    assert summarise(description)["splits"]["val"]["unlabelled"] == 0.75
    assert ["unlabelled", "75.0%", "75.0%"] in map(
        str.split, format_summary(description).split("\n")
    )


@pytest.mark.parametrize("kind", ["coco", "masks"])
def test_what_some_photos_show_about_exif_holds_for_all(files, kind):
    stored = np.zeros((48, 64), np.uint8)
    stored[8:24, 8:32] = 1
    files.coco([files.annotation(image=n) for n in (1, 2, 3)], splits=["train"], count=3)
    task = "semantic"
    if kind == "masks":
        (files.root / "annotations/train.json").unlink()
        for n in (1, 2, 3):
            Image.fromarray(stored).save(files.path(f"train_masks/train{n}.png"))

    def labels(**options):
        description = read_dataset(files.root, task, **options)
        samples = {s.path.name: s for own in description.splits.values() for s in own}
        return description.label_map(samples["train1.png"])

    files.image("train/train1.png", orientation=3)
    assert np.array_equal(labels(), stored)  # nothing shows otherwise
    files.image("train/train2.png", orientation=6)
    turned = Image.fromarray(stored)
    turned.getexif()[0x0112] = 3
    assert np.array_equal(labels(), ImageOps.exif_transpose(turned))
    files.image("train/train3.png", (48, 64), orientation=8)
    with pytest.raises(UserError, match=r"train2.* stored.*train3.* upright.*train1.*--exif"):
        labels()
    assert np.array_equal(labels(exif="upright"), stored)


@pytest.mark.parametrize("kinds", [["Ids"], ["TrainIds"], ["Ids", "TrainIds"]])
def test_cityscapes_has_its_19_classes(files, kinds):
    from mmseg.utils import get_classes

    for split in ("train", "val", "test"):
        files.image(f"leftImg8bit/{split}/ulm/{split}_leftImg8bit.png")
        for kind in kinds:
            values = [7, 26, 1, 9] if kind == "Ids" else [0, 13, 255, 255]
            name = f"gtFine/{split}/ulm/{split}_gtFine_label{kind}.png"
            files.mask(name, values[2:] if split == "test" else values)
    description, sample = first(files)
    assert description.classes == get_classes("cityscapes")
    assert description.label_map(sample)[0, ::16].tolist() == [0, 13, 255, 255]
    assert list(description.splits) == ["train", "val"]


def test_the_advice_for_unnamed_colours_works(files):
    files.masks([(0, 0, 0), (0, 200, 0), (200, 0, 0)])
    assert "write labelmap.txt, with `NAME:R,G,B`" in read_dataset(files.root).problems[0]
    files.text("labelmap.txt", "soil:0,0,0\nweed:200,0,0\ncrop:0,200,0")
    assert read_dataset(files.root).classes == ["soil", "weed", "crop"]


def test_a_field_of_view_is_not_taken_for_the_labels(files):
    for n in (21, 22):
        files.image(f"training/images/{n}_training.tif")
        files.mask(f"training/1st_manual/{n}_manual1.gif", [0, 0, 0, 255])
        files.mask(f"training/mask/{n}_training_mask.gif", [0, 255])
    with pytest.raises(UserError, match=r"two masks.*--annotations"):
        read_dataset(files.root)
    assert first(files, annotations="1st_manual")[0].counts("train") == [48 * 48, 16 * 48]
