"""Each layout's numbers, against the library that writes it."""

import re

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision.models.swin_transformer as torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.backbones.swin import SwinTransformer as StockSwin
from safetensors.torch import load_file

from swin_mm import UserError
from swin_mm.registry import BACKBONES
from swin_mm.weights import is_backbone_only, load_weights

SIZE = dict(embed_dim=16, depths=[2, 2, 2, 2], num_heads=[1, 2, 4, 8])
# No map needs padding and each exceeds the window: there, classifiers and dense backbones agree.
IMAGE = torch.randn(1, 3, 256, 256, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_same(ours, theirs, tolerance=1e-5):
    assert len(ours) > 0
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine - expected).abs().max() < tolerance * expected.abs().max()


def fresh_norms(maps):
    """Channels-last stage outputs as new output norms leave them."""
    return [F.layer_norm(x, x.shape[-1:]).permute(0, 3, 1, 2) for x in maps]


def timm_features(model, image):
    return fresh_norms(
        model.forward_intermediates(image, intermediates_only=True, norm=False)[i].permute(
            0, 2, 3, 1
        )
        for i in range(4)
    )


def microsoft_names(weights):
    """timm's weights as the authors' code names them. The test below has timm confirm it."""

    def earlier(match):
        return f"layers.{int(match[1]) - 1}.downsample"

    return {
        re.sub(r"layers\.(\d)\.downsample", earlier, key).replace("head.fc.", "head."): value
        for key, value in weights.items()
    }


@pytest.fixture(scope="module")
def timm_swin(scramble):
    return scramble(timm.models.SwinTransformer(img_size=256, window_size=4, **SIZE))


def test_timm_reads_our_idea_of_microsofts_names(timm_swin):
    weights = timm_swin.state_dict()
    read = timm.models.swin_transformer.checkpoint_filter_fn(microsoft_names(weights), timm_swin)
    torch.testing.assert_close(read, dict(weights), rtol=0, atol=0)


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


