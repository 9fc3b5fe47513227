"""Whole detectors against mmdet's, in float64 so that no ReLU or NMS decision flips."""

import copy
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from mmdet.structures.mask import PolygonMasks, encode_mask_results
from mmengine.structures import InstanceData
from torch.utils.flop_counter import FlopCounterMode

from swin_mm.errors import UserError
from swin_mm.heads.detection import roi_heads
from swin_mm.heads.detection.mask_head import FCNMaskHead
from swin_mm.openmmlab.config import load_config

MASK, CASCADE, BOXES = "mask-rcnn_swin-t", "cascade-mask-rcnn_swin-t", "cascade-rcnn_swin-t"
GROUP_NORM = dict(type="GN", num_groups=4)
GIOU = dict(type="GIoULoss", loss_weight=2.0)

# Options that `detect` covers
COVERED = {
    "mask": (MASK, {}),
    "cascade": (CASCADE, {}),
    "boxes": (BOXES, {}),
    "fine-tuning": (
        MASK,
        {
            "neck.norm_cfg": GROUP_NORM,
            "rpn_head.anchor_generator.scales": [2, 4],
            "rpn_head.reg_decoded_bbox": True,
            "rpn_head.loss_bbox": GIOU,
            "roi_head.mask_head.norm_cfg": GROUP_NORM,
            "roi_head.bbox_head.reg_decoded_bbox": True,
            "roi_head.bbox_head.loss_bbox": GIOU,
            "test_cfg.rcnn.max_per_img": 7,
        },
    ),
    "winograd": (
        MASK,
        {
            "neck.out_channels": 64,
            "rpn_head.in_channels": 64,
            "rpn_head.feat_channels": 64,
            "roi_head.bbox_roi_extractor.out_channels": 64,
            "roi_head.mask_roi_extractor.out_channels": 64,
            "roi_head.bbox_head.in_channels": 64,
            "roi_head.mask_head.in_channels": 64,
            "roi_head.mask_head.conv_out_channels": 64,
            "test_cfg.rcnn.max_per_img": 12,
        },
    ),
    "agnostic": (
        MASK,
        {
            "rpn_head.loss_cls.use_sigmoid": False,
            "roi_head.bbox_head.reg_class_agnostic": True,
            "roi_head.bbox_roi_extractor.roi_layer.sampling_ratio": 2,
            "roi_head.mask_head.class_agnostic": True,
            "train_cfg.rpn.pos_weight": 2,
            "train_cfg.rcnn.soft_mask_target": True,
            "test_cfg.rpn.min_bbox_size": 20,
            "test_cfg.rcnn.nms.class_agnostic": True,
        },
    ),
    "other layers": (
        MASK,
        {
            "neck.add_extra_convs": "on_output",
            "neck.upsample_cfg": dict(mode="bilinear"),
            "rpn_head.num_convs": 2,
            "roi_head.mask_head.upsample_cfg": dict(type="bilinear", scale_factor=2),
        },
    ),
}
UNCOVERED = {
    "centre clamp": (MASK, {"rpn_head.bbox_coder.add_ctr_clamp": True}),
    "unaligned": (MASK, {"roi_head.mask_roi_extractor.roi_layer.aligned": False}),
    "stock mask head": (CASCADE, {"roi_head.mask_head.type": "FCNMaskHead"}),
}
CASES = COVERED | UNCOVERED


@pytest.fixture
def models(tiny_config, twins, monkeypatch):
    # mmdet pastes float32 masks on a grid of the boxes' dtype.
    sample = F.grid_sample
    monkeypatch.setattr(F, "grid_sample", lambda x, grid, **kw: sample(x, grid.float(), **kw))

    def build(case, dtype=torch.float64):
        name, options = CASES[case]
        config = tiny_config(name)
        config.model.test_cfg.rcnn.max_per_img = 20
        config.merge_from_dict({f"model.{key}": value for key, value in options.items()})
        return twins(config, dtype)

    return build


def assert_near(found, expected, tolerance=1e-6):
    """Within `tolerance` of the largest value."""
    largest = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance * largest + 1e-12, check_dtype=False
    )


@torch.no_grad()
def predict(model, inputs, samples, **options):
    return [
        s.pred_instances for s in model.eval().predict(inputs, copy.deepcopy(samples), **options)
    ]


