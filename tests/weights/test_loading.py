"""What loads, what is new by design, and what is an error."""

import copy
import functools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import MODELS, init_default_scope
from timm.layers import resize_rel_pos_bias_table_simple

from swin_mm import UserError
from swin_mm.weights import adapt, is_backbone_only, load_weights, loading


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr(loading, "log", lines.append)
    return lines


@pytest.fixture(scope="module")
def build(tiny_config, scramble):
    read = functools.cache(tiny_config)

    def build(name, classes="abc", seed=0, agnostic=False):
        config = copy.deepcopy(read(name))
        if "roi_head" in config.model:
            parts = [config.model.roi_head.bbox_head, config.model.roi_head.mask_head]
        else:
            parts = [config.model.decode_head, config.model.auxiliary_head]
        for part in parts:
            for head in part if isinstance(part, list) else [part]:
                head.num_classes = len(classes)
        if agnostic:
            parts[0].reg_class_agnostic = True
        init_default_scope(config.default_scope)
        model = scramble(MODELS.build(config.model), seed)
        model.dataset_meta = {"classes": tuple(classes)}
        return model

    return build


def saved(model):
    return {"state_dict": model.state_dict(), "meta": {"dataset_meta": model.dataset_meta}}


def differing(first, second):
    """The last names of the layers whose tensors differ."""
    second = second.state_dict()
    changed = [k for k, v in first.state_dict().items() if not torch.equal(v, second[k])]
    return {key.split(".")[-2] for key in changed}


@pytest.mark.parametrize(
    ("name", "classes", "agnostic", "new"),
    [
        ("cascade-mask-rcnn_swin-t", "vwxyz", False, {"fc_cls", "fc_reg", "conv_logits"}),
        ("mask-rcnn_shuffle-t", "xyz", False, {"fc_cls", "fc_reg", "conv_logits"}),
        ("mask-rcnn_swin-t", "x", True, {"fc_cls", "conv_logits"}),
        ("upernet_swin-t", "zyx", False, {"conv_seg"}),
        ("upernet_shuffle-t", ["A", "b ", "c"], False, set()),
    ],
)
def test_fine_tuning_keeps_all_but_the_class_layers(name, classes, agnostic, new, build, log):
    source = build(name, agnostic=agnostic)
    target = build(name, classes, seed=1, agnostic=agnostic)
    before = copy.deepcopy(target)
    load_weights(target, saved(source), fine_tune=True)
    assert differing(target, source) == new
    assert not differing(target, before) & new
    assert len(log) == 1 and all(layer in log[0] for layer in new)


def test_fine_tuning_may_drop_or_add_the_mask_head(build, log):
    source, boxes, masks = (build("mask-rcnn_swin-t", seed=seed) for seed in range(3))
    del boxes.roi_head.mask_head
    new = copy.deepcopy(masks.roi_head.mask_head)
    with pytest.raises(UserError, match=r"left over: roi_head\.mask_head"):
        load_weights(boxes, saved(source))
    load_weights(boxes, saved(source), fine_tune=True)
    load_weights(masks, saved(boxes), fine_tune=True)
    assert not differing(boxes, source) and not differing(boxes, masks)
    assert not differing(masks.roi_head.mask_head, new) and "new by design: mask head" in log[1]


def test_testing_allows_no_new_layers(build):
    source, target = build("upernet_swin-t"), build("upernet_swin-t", "abcd", seed=1)
    before = copy.deepcopy(target)
    with pytest.raises(UserError, match=r"conv_seg.weight is \(3, 16, 1, 1\) for \(4, 16, 1, 1\)"):
        load_weights(target, saved(source))
    with pytest.raises(UserError, match="no trained heads"):
        load_weights(target, source.backbone.state_dict())
    assert not differing(target, before)