WRAPPINGS = {
    "timm": lambda weights: weights,
    "timm features": lambda w: {k.replace("layers.", "layers_"): v for k, v in w.items()},
    "timm training": lambda weights: {"state_dict_ema": prefixed("module.", weights), "epoch": 3},
    "Microsoft": lambda weights: {
        "model": microsoft_names(weights) | {"layers.0.blocks.1.attn_mask": torch.zeros(9, 16, 16)}
    },
    "MoBY": lambda weights: {
        "model": prefixed("encoder_k.", {k: v * 0 for k, v in microsoft_names(weights).items()})
        | prefixed("encoder.", microsoft_names(weights))
    },
    "detectron2": lambda weights: {
        "model": prefixed("backbone.bottom_up.", microsoft_names(weights))
        | {"backbone.fpn_lateral2.weight": torch.ones(1)}
    },
    "compiled": lambda weights: prefixed("_orig_mod.", weights),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_timm_and_microsoft(wrapping, timm_swin, swin, tmp_path):
    torch.save(WRAPPINGS[wrapping](timm_swin.state_dict()), tmp_path / "w.pth")
    load_weights(ours := swin(), tmp_path / "w.pth")
    assert_same(ours(IMAGE), timm_features(timm_swin, IMAGE))


@given(
    depths=st.lists(st.integers(1, 3), min_size=2, max_size=4),
    heads=st.integers(1, 3),
    window=st.integers(2, 3),
    seed=st.integers(0, 1000),
)
def test_torchvision_of_any_architecture(depths, heads, window, seed, swin, scramble):
    stages = range(len(depths))
    size = dict(depths=depths, num_heads=[heads * 2**i for i in stages])
    theirs = torchvision.SwinTransformer([4, 4], 4 * heads, window_size=[window] * 2, **size)
    scramble(theirs, seed)
    ours = swin(
        embed_dims=4 * heads,
        window_size=window,
        out_indices=tuple(stages),
        **size,
    )
    load_weights(ours, theirs.state_dict())
    image = IMAGE[..., :128, :140]
    expected = fresh_norms(theirs.features[: 2 * i + 2](image) for i in stages)
    assert_same(ours(image), expected)


def transformers_config(**changes):
    stages = [f"stage{i}" for i in (1, 2, 3, 4)]
    return transformers.SwinConfig(
        image_size=256, window_size=4, out_features=stages, **SIZE | changes
    )


@pytest.mark.parametrize("saved", [True, False], ids=["on disk", "in memory"])
def test_transformers_classifier(saved, swin, scramble, tmp_path):
    theirs = scramble(transformers.SwinForImageClassification(transformers_config()))
    theirs.save_pretrained(tmp_path)
    load_weights(ours := swin(), tmp_path if saved else theirs.state_dict())
    maps = theirs.swin(
        IMAGE, output_hidden_states=True, output_hidden_states_before_downsampling=True
    ).reshaped_hidden_states
    assert_same(ours(IMAGE), fresh_norms(x.permute(0, 2, 3, 1) for x in maps[1:]))


@pytest.mark.parametrize("saved", [True, False], ids=["on disk", "in memory"])
def test_transformers_upernet(saved, tiny_config, scramble, tmp_path):
    from mmseg.apis import init_model

    config = transformers.UperNetConfig(
        backbone_config=transformers_config(),
        hidden_size=16,
        auxiliary_channels=16,
        auxiliary_in_channels=64,
        id2label={0: "sky", 1: "road", 2: "tree"},
    )
    theirs = scramble(transformers.UperNetForSemanticSegmentation(config))
    theirs.save_pretrained(tmp_path)
    ours = tiny_config("upernet_swin-t")
    ours.model.backbone.window_size = 4
    model = init_model(ours, str(tmp_path) if saved else None, device="cpu")
    if saved:
        assert model.dataset_meta["classes"] == ["sky", "road", "tree"]
    else:
        load_weights(model, theirs.state_dict())
    image = IMAGE[..., :100, :75]
    logits = F.interpolate(model(image), image.shape[2:], mode="bilinear")
    assert_same([logits], [theirs(image).logits], 1e-4)
    assert not is_backbone_only(theirs.state_dict())


def test_mmdet_and_mmpretrain(swin, scramble):
    size = dict(embed_dims=16, depths=[2, 2, 2, 2], num_heads=[1, 2, 4, 8], window_size=4)
    stock = StockSwin(**size)
    scramble(torch.nn.Sequential(stock))  # its own train() returns None
    image = IMAGE[..., :50, :70]
    load_weights(ours := swin(), {"state_dict": prefixed("backbone.", stock.state_dict())})
    assert_same(ours(image), stock(image))

    # An mmpretrain classifier: its norm3 is ImageNet's final norm, which the recipes drop.
    weights = {k: v for k, v in stock.state_dict().items() if not re.match("norm[012]", k)}
    classifier = {"state_dict": prefixed("backbone.", weights) | {"head.fc.bias": torch.ones(9)}}
    assert is_backbone_only(classifier)
    load_weights(ours := swin(), classifier)
    for i in range(4):
        getattr(stock, f"norm{i}").reset_parameters()
    assert_same(ours(image), stock(image))


def test_official_shuffle(shared, tmp_path):
    weights = load_file(shared / "reference/shuffle_weights.safetensors")
    outputs = load_file(shared / "reference/shuffle_outputs.safetensors")
    torch.save({"model": weights, "epoch": 299}, tmp_path / "ckpt_epoch_299.pth")
    model = BACKBONES.build(
        dict(
            type="swin_mm.ShuffleTransformer",
            embed_dims=32,
            depths=[2, 2, 2, 2],
            num_heads=[1, 2, 4, 8],
            init_cfg=dict(type="Pretrained", checkpoint=str(tmp_path / "ckpt_epoch_299.pth")),
        )
    )
    model.init_weights()
    maps = model.eval()(outputs["input"].float())
    expected = [outputs[f"eval.stage{i}"] for i in (1, 2, 3, 4)]
    assert_same([x[:, ::4] for x in maps], expected, 1e-4)  # new BatchNorms scale by 1 - 5e-6


V2 = {
    "timm": lambda: timm.models.SwinTransformerV2(img_size=128, window_size=4, **SIZE),
    "torchvision": lambda: torchvision.SwinTransformer(
        [4, 4], window_size=[4, 4], block=torchvision.SwinTransformerBlockV2, **SIZE
    ),
    "transformers": lambda: transformers.Swinv2ForImageClassification(
        transformers.Swinv2Config(**SIZE)
    ),
}


@pytest.mark.parametrize("library", V2)
def test_swin_v2_is_refused_by_name(library, swin):
    with pytest.raises(UserError, match="Swin V2"):
        load_weights(swin(), V2[library]().state_dict())


@pytest.mark.slow
def test_the_hubs_two_copies_of_swin_t_agree(swin):
    size = dict(embed_dims=96, depths=[2, 2, 6, 2], num_heads=[3, 6, 12, 24], window_size=7)
    name = "swin_tiny_patch4_window7_224.ms_in1k"
    image = F.interpolate(IMAGE, (448, 448))
    load_weights(first := swin(**size), f"timm/{name}")
    load_weights(second := swin(**size), "hf://microsoft/swin-tiny-patch4-window7-224")
    assert_same(first(image), second(image), 1e-6)
    oracle = timm.create_model(name, pretrained=True, img_size=448).eval()
    assert_same(first(image), timm_features(oracle, image), 1e-4)
