"""Properties that hold for every format, and what is particular to YOLO and LabelMe."""

import base64
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from swin_mm.data import check_dataset, read_dataset, summarise
from swin_mm.errors import UserError

NAMES = ["ant", "bee", "no"]
WIDTH, HEIGHT = 64, 32

triangles = st.builds(
    lambda label, x, y, w, h: (label, [x, y, x + w, y + 1, x + 2, y + h]),
    *(st.integers(0, top) for top in (2, 40, 15)),
    *[st.integers(6, 16)] * 2,
)
scenes = st.lists(st.lists(triangles, max_size=3, unique_by=str), min_size=2, max_size=4).map(
    lambda images: [*images, *[[(n, [1, 1, 9 + n, 1, 1, 9]) for n in range(3)]] * 2]
)


def write_coco(files, scene):
    images, annotations = [], []
    for n, shapes in enumerate(scene):
        files.image(f"images/{n}.png", (WIDTH, HEIGHT))
        images.append(dict(id=n, file_name=f"{n}.png", width=WIDTH, height=HEIGHT))
        annotations += [dict(image_id=n, category_id=5 * c, segmentation=[p]) for c, p in shapes]
    categories = [dict(id=5 * label, name=name) for label, name in enumerate(NAMES)]
    files.text("result.json", dict(images=images, annotations=annotations, categories=categories))


def write_yolo(files, scene):
    files.text("data.yaml", f"train: ../images\nval: ../images\nnames: [{', '.join(NAMES)}]")
    for n, shapes in enumerate(scene):
        files.image(f"images/{n}.png", (WIDTH, HEIGHT))
        rows = [[label, *np.divide(polygon, [WIDTH, HEIGHT] * 3)] for label, polygon in shapes]
        files.text(f"labels/{n}.txt", "\r\n".join(" ".join(map(str, row)) for row in rows))


def write_labelme(files, scene):
    for n, shapes in enumerate(scene):
        files.image(f"{n}.png", (WIDTH, HEIGHT))
        drawn = [dict(label=NAMES[c], points=np.reshape(p, (3, 2)).tolist()) for c, p in shapes]
        files.text(f"{n}.json", dict(imagePath=f"C:\\photos\\{n}.png", shapes=drawn))


def painted(shapes):
    masks = [
        (coco_mask.decode(coco_mask.frPyObjects([polygon], HEIGHT, WIDTH))[..., 0], label)
        for label, polygon in shapes
    ]
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for mask, label in sorted(masks, key=lambda pair: -int(pair[0].sum())):
        labels[mask > 0] = label + 1
    return labels


def content(description):
    return description.classes, {
        split: [(s.path.name, s.width, s.height, s.instances) for s in samples]
        for split, samples in description.splits.items()
    }


@settings(max_examples=8)
@given(scenes)
def test_formats_agree_and_their_labels_score_perfectly(
    tmp_path_factory, files_in, perfect_scores, semantic_scores, scene
):
    scene = [sorted(shapes, key=lambda s: -np.count_nonzero(painted([s]))) for shapes in scene]
    masks = files_in(tmp_path_factory.mktemp("masks"))
    masks.text("classes.txt", "\n".join(["background", *NAMES]))
    for n, shapes in enumerate(scene):
        masks.image(f"images/{n}.png", (WIDTH, HEIGHT))
        Image.fromarray(painted(shapes)).save(masks.path(f"masks/{n}.png"))
    pixels = np.bincount(np.ravel([painted(shapes) for shapes in scene]), minlength=4)
    assert semantic_scores(masks.root)["mIoU"] == 100

    descriptions = []
    for write in (write_coco, write_yolo, write_labelme):
        write(files := files_in(tmp_path_factory.mktemp("objects")), scene)
        descriptions.append(content(check_dataset(files.root)))
        scores = perfect_scores(files.root)
        assert scores["coco/bbox_mAP"] == scores["coco/segm_mAP"] == 1
        for root in (files.root, masks.root):
            semantic = read_dataset(root, "semantic")
            assert semantic.classes == ["background", *NAMES]
            assert np.array_equal(np.add(semantic.counts("train"), semantic.counts("val")), pixels)
            for sample in semantic.splits["val"]:
                expected = painted(scene[int(sample.path.stem)])
                assert np.array_equal(semantic.label_map(sample), expected)
    assert descriptions[0] == descriptions[1] == descriptions[2]


