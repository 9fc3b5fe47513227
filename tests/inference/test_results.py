import pickle
from functools import partial

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from swin_mm.errors import UserError
from swin_mm.inference import Instances, LabelMap, Masks
from swin_mm.ops.masks import MaskCrop

COMMON = dict(image=np.zeros((480, 640, 3), np.uint8), classes=("a", "b"), class_ids=(5, 300))


@pytest.fixture
def found():
    crops = [partial(MaskCrop, x, 100, np.ones((60, 50), bool)) for x in (10, 300)]
    return Instances(
        boxes=np.float32([[10, 100, 60, 160], [300, 100, 350, 160]]),
        scores=np.float32([0.75, 0.25]),
        labels=np.array([1, 0]),
        masks=Masks(crops, (480, 640)),
        **COMMON,
    )


def test_instances_as_coco_results(found):
    entry = found.to_coco(image_id=4)[0]
    full = np.zeros((480, 640), bool)
    full[100:160, 10:60] = True
    assert np.array_equal(coco_mask.decode(entry.pop("segmentation")), full)
    assert np.array_equal(found.masks[0], full)
    assert entry == dict(
        image_id=4, category_id=300, category_name="b", bbox=[10, 100, 50, 60], score=0.75
    )


def test_selecting_instances_keeps_their_parts_together(found):
    weak = pickle.loads(pickle.dumps(found[found.scores < 0.5]))
    assert weak.to_coco() == found[-1].to_coco() == found.to_coco()[1:]
    assert [each.names for each in found] == [["b"], ["a"]]
    assert np.array(found[:0].masks).shape == (0, 480, 640)


def test_a_picture_hides_weak_instances(found):
    assert [found.draw().getpixel((x, 130)) != (0, 0, 0) for x in (35, 325)] == [True, False]
    assert found.draw(min_score=0).getpixel((325, 130)) != (0, 0, 0)


def test_ids_above_255_are_saved_exactly(tmp_path):
    result = LabelMap(labels=np.eye(480, 640, dtype=np.uint8), **COMMON)
    result.save_ids(tmp_path / "ids.png")
    assert np.array_equal(Image.open(tmp_path / "ids.png"), np.where(result.mask("b"), 300, 5))
    with pytest.raises(UserError, match=r"\.png"):
        result.save_ids(tmp_path / "ids.jpg")


def test_a_result_is_not_saved_over_its_input_or_in_an_unknown_format(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(b"mine")
    result = LabelMap(labels=np.zeros((480, 640), np.uint8), path=tmp_path / "photo.jpg", **COMMON)
    for name, cause in (("photo.jpg", "is the input"), ("photo.txt", "Cannot write")):
        with pytest.raises(UserError, match=cause):
            result.save(tmp_path / name)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"mine"]
