import pytest
import torch


@pytest.fixture(scope="session")
def scramble():
    """Gives every parameter and statistic a random value, so that no term can hide."""

    def apply(model, seed=0):
        generator = torch.Generator().manual_seed(seed)
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.randn(tensor.shape, generator=generator)
                if "bias" in name:
                    tensor.copy_(noise * 0.5)
                elif tensor.ndim > 1:
                    tensor.copy_(noise * tensor[0].numel() ** -0.5)
                else:
                    tensor.copy_(1 + 0.2 * noise.clamp(-3, 3))
        return model

    return apply


@pytest.fixture(scope="session")
def close():
    """Asserts agreement to 1e-4, relative to the largest expected value."""

    def check(got, expected, name=""):
        assert got.shape == expected.shape, name
        assert (got - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-9, name

    return check