def assert_same_objects(found, expected, tolerance=1e-6):
    assert found.labels.tolist() == expected.labels.tolist()
    assert_near(found.bboxes, expected.bboxes, tolerance)
    assert_near(found.scores, expected.scores, tolerance)
    assert ("masks" in found) == ("masks" in expected)
    if "masks" in found:
        assert (found.masks.dtype, found.masks.shape) == (
            expected.masks.dtype,
            expected.masks.shape,
        )
        assert (found.masks != expected.masks).sum() <= 1 + 1e-4 * expected.masks.sum()


def step(model, inputs, samples):
    torch.manual_seed(1)
    losses = model.train().loss(inputs, copy.deepcopy(samples))
    total, parts = model.parse_losses(losses)
    total.backward()
    return parts, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_step(ours, stock, *data):
    for found, expected in zip(step(ours, *data), step(stock, *data), strict=True):
        assert list(found) == list(expected)
        for name in expected:
            assert_near(found[name], expected[name], 1e-5)  # mmdet's targets are float32


@pytest.mark.parametrize("case", CASES)
def test_predicts_and_trains_as_mmdet_does(models, batch, case):
    ours, stock = models(case)
    assert ours.can_detect == (case in COVERED)
    data = batch((150, 201, 0))
    (found,), (expected,) = predict(ours, *data), predict(stock, *data)
    assert len(expected) > 3
    if "masks" in expected:
        assert expected.masks.any()
    assert_same_objects(found, expected)
    assert_same_step(ours, stock, *batch((97, 150, 4), (120, 70, 0)))
    assert_same_objects(*(predict(model, *data)[0] for model in (ours, stock)))  # new statistics


@pytest.mark.parametrize("case", ["fine-tuning", "cascade", "winograd"])
def test_every_parameter_gets_a_gradient_without_objects(models, batch, case):
    ours, stock = models(case)
    data = batch((64, 90, 0), (70, 64, 0))
    assert_same_step(ours, stock, *data)
    assert all(parameter.grad is not None for parameter in ours.parameters())


def test_the_savings_apply_to_the_published_heads(models, batch):
    """Equal results would hide a fall back to mmdet's code."""
    flops = []
    for model in models("mask"):
        model.requires_grad_(False).rpn_head.requires_grad_()
        model.roi_head.mask_head.conv_logits.register_forward_hook(
            all_classes := Mock(return_value=None)
        )
        loss, _ = model.parse_losses(model.loss(*batch((256, 256, 2))))
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        flops.append(counter.get_total_flops())
        assert all_classes.called != hasattr(model, "detect")  # ours computes only one
    assert flops[0] < 0.1 * flops[1]


def test_few_classes_start_with_small_mask_logits():
    torch.manual_seed(0)
    head = FCNMaskHead(0, loss_mask=dict(type="mmdet.L1Loss"), num_classes=2)
    head.init_weights()
    assert head.conv_logits.weight.std().item() == pytest.approx(0.01, rel=0.15)  # mmdet's is 1


def test_trains_on_polygons(models, batch):
    inputs, samples = batch((96, 128, 2))
    objects = samples[0].gt_instances
    triangles = [[box.numpy()[[0, 1, 2, 1, 0, 3]]] for box in objects.bboxes]
    objects.masks = PolygonMasks(triangles, 96, 128)
    assert_same_step(*models("mask"), inputs, samples)


def test_float32_agrees_with_mmdet(models, batch):
    data = batch((130, 95, 0), dtype=torch.float32)
    found, expected = (predict(m, *data)[0] for m in models("winograd", torch.float32))
    assert_same_objects(found, expected, 1e-4)


def test_rounding_at_the_published_widths(twins):
    """Four Winograd convolutions in a row, 256 channels wide, in float32."""
    config = load_config(CASCADE)
    roi_head = config.model.roi_head
    roi_head.update(num_stages=1, bbox_head=[roi_head.bbox_head[0] | {"fc_out_channels": 64}])
    ours, stock = (model.roi_head.eval() for model in twins(config, torch.float32))
    boxes, masks, labels = torch.randn(32, 256, 7, 7), torch.randn(6, 256, 14, 14), torch.arange(6)
    with torch.no_grad():
        found = *ours.bbox_head[0](boxes), ours.mask_head[0].class_logits(masks, labels)
        expected = *stock.bbox_head[0](boxes), stock.mask_head[0](masks)[labels, labels]
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("nothing", ["proposals", "detections"])
@pytest.mark.parametrize("case", ["fine-tuning", "cascade"])
def test_finding_nothing(models, batch, case, nothing):
    ours, stock = models(case)
    for model in (ours, stock):
        if nothing == "proposals":
            model.rpn_head.test_cfg.min_bbox_size = 1000
        else:
            model.roi_head.test_cfg.score_thr = 1.0
    found, expected = (predict(model, *batch((40, 33, 0)))[0] for model in (ours, stock))
    assert found.masks.shape == (0, 60, 44)
    assert_same_objects(found, expected)


