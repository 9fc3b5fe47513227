import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.task_modules import AnchorGenerator, MaxIoUAssigner
from mmengine.structures import InstanceData

from swin_mm.heads.detection.assigner import AnchorAssigner

GENERATOR = AnchorGenerator(strides=[4, 8], ratios=[0.5, 1, 2], scales=[4])
ANCHORS = torch.cat(GENERATOR.grid_priors([(16, 20), (8, 10)], device="cpu"))
# Whole numbers make ties common; some boxes are empty, some far from every anchor.
BOXES = st.lists(st.tuples(*[st.integers(0, 120)] * 2, *[st.integers(0, 50)] * 2), max_size=6)


def instances(boxes):
    corner, sides = torch.tensor(boxes, dtype=torch.float32).view(-1, 4).split(2, dim=1)
    return InstanceData(
        bboxes=torch.cat([corner, corner + sides], 1), labels=torch.arange(len(boxes))
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_pos_iou": 0.0},
        {"min_pos_iou": 0.05, "gt_max_assign_all": False},
        {"match_low_quality": False},
        {"neg_iou_thr": (0.1, 0.3)},
        {"neg_iou_thr": 0.0},
        {"ignore_iof_thr": 0.5},
    ],
)
@given(objects=BOXES, ignored=BOXES)
def test_matches_mmdet(options, objects, ignored):
    options = dict(pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3) | options
    arguments = InstanceData(priors=ANCHORS), instances(objects), instances(ignored)
    found, expected = (
        cls(**options).assign(*arguments) for cls in (AnchorAssigner, MaxIoUAssigner)
    )
    assert found.num_gts == expected.num_gts
    for name in ("gt_inds", "labels", "max_overlaps"):
        assert torch.equal(getattr(found, name), getattr(expected, name)), name
