import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from swin_mm.heads.detection.boxes import highest
from swin_mm.ops.boxes import survivors


def test_a_box_survives_at_exactly_the_threshold():
    boxes = torch.tensor([[0.0, 0, 4, 2], [0, 0, 4, 4], [0, 0, 4, 3], [9, 9, 9, 9]])
    assert survivors(boxes, torch.tensor([0.8, 0.9, 0.7, 0.1]), 0.5, 0).tolist() == [1, 0, 3]


@given(st.integers(0, 300), st.sampled_from([0, 0.3, 0.5, 0.7]), st.sampled_from([-1, 5, 999]))
def test_nms_equals_torchvisions_with_ties_and_empty_boxes(count, threshold, limit):
    torch.manual_seed(count)
    corners, scores = torch.rand(count, 2) * 30, torch.randint(20, (count,)) / 20
    boxes = torch.cat([corners, corners + torch.rand(count, 2) * 20], dim=1)
    boxes[::2] = boxes[::2].round()
    expected = torchvision.ops.nms(boxes, scores, threshold)[: limit if limit > 0 else None]
    assert survivors(boxes, scores, threshold, limit).equal(expected)


@given(st.lists(st.sampled_from([0, 0.2, 0.5, 1, float("nan")]), max_size=60), st.integers(-1, 70))
def test_the_highest_scores_are_those_of_a_whole_sort(values, count):
    scores = torch.tensor(values, dtype=torch.float32)
    expected = scores.sort(descending=True, stable=True).indices[: count if count > 0 else None]
    assert highest(scores[None], count)[0].equal(expected)
