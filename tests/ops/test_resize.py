import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from swin_mm.errors import UserError
from swin_mm.ops import dispatch
from swin_mm.ops.resize import resize_argmax, resize_cross_entropy, resize_logits

small = st.tuples(st.integers(1, 20), st.integers(1, 20))
large = st.tuples(st.integers(7, 70), st.integers(7, 70))


@pytest.fixture(autouse=True, scope="module")
def thin_strips():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "strip_elements", lambda _: 1)
        yield


def resize(x, size, align=False):
    return F.interpolate(x, size, mode="bilinear", align_corners=align)


@given(
    small,
    large,
    small | large,
    st.tuples(*[st.integers(0, 3)] * 4),
    st.sampled_from([None, "horizontal", "vertical"]),
    st.booleans(),
)
def test_labels_equal_resize_crop_flip_resize(source, padded, size, padding, flip, align):
    logits = torch.randn(2, 5, *source, dtype=torch.float64)
    full = F.pad(resize(logits, padded, align), [-side for side in padding])
    full = resize(full.flip({None: [], "horizontal": [3], "vertical": [2]}[flip]), size, align)
    steps = {"padded_size": padded, "padding": padding, "flip": flip, "align_corners": align}
    assert torch.equal(resize_argmax(logits, size, **steps), full.argmax(1))
    torch.testing.assert_close(resize_logits(logits[1], size, **steps), full[1])


def test_an_unknown_flip_is_refused():
    with pytest.raises(UserError, match="diagonal"):
        resize_argmax(torch.zeros(2, 4, 4), (8, 8), flip="diagonal")


@given(small, small | large, st.booleans())
def test_loss_and_gradient_equal_torchs(source, size, align):
    logits = torch.randn(2, 5, *source, dtype=torch.float64, requires_grad=True)
    labels, weights = torch.randint(5, (2, *size)), torch.rand(2, *size)
    full = resize(logits, size, align)
    expected = (F.cross_entropy(full, labels, reduction="none") * weights).sum()
    loss, predicted = resize_cross_entropy(logits, labels, weights, align)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * y, logits) for y in (loss, expected)))
    assert torch.equal(predicted, full.argmax(1))


def test_autocast_leaves_the_loss_in_float32():
    logits = torch.randn(1, 5, 8, 8).bfloat16().requires_grad_()
    labels = torch.randint(5, (1, 30, 30))
    with torch.autocast("cpu"):
        loss, _ = resize_cross_entropy(logits, labels, torch.ones(1, 30, 30))
    expected = F.cross_entropy(resize(logits.float(), (30, 30)), labels, reduction="sum")
    torch.testing.assert_close(loss, expected)


def test_full_size_logits_are_never_held():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            out = operator(*args, **(kwargs or {}))
            sizes.append(out.numel() if torch.is_tensor(out) else 0)
            return out

    logits = torch.randn(1, 20, 64, 16, requires_grad=True)
    with Watch():
        labels = resize_argmax(logits, (256, 64))
        resize_cross_entropy(logits, labels, torch.ones(1, 256, 64))[0].backward()
    assert max(sizes) <= 20 * 256 * 64 / 8


@given(st.integers(0, 99), small, st.integers(1, 4), st.booleans())
def test_dropping_classes_that_cannot_win_changes_no_label(seed, source, stride, align):
    """Smooth logits, as a trained head gives: most classes win nowhere in a strip."""
    coarse = torch.randn(1, 40, 3, 3, generator=torch.Generator().manual_seed(seed)).double()
    logits = resize(coarse, source) + 0.05 * torch.randn(1, 40, *source)
    padded, size = [side * stride for side in source], [9 * side + 5 for side in source]
    assert dispatch.prunes_classes(logits, size)
    labels = resize_argmax(logits, size, padded_size=padded, align_corners=align)
    assert torch.equal(labels, resize(resize(logits, padded, align), size, align).argmax(1))
