import numpy as np
import pytest
from mmcv.transforms import LoadImageFromFile
from mmengine.registry import DATASETS

from swin_mm.errors import UserError


def build(files, kind="InstanceDataset", pipeline=(), **keywords):
    config = dict(type=f"swin_mm.{kind}", data_root=str(files.root), split="train")
    return DATASETS.build(config | keywords | {"pipeline": list(pipeline)})


def test_small_images_and_images_without_objects_are_kept(files):
    files.coco([files.annotation(box=(2, 2, 9, 9))], count=4, size=(30, 30))
    dataset = build(files, pipeline=[dict(type="swin_mm.LoadImage")])
    assert [dataset.get_cat_ids(index) for index in range(len(dataset))] == [[0], [], [], []]
    assert dataset.metainfo == {"classes": ("widget",), "class_ids": [1]}
    stock = LoadImageFromFile()(dataset.get_data_info(0))
    assert np.array_equal(dataset[0]["img"], stock["img"])
    assert dataset[0]["ori_shape"] == stock["ori_shape"]


def test_the_models_classes_are_matched_by_name(files):
    files.coco([files.annotation(n) for n in (1, 2, 7)], {1: "a", 2: "b", 7: "c"})
    dataset = build(files, metainfo={"classes": ("c", "a")})
    assert (dataset.get_cat_ids(0), dataset.metainfo["class_ids"]) == ([1, 0], [7, 1])
    for test_mode in (False, True):
        with pytest.raises(UserError, match="no class named bb"):
            build(files, classes=["a", "bb", "c"], test_mode=test_mode)
    assert build(files, classes=["z", "a", "b", "c"], test_mode=True).get_cat_ids(0) == [1, 2, 3]


def test_label_maps_follow_the_models_classes(files):
    files.masks([0, 1, 2, 255])
    files.text("classes.txt", "a\nb\nc")
    dataset = build(
        files, "SemanticDataset", [dict(type="swin_mm.LoadLabelMap")], classes=["c", "a"]
    )
    assert dataset[0]["gt_seg_map"][0, ::16].tolist() == [1, 255, 0, 255]


def test_unnamed_masks_take_the_models_classes_in_order(files):
    files.masks([255, 0])
    pipeline = [dict(type="swin_mm.LoadLabelMap")]
    dataset = build(files, "SemanticDataset", pipeline, classes=["wall", "cell"])
    assert dataset[0]["gt_seg_map"][0, ::32].tolist() == [1, 0]
    assert dataset.metainfo["class_ids"] == [0, 255]


def test_splits(files):
    files.coco(count=2)
    assert len(build(files, split="all")) == 4
    with pytest.raises(UserError, match=r"no test split\. Choose train, val or all"):
        build(files, split="test")
