import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask

from swin_mm.data import check_dataset, geometry, inspect_dataset, read_dataset
from swin_mm.errors import UserError


def rle(box, size=(48, 64), compressed=True):
    x, y, w, h = box
    pixels = np.zeros(size, np.uint8, order="F")
    pixels[y : y + h, x : x + w] = 1
    edges = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0, append=2))
    counts = np.diff(edges, prepend=0).tolist()
    text = coco_mask.encode(pixels)["counts"].decode()
    return {"size": list(size), "counts": text if compressed else counts}


def problems(files, **options):
    return "\n".join(check_dataset(files.root, **options).problems)


def test_ids_of_zero_and_missing_fields_score_perfectly(files, perfect_scores):
    bare = files.annotation(0, area=None, iscrowd=None, bbox=None)
    files.coco([bare, files.annotation(0, (40, 20, 9, 9))], {0: "widget"})
    first = read_dataset(files.root).splits["train"][0].instances[0]
    assert (first.box, first.area, first.crowd) == ((8, 8, 32, 24), 384, False)
    scores = perfect_scores(files.root)
    assert scores["coco/bbox_mAP"] == scores["coco/segm_mAP"] == 1
    assert "coco/bbox_mAP_l" not in scores


def test_classes_are_matched_by_name_across_files(files):
    files.coco([files.annotation(1)], {1: "cat", 2: "dog"}, ["train"])
    files.coco([files.annotation("2")], {1: "dog", 2: " cat ", 3: "owl"}, ["val"])
    description = read_dataset(files.root)
    assert (description.classes, description.class_ids) == (["cat", "dog", "owl"], [1, 2, 3])
    assert description.counts("val") == [1, 0, 0]


@pytest.mark.parametrize("segmentation", [None, []])
def test_boxes_alone_are_trained_and_scored(files, perfect_scores, segmentation):
    files.coco([files.annotation(segmentation=segmentation)])
    assert check_dataset(files.root, "instance").task == "box"
    assert perfect_scores(files.root, masks=False)["coco/bbox_mAP"] == 1
    with pytest.raises(UserError, match="--box-only fill"):
        read_dataset(files.root, "semantic")


def test_a_mix_of_boxes_and_masks_needs_a_flag(files, perfect_scores):
    files.coco([files.annotation(), files.annotation(box=(40, 20, 9, 9), segmentation=[])])
    assert read_dataset(files.root, "box").counts("train") == [2]
    with pytest.raises(UserError, match=r"2 of 4 objects.*train1\.png.*--box-only"):
        read_dataset(files.root, "instance")
    assert read_dataset(files.root, "instance", box_only="boxes").task == "box"
    filled = read_dataset(files.root, "instance", box_only="fill").splits["val"][0].instances[1]
    assert geometry.to_rle(filled.mask, (48, 64)) == rle((40, 20, 9, 9))
    assert perfect_scores(files.root, options={"box_only": "ignore"})["coco/segm_mAP"] == 1


@pytest.mark.parametrize("compressed", [True, False])
def test_painted_masks_are_objects_and_real_crowds_are_not(files, perfect_scores, compressed):
    painted = files.annotation(iscrowd=1, segmentation=rle((8, 8, 24, 16), compressed=compressed))
    outlined = files.annotation(box=(40, 20, 9, 9))
    files.coco([painted])
    assert read_dataset(files.root).counts("train") == [1]
    assert perfect_scores(files.root)["coco/segm_mAP"] == 1
    files.coco([painted | {"attributes": {"occluded": False}}, outlined])
    assert read_dataset(files.root).counts("train") == [2]
    files.coco([painted, outlined])
    assert read_dataset(files.root).counts("train") == [1]
    files.coco([painted, painted, outlined])
    with pytest.raises(UserError, match="--crowds objects or --crowds ignore"):
        read_dataset(files.root)
    assert read_dataset(files.root, crowds="objects").counts("train") == [3]
    assert read_dataset(files.root, crowds="ignore").counts("train") == [1]


@pytest.mark.parametrize(
    "bad",
    [
        [[5, 5, 9, 9]],
        [[5, 5, 9, 9, 5]],
        [[5, 5, 9, 5, 7, 5]],
        [[5, 5, 9, 9, float("nan"), 9]],
        [[5, 5, 9, 9, 1e12, 9]],
        {"size": [48, 64], "counts": [3, 2]},
        {"size": [48, 64], "counts": "32"},
    ],
)
def test_a_bad_mask_is_cleaned_alike_for_training_and_scoring(files, perfect_scores, bad):
    broken = files.annotation(box=(5, 5, 4, 4), segmentation=bad)
    files.coco([files.annotation(), broken])
    assert "Bad polygons or masks, dropped (2): train/train1.png" in problems(
        files, task="instance"
    )
    assert perfect_scores(files.root)["coco/segm_mAP"] == 1
    assert perfect_scores(files.root, masks=False)["coco/bbox_mAP"] == 1


def test_boxes_are_clipped_dropped_or_redrawn(files):
    files.coco(
        [
            files.annotation(box=(50, 40, 30, 30)),
            files.annotation(box=(70, 8, 5, 5)),
            files.annotation(bbox=[20, 16, 24, 16]),  # centre and size
            files.annotation(box=(9, 9, -4, -4)),
        ]
    )
    boxes = [instance.box for instance in read_dataset(files.root).splits["val"][0].instances]
    assert boxes == [(50, 40, 64, 48), (8, 8, 32, 24), (5, 5, 9, 9)]
    for kind in ("reach outside", "no area", "disagree with their mask"):
        assert kind in problems(files)