def test_a_backbone_starts_a_whole_model_and_the_reverse(build, log):
    source, target = build("upernet_swin-t"), build("mask-rcnn_swin-t", seed=1)
    before = copy.deepcopy(target)
    assert is_backbone_only(source.backbone.state_dict()) and not is_backbone_only(saved(source))
    load_weights(target, source.backbone.state_dict(), fine_tune=True)
    assert not differing(target.backbone, source.backbone)
    assert not differing(target.roi_head, before.roi_head)
    assert "new by design: neck and heads" in log[0]

    load_weights(before.backbone, saved(source))
    assert not differing(before.backbone, source.backbone)
    with pytest.raises(UserError, match=r"(?s)missing: neck.*left over: decode_head"):
        load_weights(target, saved(source), fine_tune=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(depths=[2, 2, 4, 2]), "26 left over: stages.2.blocks.2"),
        (dict(depths=[2, 2, 1, 2]), "13 missing: stages.2.blocks.1"),
        (dict(embed_dims=32), r"projection.weight is \(32, 3, 4, 4\) for \(16, 3, 4, 4\)"),
        (dict(num_heads=[2, 2, 4, 8]), r"bias_table is \(49, 2\) for \(49, 1\)"),
        (dict(kind="swin_mm.ShuffleTransformer", window_size=7), "holds a Shuffle Transformer"),
    ],
)
def test_another_architecture_is_an_error(changes, message, swin, tmp_path):
    torch.save(swin(**changes).state_dict(), tmp_path / "other.pth")
    with pytest.raises(UserError, match=f"(?s)other.pth.*{message}"):
        load_weights(swin(), tmp_path / "other.pth", fine_tune=True)


DAMAGE = [
    lambda tensor: None,
    lambda tensor: tensor[..., None],
    lambda tensor: tensor[1:],
    lambda tensor: tensor.sum(),
    lambda tensor: tensor[:0],
    lambda tensor: tensor.to(torch.int8),
    lambda tensor: tensor.to("meta"),
    lambda tensor: tensor / 0,
]


@given(position=st.integers(0, 10_000), damage=st.sampled_from(DAMAGE))
def test_any_one_damaged_tensor_is_named(position, damage, swin):
    model = swin(depths=[1, 1, 1, 1])
    weights = {key: value.data for key, value in model.named_parameters()}
    key = list(weights)[1:][position % (len(weights) - 1)]
    with pytest.raises(UserError, match=re.escape(key)):
        load_weights(model, weights | {key: damage(weights[key])})


def test_prefix_picks_among_backbones(swin, scramble):
    models = {name: scramble(swin(), seed) for seed, name in enumerate(["student", "teacher"])}
    weights = torch.nn.ModuleDict(models).state_dict()
    with pytest.raises(UserError, match="several backbones"):
        load_weights(swin(), weights)
    with pytest.raises(UserError, match="nothing under"):
        load_weights(swin(), weights, prefix="pupil")
    load_weights(ours := swin(out_indices=(1, 3)), weights, prefix="teacher")
    assert not differing(ours, models["teacher"])


@pytest.mark.parametrize(("before", "after"), [(7, 12), (12, 7)])
def test_bias_tables_are_resized_as_timm_does(before, after, swin, scramble, log):
    source = scramble(swin(window_size=before)).state_dict()
    load_weights(ours := swin(window_size=after), source)
    tables = {key: value for key, value in ours.state_dict().items() if key.endswith("_table")}
    assert len(tables) == 8 and f"from window {before} to {after}" in log[0]
    for key, table in tables.items():
        expected = resize_rel_pos_bias_table_simple(source[key], (after, after), table.shape)
        torch.testing.assert_close(table, expected)


def test_testing_refuses_another_window(build, swin):
    source, target = build("upernet_swin-t"), build("upernet_swin-t")
    source.backbone = swin(window_size=12)
    with pytest.raises(UserError, match=r"is \(529, 1\) for \(169, 1\)"):
        load_weights(target, saved(source))


@pytest.mark.parametrize("kind", ["swin_mm.SwinTransformer", "swin_mm.ShuffleTransformer"])
@pytest.mark.parametrize("channels", [1, 2, 4, 6])
def test_an_adapted_stem_sees_grey_as_before(kind, channels, swin, scramble):
    source = scramble(swin(kind, window_size=3))
    load_weights(ours := swin(kind, window_size=3, in_channels=channels), source.state_dict())
    grey = torch.randn(1, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    expected = source(grey.repeat(1, 3, 1, 1))[0]
    torch.testing.assert_close(ours(grey.repeat(1, channels, 1, 1))[0], expected)


def test_an_adapted_stem_keeps_colours_apart():
    weight = torch.tensor([2.0, 3.0, 5.0]).reshape(1, 3, 1, 1)
    assert adapt.adapt_stem(weight, 4).flatten().tolist() == [1, 3, 5, 1]
