import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mmdet.models.backbones import SwinTransformer as StockSwin
from mmengine import Config

from swin_mm import SwinTransformer, UserError
from swin_mm.ops import dispatch
from swin_mm.registry import BACKBONES

TINY = dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 2, 2, 4), drop_path_rate=0.0)


@pytest.fixture(scope="module")
def compare(scramble, close):
    def run(shape, seed=0, **options):
        ours = scramble(SwinTransformer(**TINY | options))
        stock = StockSwin(**TINY | options)
        stock.load_state_dict(ours.state_dict())
        close(
            *(
                m.stages[0].blocks[0].attn.w_msa.relative_position_index
                for m in (ours, StockSwin(**TINY | options))
            )
        )
        results = []
        for model in (ours, stock):
            torch.manual_seed(seed)
            images = torch.randn(shape, requires_grad=True)
            maps = model(images)
            sum((level * torch.randn(level.shape)).sum() for level in maps).backward()
            gradients = {name: p.grad for name, p in model.named_parameters()}
            results.append({"images": images.grad, **dict(enumerate(maps)), **gradients})
        assert results[0].keys() == results[1].keys()
        for name, expected in results[1].items():
            close(results[0][name], expected, name)

    return run


@settings(max_examples=12)
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([7, 12]))
@example(1, 1, 7)
@example(1, 1, 12)
@example(28, 28, 7)
@example(224, 56, 7)
def test_outputs_and_gradients_equal_mmdets_at_any_size(compare, height, width, window):
    compare((2, 3, height, width), window_size=window)


@pytest.mark.parametrize(
    "options",
    [
        dict(qkv_bias=False),
        dict(qk_scale=0.9),
        dict(mlp_ratio=2),
        dict(with_cp=True),
        dict(depths=(1, 3, 1, 1)),
    ],
    ids=str,
)
def test_options_mean_what_they_mean_in_mmdet(compare, options):
    compare((1, 3, 45, 70), **options)


@pytest.mark.parametrize("seed", range(3))
def test_drop_path_drops_the_same_images_as_mmdet(compare, seed):
    compare((2, 3, 40, 33), seed, drop_path_rate=0.7)


def test_strips_do_not_change_the_result(compare, monkeypatch):
    monkeypatch.setattr(dispatch, "_STRIP", 5000)
    compare((2, 3, 150, 170))


@pytest.mark.parametrize(
    ("width", "third", "window", "count"),
    [
        (96, 6, 7, 27_520_698),
        (96, 18, 7, 48_838_602),
        (128, 18, 7, 86_745_016),
        (128, 18, 12, 86_880_376),
        (192, 18, 7, 194_998_164),
        (192, 18, 12, 195_201_204),
    ],
)
def test_parameter_counts(width, third, window, count):
    heads = [width // 32 * 2**i for i in range(4)]
    with torch.device("meta"):
        model = SwinTransformer(
            embed_dims=width, depths=(2, 2, third, 2), num_heads=heads, window_size=window
        )
    assert sum(p.numel() for p in model.parameters()) == count


@pytest.mark.parametrize("frozen", [-1, 0, 2, 4])
def test_frozen_stages_are_mmdets_from_construction(frozen):
    ours, stock = (cls(**TINY, frozen_stages=frozen) for cls in (SwinTransformer, StockSwin))
    stock.train()
    assert {n: p.requires_grad for n, p in ours.named_parameters()} == {
        n: p.requires_grad for n, p in stock.named_parameters()
    }


@pytest.mark.parametrize(
    "base",
    [
        "mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
        "mmseg::_base_/models/upernet_swin.py",
    ],
)
def test_a_stock_config_needs_only_our_type(base, tmp_path, scramble, close):
    (tmp_path / "stock.py").write_text(f"_base_ = {base!r}")
    model = Config.fromfile(tmp_path / "stock.py").model
    model.backbone.init_cfg = None
    stock = BACKBONES.parent.build(model).eval()
    model.backbone.type = "swin_mm.SwinTransformer"
    ours = BACKBONES.parent.build(model).eval()
    assert isinstance(ours.backbone, SwinTransformer)
    scramble(stock.backbone)
    ours.load_state_dict(stock.state_dict())
    images = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        for got, expected in zip(
            ours.extract_feat(images), stock.extract_feat(images), strict=True
        ):
            close(got, expected)


@pytest.mark.parametrize(
    "options",
    [
        dict(use_abs_pos_embed=True),
        dict(drop_rate=0.1),
        dict(embed_dim=96),
        dict(attention="flash"),
        dict(out_indices=(4,)),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(options):
    with pytest.raises(UserError, match=next(iter(options))):
        SwinTransformer(**TINY | options)


def test_random_weights_take_a_padded_batch_as_mmdets_do():
    images, norms = torch.zeros(1, 3, 96, 192), []
    images[..., :96] = torch.randn(3, 96, 96, generator=torch.Generator().manual_seed(0))
    for kind in (SwinTransformer, StockSwin):
        torch.manual_seed(0)
        model = kind(embed_dims=32, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8))
        model.init_weights()
        sum(level.sin().mean() for level in model(images)).backward()
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))
    assert norms[0] < 5 * norms[1]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"pretrained": True}, "hf://timm"), ({"embed_dim": 96}, "embed_dims for")],
)
def test_other_libraries_arguments_get_the_remedy_at_once(options, remedy):
    with pytest.raises(UserError, match=remedy):
        SwinTransformer(**options)