def test_boxes_in_the_wrong_units_stop_the_reading(files):
    files.coco([files.annotation(box=(0.1, 0.2, 0.5, 0.5), segmentation=None)])
    with pytest.raises(UserError, match="in pixels"):
        read_dataset(files.root)
    files.coco([files.annotation(box=(30 + n, 30, 60, 45), segmentation=None) for n in range(5)])
    with pytest.raises(UserError, match="left, top, width, height"):
        read_dataset(files.root)


def test_400_objects_in_an_image_score_perfectly(files, perfect_scores):
    grid = [files.annotation(box=(n % 20 * 3, n // 20 * 2, 2, 2)) for n in range(400)]
    files.coco(grid)
    assert perfect_scores(files.root)["coco/segm_mAP"] == 1


@pytest.mark.parametrize("orientation", range(5, 9))
@pytest.mark.parametrize("kind", ["polygon", "rle"])
def test_the_declared_size_tells_which_pixels_were_labelled(files, orientation, kind):
    mask = {"segmentation": rle((8, 8, 24, 16))} if kind == "rle" else {}
    files.coco([files.annotation(**mask)])
    stored = Image.fromarray(coco_mask.decode(rle((8, 8, 24, 16))))
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    files.image("train/train1.png", (64, 48), orientation)  # labelled as stored
    files.image("val/val1.png", (48, 64), orientation)  # labelled upright
    splits = read_dataset(files.root).splits
    turned = splits["train"][0].instances[0]
    assert turned.box == upright.getbbox()
    assert np.array_equal(geometry.decode(geometry.to_rle(turned.mask, (64, 48))), upright)
    assert splits["val"][0].instances[0].box == (8, 8, 32, 24)


def test_resized_images_need_a_flag(files):
    files.coco()
    for split in ("train", "val"):
        files.image(f"{split}/{split}1.png", (128, 96))
    with pytest.raises(UserError, match=r"128×96, its labels 64×48.*--size-mismatch"):
        read_dataset(files.root)
    for choice, box in (("scale", (16, 16, 64, 48)), ("keep", (8, 8, 32, 24))):
        assert read_dataset(files.root, size_mismatch=choice).splits["val"][0].objects[0].box == box


@pytest.mark.parametrize(
    "written",
    ["..\\..\\media\\upload\\3\\café 1.png", "CAFÉ 1.PNG", "/data/caf%C3%A9%201.png", "café 1.jpg"],
)
def test_paths_from_other_machines_are_found(files, written):
    files.coco(splits=["train"], count=2)
    stored = files.root / "train" / unicodedata.normalize("NFD", "café 1.png")
    (files.root / "train/train1.png").rename(stored)
    files.text("__MACOSX/train/café 1.png", "resource fork")
    files.text("annotations/._train.json", "resource fork")
    files.edit("annotations/train.json", lambda c: c["images"][0].update(file_name=written))
    assert read_dataset(files.root).splits["train"][0].path == stored


def test_one_file_name_in_both_splits_finds_its_own_folder(files):
    files.coco()
    for split in ("train", "val"):
        (files.root / f"{split}/{split}1.png").rename(files.root / f"{split}/0.png")
        files.edit(f"annotations/{split}.json", lambda c: c["images"][0].update(file_name="0.png"))
    assert read_dataset(files.root).splits["val"][0].path == files.root / "val/0.png"
    files.edit("annotations/val.json", lambda c: c["annotations"][0].update(bbox=[9, 9, 24, 16]))
    (files.root / "val/0.png").unlink()
    with pytest.raises(UserError, match=r"Missing images, left out \(1\): 0\.png"):
        read_dataset(files.root)


def test_missing_and_unreadable_images_are_named_and_left_out(files):
    files.coco(count=3)
    (files.root / "train/train2.png").unlink()
    files.text("train/train3.png", "")
    assert "Missing images, left out (1): train2.png" in problems(files)  # it has no objects
    assert "train/train3.png is not a readable" in problems(files)
    assert len(read_dataset(files.root).splits["train"]) == 1
    shutil.rmtree(files.root / "val")
    assert "No val image can be used" in inspect_dataset(files.root).error


def test_two_versions_of_one_split_need_a_flag(files):
    files.coco()
    shutil.copy(files.root / "annotations/train.json", files.root / "annotations/train_old.json")
    with pytest.raises(UserError, match="--annotations"):
        read_dataset(files.root)
    assert read_dataset(files.root, annotations="train.json,val").counts("train") == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["annotations"][0].update(category_id=9), "category_id 9"),
        (lambda c: c["images"].append(c["images"][0]), "id 1 to two images"),
        (lambda c: c.pop("categories"), "categories"),
        (lambda c: c["images"][0].pop("file_name"), "file_name"),
    ],
)
def test_a_broken_file_is_named(files, change, message):
    files.coco()
    files.edit("annotations/val.json", change)
    with pytest.raises(UserError, match=rf"val\.json.*{message}"):
        read_dataset(files.root)


def test_a_truncated_validation_file_is_not_replaced_by_a_held_out_split(files):
    files.coco(count=3)
    files.text("annotations/val.json", '{"images": [')
    with pytest.raises(UserError, match=r"val\.json is not valid JSON"):
        read_dataset(files.root)