def test_an_image_does_not_depend_on_its_batch(models, batch):
    ours, stock = models("mask")
    together = predict(ours, *batch((70, 100, 0), (160, 40, 0)))
    assert_same_objects(together[0], predict(stock, *batch((70, 100, 0)))[0])


def test_more_rois_than_run_at_once(models, batch, monkeypatch):
    monkeypatch.setattr(roi_heads, "_BOXES_AT_ONCE", 16)
    monkeypatch.setattr(roi_heads, "_MASKS_AT_ONCE", 9)
    assert_same_objects(*(predict(model, *batch((70, 100, 0)))[0] for model in models("cascade")))


def test_given_proposals_and_no_rescaling(models, batch):
    ours, stock = models("mask")
    inputs, samples = batch((70, 100, 3))
    assert_same_objects(*(predict(m, inputs, samples, rescale=False)[0] for m in (ours, stock)))
    samples[0].proposals = InstanceData(bboxes=samples[0].gt_instances.bboxes.double())
    assert_same_objects(*(predict(m, inputs, samples)[0] for m in (ours, stock)))


def test_rle_masks_encode_the_same_pixels(models, batch):
    ours, _ = models("mask")
    data = batch((70, 100, 0))
    expected = encode_mask_results(predict(ours, *data)[0].masks.numpy())
    ours.rle_masks = True
    assert predict(ours, *data)[0].masks == [r | {"counts": r["counts"].decode()} for r in expected]


def test_autocast_keeps_boxes_and_losses_in_float32(models, batch):
    ours, _ = models("cascade", torch.float32)
    data = batch((32, 1100, 2), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        (found,) = predict(ours, *data)
        losses, gradients = step(ours, *data)
    assert {x.dtype for x in (found.bboxes, found.scores, *losses.values())} == {torch.float32}
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    corners = found.bboxes[:, ::2] * data[1][0].scale_factor[0]
    assert (corners - corners.bfloat16()).abs().max() > 0.5  # finer than bfloat16 can hold


def test_a_diverged_model_gives_a_loss_that_is_not_finite(models, batch):
    ours, _ = models("cascade", torch.float32)
    ours.neck.lateral_convs[-1].conv.bias.data.fill_(torch.nan)
    data = batch((64, 64, 2), dtype=torch.float32)
    assert step(ours, *data)[0]["loss"].isnan()
    assert len(predict(ours, *data)[0]) == 0


def test_detect_refuses_what_it_does_not_cover(models):
    sizes = torch.tensor([32, 32]), torch.ones(2)
    with pytest.raises(UserError, match="Call `predict`"):
        models("centre clamp")[0].detect(torch.zeros(1, 3, 32, 32), *sizes)
    with pytest.raises(UserError, match="one image"):
        models("mask")[0].detect(torch.zeros(2, 3, 32, 32), *sizes)


class Graph(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs, size, scale, threshold):
        return self.model.detect(inputs, size, scale, threshold)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["fine-tuning", pytest.param("cascade", marks=pytest.mark.slow)])
def test_exports_at_any_size_from_an_example_without_objects(models, batch, case, onnxruntime):
    graph = Graph(models(case, torch.float32)[0]).eval()

    def arguments(height, width, threshold):
        inputs, _ = batch((height, width, 0), dtype=torch.float32)
        return inputs, *map(torch.tensor, ([1.0 * height, width], [0.5, 0.8], threshold))

    names = ["inputs", "size", "scale", "threshold"]
    shapes = {2: "height", 3: "width"}, None, None, None
    example = arguments(64, 96, 1.0)
    program = torch.onnx.export(graph, example, input_names=names, dynamic_shapes=shapes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    # The last is an image of no size, which leaves no proposals.
    cases = [arguments(20, 30, 0.05), arguments(250, 131, 0.05), example]
    cases.append((example[0], torch.zeros(2), *cases[0][2:]))
    for inputs, finds in zip(cases, [True, True, False, False], strict=True):
        found = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
        for part, expected in zip(found, graph(*inputs), strict=True):
            assert bool(len(part)) == finds
            assert_near(torch.from_numpy(part), expected, 1e-4)
