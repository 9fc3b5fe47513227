import copy
import pickle

import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope
from mmseg.apis import inference_model, init_model
from mmseg.models import SegTTAModel
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from swin_mm.heads.segmentation import segmentor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAME = "upernet_swin-t"


@pytest.fixture
def build(tiny_config):
    def build(test_cfg=None, **head):
        init_default_scope("mmseg")
        torch.manual_seed(0)
        config = tiny_config(NAME).model
        config.test_cfg.update(test_cfg or {})
        config.decode_head.update(head)
        plain = copy.deepcopy(config)
        for part in (plain, plain.decode_head, plain.auxiliary_head):
            part.type = part.type.removeprefix("swin_mm.")
        ours, stock = MODELS.build(config).eval(), MODELS.build(plain).eval()
        assert isinstance(ours, segmentor.EncoderDecoder) and type(stock) is not type(ours)
        stock.decode_head.conv_seg.bias.data.zero_()  # so that several classes win
        ours.load_state_dict(stock.state_dict())
        return ours.requires_grad_(False), stock.requires_grad_(False)

    return build


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5 * stock.abs().max().item())


def assert_same(found, expected):
    for ours, stock in zip(found, expected, strict=True):
        assert_close(ours.seg_logits.data, stock.seg_logits.data)
        assert ours.pred_sem_seg.data.dtype == stock.pred_sem_seg.data.dtype
        assert (ours.pred_sem_seg.data != stock.pred_sem_seg.data).sum() <= 1  # a near tie


def samples(*metas):
    return [SegDataSample(metainfo={"img_shape": (70, 90)} | meta) for meta in metas]


METAS = [
    {"ori_shape": (131, 150), "pad_shape": (70, 90), "img_padding_size": (0, 7, 0, 3)},
    {"ori_shape": (40, 33), "flip": True, "flip_direction": "horizontal"},
]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"align_corners": True},
        {"num_classes": 2, "out_channels": 1, "threshold": 0.5},
        {"test_cfg": {"mode": "slide", "crop_size": (64, 64), "stride": (48, 48)}},
    ],
)
def test_predictions_equal_mmsegs(build, options):
    (ours, stock), images = build(**options), torch.randn(2, 3, 70, 90)
    assert_same(ours.predict(images, samples(*METAS)), stock.predict(images, samples(*METAS)))
    assert_same(ours.predict(images), stock.predict(images))
    assert_close(ours.logits(images), stock(images, mode="tensor"))


def test_a_trace_is_right_at_other_sizes(build, traced):
    ours, stock = build(channels=64)
    graph = traced(ours, torch.randn(1, 3, 192, 224))
    for size in [(128, 64), (45, 270)]:
        image = torch.randn(1, 3, *size)
        assert_close(graph(image), stock(image))


def test_logits_are_resized_only_when_read(build, monkeypatch):
    (ours, stock), image, calls = build(), torch.randn(1, 3, 70, 90), []
    expected = stock.predict(image)[0].seg_logits.data
    with monkeypatch.context() as patch:
        patch.setattr(segmentor, "resize_logits", lambda *args, **_: calls.append(args) or expected)
        fields = ours.predict(image)[0].to_dict()
    assert fields["pred_sem_seg"]["data"].unique().numel() > 1 and not calls
    assert fields["seg_logits"]["data"] is expected and len(calls) == 1
    for convert in (SegDataSample.cpu, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        assert_close(convert(ours.predict(image)[0]).seg_logits.data, expected)


def test_test_time_augmentation_equals_mmsegs(build):
    image = torch.randint(256, (3, 70, 90), dtype=torch.uint8)

    def predict(model):
        meta = {"ori_shape": (50, 60), "img_path": "a.png", "flip_direction": "horizontal"}
        views = [samples(meta | {"flip": flip}) for flip in (False, True)]
        batch = {"inputs": [[image], [image.flip(2)]], "data_samples": views}
        return SegTTAModel(model).test_step(batch)

    assert_same(*map(predict, build()))


def test_mmsegs_api_runs_our_model(tiny_config):
    config = tiny_config(NAME)
    config.test_pipeline[1].scale = (96, 64)
    model = init_model(config, device="cpu")
    result = inference_model(
        model, np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype="u1")
    )
    assert result.seg_logits.shape == (50, 70)
    assert torch.equal(result.pred_sem_seg.data[0], result.seg_logits.data.argmax(0))
