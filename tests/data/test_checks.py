import json
import shutil

import pytest

from swin_mm.data import check_dataset, format_summary, inspect_dataset, read_dataset, summarise
from swin_mm.data.splits import name_splits
from swin_mm.errors import UserError


def test_summary(files):
    files.coco([files.annotation(1), files.annotation(2)], {1: "cat", 2: "d\x1bog"}, ["train"], 3)
    files.coco([files.annotation(1)], {1: "cat"}, ["val"])
    description = check_dataset(files.root)
    assert json.loads(json.dumps(summarise(description))) == {
        "format": "coco",
        "task": "instance",
        "classes": ["cat", "d\x1bog"],
        "splits": {
            "train": {"images": 3, "counts": {"cat": 1, "d\x1bog": 1}},
            "val": {"images": 1, "counts": {"cat": 1, "d\x1bog": 0}},
        },
        "problems": ["Classes missing from val (1): d\x1bog"],
    }
    lines = [line.split() for line in format_summary(description).splitlines()]
    assert ["Sizes", "all", "64×48"] in lines
    assert ["d\\x1bog", "1", "0"] in lines


def test_a_folder_that_cannot_train_still_has_a_summary(files):
    files.image("a.jpg")
    description = inspect_dataset(files.root)
    assert "1 images and no labels" in description.error
    assert summarise(description)["problems"] == [description.error]
    assert description.error in format_summary(description)
    with pytest.raises(UserError, match="does not exist"):
        check_dataset(files.root / "typo")


def test_a_lone_validation_split_can_be_scored_but_not_trained(files):
    files.coco(splits=["val"], count=3)
    assert len(read_dataset(files.root).splits["val"]) == 3
    with pytest.raises(UserError, match="only a val split"):
        check_dataset(files.root)


def test_a_renamed_copy_in_validation_is_found(files):
    files.coco(count=2)
    shutil.copy(files.root / "train/train1.png", files.root / "val/val2.png")
    assert "val/val2.png = train/train1.png" in "".join(check_dataset(files.root).problems)


def test_the_held_out_split_is_stable_and_leaks_nothing(files, tmp_path):
    annotations = [files.annotation(image=n) for n in range(1, 21)]
    files.coco([*annotations, files.annotation(2, image=7)], {1: "a", 2: "rare"}, ["train"], 20)
    for n in range(11, 21):
        shutil.copy(files.root / f"train/train{n - 10}.png", files.root / f"train/train{n}.png")
    before = sorted(files.root.rglob("*"))
    description = check_dataset(files.root)
    held = {sample.image_id for sample in description.splits["val"]}
    assert len(held) == 4 and 7 not in held
    assert all({n % 10 or 10, (n % 10 or 10) + 10} <= held for n in held)
    assert "4 of the 20 training images are held out" in description.problems[0]
    assert sorted(files.root.rglob("*")) == before

    files.edit("annotations/train.json", lambda content: content["images"].reverse())
    shutil.copytree(files.root, tmp_path / "unpacked/test_export")
    assert {s.image_id for s in read_dataset(tmp_path / "unpacked").splits["val"]} == held


@pytest.mark.parametrize(
    "expected",
    [
        {"instances_train2017.json": "train", "instances_val2017.json": "val"},
        {"test/Training/a": "train", "test/Validation/a": "val", "test/testing/a": "test"},
        {"bolts_train.json": "train", "bolts_val.json": "val", "all.json": ""},
        {"train_data/all.json": "train", "train_data/valid.json": "val"},
        {"blood_test/default.json": "train"},
        {"valves": "train", "contest": "train"},
    ],
)
def test_split_names(expected):
    assert name_splits(expected) == expected


def test_a_folder_is_read_once_until_it_changes(files):
    files.coco()
    first = read_dataset(files.root, "instance").splits["train"]
    assert read_dataset(files.root, "box").splits["train"][0] is first[0]
    files.coco(count=2)
    assert len(read_dataset(files.root).splits["train"]) == 2


def test_two_formats_need_a_flag(files):
    files.coco()
    for split in ("train", "val"):
        files.text(f"{split}/{split}1.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(UserError, match="--format coco or --format yolo"):
        read_dataset(files.root)
    assert read_dataset(files.root, format="yolo").classes == ["class 0"]
    with pytest.raises(UserError, match="--format takes coco or"):
        read_dataset(files.root, format="xml")


def test_links_are_followed_but_not_in_circles(files, tmp_path):
    files.coco()
    (files.root / "val").rename(tmp_path / "elsewhere")
    (files.root / "val").symlink_to(tmp_path / "elsewhere")
    (files.root / "train/up").symlink_to(tmp_path)
    assert check_dataset(files.root).problems == []
