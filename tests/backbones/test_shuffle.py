import copy

import pytest
import torch
from safetensors.torch import load_file

from swin_mm import ShuffleTransformer, UserError

TINY = dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 2, 2, 4), drop_path_rate=0.0)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_equals_the_authors_model(shared, close, mode):
    model = ShuffleTransformer(
        embed_dims=32, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8), drop_path_rate=0
    )
    weights = load_file(shared / "reference/shuffle_weights.safetensors")
    missing, _ = model.load_state_dict(weights, strict=False)
    assert all(name.startswith("norm") for name in missing)
    for i in range(4):  # the reference has no output norms
        setattr(model, f"norm{i}", torch.nn.Identity())
    reference = load_file(shared / "reference/shuffle_outputs.safetensors")
    with torch.no_grad():
        maps = model.train(mode == "train")(reference["input"].float())
    for i, level in enumerate(maps):
        close(level[:, ::4], reference[f"{mode}.stage{i + 1}"])


@pytest.mark.parametrize(("height", "width"), [(1, 1), (5, 33), (97, 64)])
def test_trains_at_any_size_with_sides_rounded_up(height, width):
    model = ShuffleTransformer(**TINY)
    maps = model(torch.randn(1, 3, height, width))
    assert [level.shape[1:] for level in maps] == [
        (2 * stride, -(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)
    ]
    sum((level * torch.randn_like(level)).sum() for level in maps).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    ("width", "third", "count"), [(96, 6, 27_763_482), (96, 18, 49_307_178), (128, 18, 87_373_560)]
)
def test_parameter_counts(width, third, count):
    heads = [width // 32 * 2**i for i in range(4)]
    with torch.device("meta"):
        model = ShuffleTransformer(embed_dims=width, depths=(2, 2, third, 2), num_heads=heads)
    assert sum(p.numel() for n, p in model.named_parameters() if not n.startswith("norm")) == count


def test_with_cp_changes_neither_gradients_nor_statistics(scramble):
    plain = scramble(ShuffleTransformer(**TINY | dict(drop_path_rate=0.5)))
    saving = copy.deepcopy(plain)
    saving.with_cp = True
    for model in (plain, saving):
        torch.manual_seed(0)
        sum(
            (level * torch.randn(level.shape)).sum() for level in model(torch.randn(2, 3, 70, 50))
        ).backward()
    torch.testing.assert_close(saving.state_dict(), plain.state_dict())
    torch.testing.assert_close(
        [p.grad for p in saving.parameters()], [p.grad for p in plain.parameters()]
    )


@pytest.mark.parametrize(
    ("options", "still"),
    [(dict(norm_eval=True), ("",)), (dict(frozen_stages=1), ("to_token", "stage1", "norm0"))],
)
def test_frozen_statistics_stay(options, still):
    model = ShuffleTransformer(**TINY | options).train()
    model(torch.randn(2, 3, 40, 40))
    for name, buffer in model.named_buffers():
        if name.endswith("running_mean"):
            assert buffer.any() != name.startswith(still), name


def test_norm_cfg_reaches_every_norm():
    model = ShuffleTransformer(**TINY, norm_cfg=dict(type="SyncBN"))
    norms = [m for m in model.modules() if hasattr(m, "running_mean")]
    assert {isinstance(norm, torch.nn.SyncBatchNorm) for norm in norms} == {True}
    with pytest.raises(UserError, match="BN or SyncBN"):
        ShuffleTransformer(**TINY, norm_cfg=dict(type="LN"))
