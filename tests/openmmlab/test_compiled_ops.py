import math
import subprocess
import sys

import pytest
import torch

import swin_mm  # isort: skip

from mmcv.ops import RoIAlign, batched_nms, nms, soft_nms, softmax_focal_loss


def greedy(boxes, scores, threshold, offset):
    def area(box):
        return max(box[2] - box[0] + offset, 0) * max(box[3] - box[1] + offset, 0)

    def iou(a, b):
        both = area([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])])
        return both / (area(a) + area(b) - both)

    kept = []
    for i in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        if all(iou(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
    return kept


@pytest.mark.parametrize("offset", [0, 1])
def test_nms_is_greedy_suppression(offset):
    torch.manual_seed(0)
    corners = torch.rand(60, 2) * 10
    boxes, scores = torch.cat([corners, corners + 1 + torch.rand(60, 2) * 5], 1), torch.rand(60)
    assert nms(boxes, scores, 0.3, offset)[1].tolist() == greedy(
        boxes.tolist(), scores.tolist(), 0.3, offset
    )


def test_roi_align_reads_a_ramp_at_bin_centres_and_has_the_right_gradient():
    ramp = (torch.arange(8.0) + 10 * torch.arange(6.0)[:, None]).double()[None, None]
    rois = torch.tensor([[0, 2, 2, 10, 6]]).double()
    pool = RoIAlign((1, 2), spatial_scale=0.5)
    assert pool(ramp, rois).flatten().tolist() == pytest.approx([16.5, 18.5])
    assert torch.autograd.gradcheck(lambda x: pool(x, rois), ramp.requires_grad_())


def test_other_ops_fail_with_their_name_and_the_remedy():
    with pytest.raises(swin_mm.UserError, match=r"softmax_focal_loss_forward.*replace mmcv-lite"):
        softmax_focal_loss(torch.zeros(1, 2), torch.zeros(1, dtype=torch.long))
    with pytest.raises(swin_mm.UserError, match="pool_mode='max'"):
        RoIAlign(2, pool_mode="max")(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5))


def test_a_missing_op_is_named_when_the_model_is_built(tiny_config):
    config = tiny_config("mask-rcnn_swin-t")
    config.model.roi_head.mask_head.upsample_cfg = dict(type="carafe", scale_factor=2)
    with pytest.raises(swin_mm.UserError, match="CARAFEPack"):
        swin_mm.registry.MODELS.parent.build(dict(config.model, _scope_="mmdet"))


@pytest.mark.parametrize(
    ("method", "order", "scores"),
    [
        ("naive", [0, 2], [0.9, 0.5]),
        ("linear", [0, 2, 1], [0.9, 0.5, 0.8 * 0.4]),
        ("gaussian", [0, 2, 1], [0.9, 0.5, 0.8 * math.exp(-0.36 / 0.5)]),
    ],
)
def test_soft_nms_of_two_boxes_that_overlap_by_six_tenths(method, order, scores):
    boxes = torch.tensor([[0, 0, 4, 1], [1, 0, 5, 1], [9, 9, 10, 10.0]])
    found, kept = soft_nms(boxes, torch.tensor([0.9, 0.8, 0.5]), method=method)
    assert kept.tolist() == order and found[:, :4].equal(boxes[order])
    assert found[:, 4].tolist() == pytest.approx(scores)


@pytest.mark.parametrize("offset", [0, 1])
def test_naive_soft_nms_is_greedy_suppression(offset):
    torch.manual_seed(0)
    corners, scores = torch.rand(60, 2) * 10, 0.1 + torch.rand(60)
    boxes = torch.cat([corners, corners + 1 + torch.rand(60, 2) * 5], 1)
    kept = soft_nms(boxes, scores, 0.3, method="naive", offset=offset)[1]
    assert kept.tolist() == greedy(boxes.tolist(), scores.tolist(), 0.3, offset)
    assert not len(soft_nms(boxes[:0], scores[:0])[1])


def test_class_offsets_do_not_merge_half_precision_boxes():
    boxes = torch.tensor([[0, 0, 8, 8], [16, 16, 24, 24], [0, 0, 1024, 1024]]).bfloat16()
    scores, labels = torch.tensor([0.9, 0.8, 0.7]).bfloat16(), torch.tensor([79, 79, 0])
    found, _ = batched_nms(
        boxes.repeat(2, 1), scores.repeat(2), labels.repeat(2), dict(iou_threshold=0.5)
    )
    assert found[:, :4].equal(boxes.float())


def run(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_a_real_extension_is_not_shadowed_and_the_import_is_light(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").touch()
    (tmp_path / "mmcv/_ext.py").write_text("real = 'yes'")
    code = "import sys, swin_mm, mmcv._ext; print(mmcv._ext.real, 'torch' in sys.modules)"
    assert run(code, tmp_path).stdout == "yes False\n"


def test_a_server_without_libgl_is_told_the_remedy(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    assert "opencv-python-headless" in run("import swin_mm", tmp_path).stderr.splitlines()[-1]
