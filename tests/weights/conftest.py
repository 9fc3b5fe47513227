import pytest
import torch

from swin_mm.registry import BACKBONES


@pytest.fixture(scope="session")
def scramble():
    """Give every parameter its own values: norms at 1 and 0 would hide a wrong channel order."""

    def scramble(module, seed=0):
        generator = torch.Generator().manual_seed(seed)
        for parameter in module.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
        return module.eval()

    return scramble


@pytest.fixture(scope="session")
def swin():
    def swin(kind="swin_mm.SwinTransformer", **changes):
        size = dict(embed_dims=16, depths=[2, 2, 2, 2], num_heads=[1, 2, 4, 8], window_size=4)
        return BACKBONES.build(dict(type=kind, **size | changes)).eval()

    return swin