@pytest.mark.parametrize(
    ("name", "task", "classes", "images", "labels"),
    [
        ("balloon", "instance", 1, 74, 305),
        ("pothole_yoloseg", "instance", 1, 180, 511),
        ("exports/roboflow_coco", "instance", 10, 8, 232),
        ("exports/cvat_coco", "instance", 23, 6, 29),
        ("exports/labelstudio_coco_winpaths", "instance", 2, 4, 4),
        ("exports/labelstudio_coco_boxes_only", "box", 3, 6, 59),
        ("exports/labelme/instance", "instance", 6, 3, 12),
        ("exports/cvat_segmask", "semantic", 2, 2, 2 * 1920 * 1080),
        ("exports/binary_masks_membrane", "semantic", 2, 4, 4 * 512 * 512),
        ("exports/voc2012", "semantic", 21, 4, None),
        ("ade20k", "semantic", 150, 45, None),
        ("camvid", "semantic", 11, 144, None),
    ],
)
def test_real_exports(shared, perfect_scores, semantic_scores, name, task, classes, images, labels):
    root = shared / "data" / name
    summary = summarise(check_dataset(root))
    splits = summary["splits"].values()
    assert (summary["task"], len(summary["classes"])) == (task, classes)
    assert sum(split["images"] for split in splits) == images
    assert labels in (None, sum(sum(split["counts"].values()) for split in splits))
    if task == "semantic":
        assert semantic_scores(root)["mIoU"] == 100
    else:
        assert set(perfect_scores(root, masks=task == "instance").values()) == {1}


def test_ade20k_ignores_0_and_has_mmsegs_names(shared):
    from mmseg.utils import get_classes

    description = read_dataset(shared / "data/ade20k")
    assert description.classes == [name.strip() for name in get_classes("ade20k")]
    sample = description.splits["val"][0]
    stored = np.asarray(Image.open(sample.mask_path))
    assert np.array_equal(description.label_map(sample), stored - np.uint8(1))


def yolo(files, config="train: images/train\nval: images/val\nnames: [cat, dog]"):
    files.text("data.yaml", config)
    for split in ("train", "val"):
        for n in range(2):
            files.image(f"images/{split}/{split}{n}.jpg")
            files.text(f"labels/{split}/{split}{n}.txt", "1 0.5 0.5 0.25 0.5\n")


@pytest.mark.parametrize(
    "config",
    [
        "path: /home/me/pets\ntrain: images/train\nval: images/val\nnames: {0: cat, 1: dog}",
        "train: C:\\p\\images\\train\nval: ../valid/images\ntest: test/images\nnames: [cat, dog]",
        "train: [images/train]\nval: held.txt\nnames:\n- cat\n- dog",
        "names: [cat, dog]",
    ],
)
def test_yolo_splits(files, config):
    yolo(files, config)
    files.text("held.txt", "./images/val/val0.jpg\n/old/images/val/val1.jpg")
    description = read_dataset(files.root)
    assert (description.task, description.classes) == ("box", ["cat", "dog"])
    assert {name: [s.path.stem for s in own] for name, own in description.splits.items()} == {
        "train": ["train0", "train1"],
        "val": ["val0", "val1"],
    }
    assert description.splits["val"][0].instances[0].box == (24, 12, 40, 36)


def test_yolo_faults_are_named(files):
    yolo(files)
    files.text("labels/train/train0.txt", "1 0,5 0,5 0,25 0,5")
    files.text("labels/train/train1.txt", "\n1 32 24 16 24")
    (files.root / "labels/val/val1.txt").rename(files.root / "labels/val/stray.txt")
    description = check_dataset(files.root, max_lost=1)
    assert [s.instances[0].box for s in description.splits["train"]] == [(24, 12, 40, 36)]
    assert [len(sample.instances) for sample in description.splits["val"]] == [1, 0]
    for place in ("train1.txt line 2 has coordinates", "val/val1.jpg", "stray.txt"):
        assert place in "".join(description.problems)
    files.text("labels/val/val0.txt", "2 0.5 0.5 0.25 0.5")
    with pytest.raises(UserError, match=r"val0\.txt has class 2"):
        read_dataset(files.root)


def test_labelme_shapes_and_embedded_image(files, perfect_scores):
    files.image("a.png")
    Image.new("1", (5, 4), 1).save(files.path("patch.png"))
    image, patch = (
        base64.b64encode(files.path(n).read_bytes()).decode() for n in ("a.png", "patch.png")
    )
    for name in ("a.png", "patch.png"):
        files.path(name).unlink()
    shapes = [
        dict(label="disc", shape_type="circle", points=[[20, 20], [20, 30]]),
        dict(label="pair", shape_type="rectangle", points=[[44, 8], [40, 2]], group_id=0),
        dict(label="pair", shape_type="mask", points=[[50, 2], [54, 5]], group_id=0, mask=patch),
        dict(label="dot", shape_type="point", points=[[1, 1]]),
        dict(label="__ignore__", points=[[40, 30], [60, 30], [60, 45]]),
    ]
    files.text("a.json", dict(imagePath="a.png", imageData=image, shapes=shapes))
    description = read_dataset(files.root)
    disc, pair = description.splits["train"][0].objects
    assert description.classes == ["disc", "pair"]
    assert disc.area == pytest.approx(math.pi * 100, rel=0.02)
    assert (pair.box, pair.area) == ((40, 2, 55, 8), 24 + 20)
    assert perfect_scores(files.root)["coco/segm_mAP"] == 1
    semantic = read_dataset(files.root, "semantic")
    assert semantic.label_map(semantic.splits["train"][0])[32, 58] == 255
