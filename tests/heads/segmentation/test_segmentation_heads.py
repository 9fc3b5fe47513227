import pytest
import torch
from mmengine.structures import PixelData
from mmseg.models import decode_heads
from mmseg.structures import SegDataSample

from swin_mm.errors import UserError
from swin_mm.heads.segmentation import heads
from swin_mm.ops import dispatch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WIDTHS = [8, 16, 32, 64]


def build(name, **options):
    torch.manual_seed(0)
    inputs = {"UPerHead": (WIDTHS, [0, 1, 2, 3]), "FCNHead": (64, 3)}[name]
    options = {"channels": 64, "num_classes": 4, "norm_cfg": {"type": "BN"}} | options
    ours, stock = (
        getattr(module, name)(in_channels=inputs[0], in_index=inputs[1], **options)
        for module in (heads, decode_heads)
    )
    for key, value in stock.state_dict().items():
        if ".bn." in key and value.dim():
            value.uniform_(0.5, 1.5)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def features(batch, height, width, dtype=torch.float64):
    sizes = [(-(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)]
    return [
        torch.randn(batch, channels, *size, dtype=dtype, requires_grad=True)
        for channels, size in zip(WIDTHS, sizes, strict=True)
    ]


def annotate(labels):
    return [SegDataSample(gt_sem_seg=PixelData(data=label[None])) for label in labels]


def random_labels(batch, height, width, classes=4):
    labels = torch.randint(classes, (batch, height, width))
    labels[:, -5:] = 255
    return annotate(labels)


def assert_same_step(pair, inputs, samples):
    results = []
    for head in pair:
        torch.manual_seed(1)
        losses = head.double().loss(inputs, samples, None)
        total = sum(value.sum() for key, value in losses.items() if "loss" in key)
        gradients = torch.autograd.grad(total, [inputs[-1], *head.parameters()])
        results.append((losses.pop("acc_seg"), (losses, gradients, list(head.buffers()))))
    torch.testing.assert_close(results[0][0], results[1][0])
    torch.testing.assert_close(results[0][1], results[1][1], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"align_corners": True, "norm_cfg": None},
        {"channels": 24, "norm_cfg": {"type": "GN", "num_groups": 2}, "pool_scales": (1, 3)},
        {"act_cfg": {"type": "GELU"}},
    ],
)
def test_uper_head_trains_as_mmsegs(options, monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_CALLS", 0)  # these small maps then take every path
    inputs, samples = features(2, 99, 130), random_labels(2, 99, 130)
    assert dispatch.convolves_first(inputs[3], inputs[0].shape[2:], options.get("channels", 64))
    assert_same_step(build("UPerHead", **options), inputs, samples)


@pytest.mark.parametrize("size", [(1, 1), (33, 31), (250, 190)])
def test_uper_head_predicts_as_mmsegs(size):
    ours, stock = build("UPerHead")
    inputs = features(1, *size, torch.float32)
    with torch.no_grad():
        found, expected = ours.eval()(inputs), stock.eval()(inputs)
    assert (found - expected).abs().max() < 2e-5 * expected.abs().max()


def entropy(**options):
    return {"type": "CrossEntropyLoss", **options}


@pytest.mark.parametrize(
    "options",
    [
        {"loss_decode": entropy(loss_weight=0.4, loss_name="loss_mine")},
        {"loss_decode": entropy(avg_non_ignore=True), "align_corners": True},
        {"loss_decode": entropy(class_weight=[1, 5, 0, 0.5])},
        {"loss_decode": entropy(reduction="sum")},
        {"loss_decode": entropy(use_sigmoid=True)},
        {"loss_decode": [entropy(), {"type": "DiceLoss"}]},
        {"sampler": {"type": "OHEMPixelSampler", "min_kept": 100}},
    ],
)
def test_every_loss_equals_mmsegs(options):
    assert_same_step(build("FCNHead", **options), features(2, 70, 90), random_labels(2, 70, 90))


def test_a_wholly_ignored_batch_has_no_loss():
    head, _ = build("FCNHead", loss_decode=entropy(avg_non_ignore=True))
    samples = annotate(torch.full((2, 64, 64), 255))
    loss = head.double().loss(features(2, 64, 64), samples, None)["loss_ce"]
    loss.backward()
    assert loss == 0 and not head.conv_seg.weight.grad.any()


def test_bad_labels_and_weights_do_not_train():
    inputs = features(2, 64, 64, torch.float32)
    with pytest.raises(RuntimeError, match="index 4 is out of bounds"):
        build("FCNHead")[0].loss(inputs, annotate(torch.full((2, 64, 64), 4)), None)
    head, _ = build("FCNHead", loss_decode=entropy(class_weight=[1] * 5))
    with pytest.raises(UserError, match="5 values for 4 classes"):
        head.loss(inputs, random_labels(2, 64, 64), None)


@pytest.mark.parametrize("norm", ["BN", "SyncBN"])
def test_one_image_trains_with_running_statistics_in_the_global_branch(norm):
    ours, stock = build("UPerHead", norm_cfg={"type": norm})
    inputs, samples = features(1, 96, 96), random_labels(1, 96, 96)
    with pytest.raises(ValueError, match="more than 1 value"):
        stock.psp_modules[0](inputs[3].float())
    stock.load_state_dict(ours.state_dict())
    stock.psp_modules[0].eval()
    assert_same_step((ours, stock), inputs, samples)


@pytest.mark.parametrize("loss", [entropy(), [entropy(), {"type": "DiceLoss"}]])
def test_losses_stay_float32_under_autocast(loss, monkeypatch):
    monkeypatch.setattr(dispatch, "_CPU_CALLS", 0)
    ours, stock = build("UPerHead", dropout_ratio=0, loss_decode=loss)
    inputs, samples = features(2, 64, 64, torch.float32), random_labels(2, 64, 64)
    with torch.autocast("cpu"):
        found = ours.loss(inputs, samples, None)["loss_ce"]
    found.backward()
    torch.testing.assert_close(
        found, stock.loss(inputs, samples, None)["loss_ce"], rtol=0.01, atol=0
    )
    assert all(parameter.grad.isfinite().all() for parameter in ours.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_step_equals_mmsegs(monkeypatch):
    monkeypatch.setattr(dispatch, "_GPU_CALLS", 0)
    pair = [head.cuda() for head in build("UPerHead")]
    samples = [sample.cuda() for sample in random_labels(2, 99, 130)]
    assert_same_step(pair, [x.cuda() for x in features(2, 99, 130)], samples)
