"""Every file is used or named, and reading stops when faults cost too many."""

import random
import shutil

import pytest
from PIL import Image

from swin_mm.data import check_dataset, read_dataset
from swin_mm.data.splits import name_splits
from swin_mm.errors import UserError

ROW = "0 0.5 0.5 0.4 0.4"
TRIANGLE = dict(label="a", points=[[4, 4], [40, 4], [4, 40]])


def write(files, kind, count, ending="png"):
    """Returns each image's name, and that of its own label file if the format has one."""
    images = [f"images/{'val' if n % 4 == 3 else 'train'}/{n}.{ending}" for n in range(count)]
    labels = {}
    for n, image in enumerate(images):
        files.image(image)
        base = image.removesuffix(ending)
        if kind == "yolo":
            labels[image] = base.replace("images", "labels") + "txt"
            files.text(labels[image], ROW)
        elif kind == "masks":
            labels[image] = base.replace("images", "masks") + "png"
            files.mask(labels[image], [0, 1])
        elif kind == "labelme":
            labels[image] = base + "json"
            files.text(labels[image], dict(imagePath=f"{n}.{ending}", shapes=[TRIANGLE]))
    for split in ("train", "val") if kind == "coco" else ():
        own = [dict(id=n, file_name=name) for n, name in enumerate(images) if split in name]
        objects = [files.annotation(image=image["id"]) for image in own]
        content = dict(images=own, annotations=objects, categories=[dict(id=1, name="a")])
        files.text(f"{split}.json", content)
    return images, labels


def used(description):
    samples = [sample for own in description.splits.values() for sample in own]
    return {description.name(sample.path) for sample in samples}


KINDS = pytest.mark.parametrize("kind", ["coco", "yolo", "labelme", "masks"])


@KINDS
@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_to_a_file_it_is_used_or_named(files, kind, seed):
    images, labels = write(files, kind, 12)
    choose, notable = random.Random(seed), {}  # for each thing, names of which one must be said

    def on_an_image(image, harm):
        path = files.root / image
        notable[image] = [path.name, labels.get(image, image)]
        harm(path)

    harms = [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:90]),
        lambda path: path.rename(path.with_suffix(".heic")),
        lambda path: (path.unlink(), path.symlink_to("nowhere.png")),
    ]
    for image in choose.sample(images[4:], 3):
        on_an_image(image, choose.choice(harms))
    strays = ["elsewhere/x.jpg", "images/train/y.avif", "scans/z.dcm", "0.xml", "old_masks/q.png"]
    for name in choose.sample(strays, 3):
        files.image(name) if name.endswith(("jpg", "avif", "png")) else files.text(name, "<a/>")
        notable[name] = [name]
    description = check_dataset(files.root, max_lost=1)
    said = " ".join(description.problems)
    assert used(description) >= set(images) - notable.keys()
    for thing, names in notable.items():
        names += [thing.replace(".png", ".heic")]
        assert thing in used(description) or any(name in said for name in names), thing
    with pytest.raises(UserError, match=r"3 of the 12 labelled images.*--max-lost"):
        read_dataset(files.root)


@KINDS
def test_a_tenth_may_be_lost_and_unlabelled_images_never_count(files, kind):
    images, _ = write(files, kind, 10)
    (files.root / images[0]).unlink()
    for n in range(20):
        files.text(f"unlabelled/{n}x.jpg", "not even an image")
    assert len(used(read_dataset(files.root))) == 9


@KINDS
@pytest.mark.parametrize("ending", ["avif", "gif", "jp2", "ppm"])
def test_other_image_formats_are_read(files, kind, ending):
    images, _ = write(files, kind, 4, ending)
    assert used(check_dataset(files.root)) == set(images)


def test_a_raw_file_beside_its_jpeg_is_named_and_costs_nothing(files):
    images, _ = write(files, "yolo", 4, "jpg")
    for image in images:
        files.text(image.replace("jpg", "CR2"), "raw")
    description = check_dataset(files.root)
    assert used(description) == set(images)
    assert "Pictures in a format that is not read (4)" in " ".join(description.problems)


def test_images_whose_labels_a_flag_excludes_are_not_background(files):
    images, labels = write(files, "yolo", 8)
    description = read_dataset(files.root, annotations="/0.,/1.,/3.")
    assert used(description) == {images[0], images[1], images[3]}
    assert f"left out by --annotations (5): {labels[images[2]]}" in " ".join(description.problems)


def test_grey_gifs_keep_their_values(files):
    files.masks([0, 3, 7])
    for path in list(files.root.glob("masks/*/*.png")):
        Image.open(path).save(path.with_suffix(".gif"))
        path.unlink()
    assert read_dataset(files.root).class_ids == [0, 3, 7]


@pytest.mark.parametrize(
    "expected",
    [
        dict.fromkeys(["bus", "car", "train", "truck"], "train"),
        {"train/bus": "train", "train/train": "train", "val/bus": "val", "val/train": "val"},
        {"train": "train", "val": "val", "extra": ""},
    ],
)
def test_train_is_a_class_beside_other_classes(expected):
    assert name_splits(expected) == expected


def test_a_checkpoint_among_the_images_does_not_hide_them(files):
    images, _ = write(files, "masks", 4)
    files.text("images/train/best.pth", "")
    shutil.copytree(files.root / "masks", files.root / "run/vis_data/masks")
    assert used(read_dataset(files.root)) == set(images)
