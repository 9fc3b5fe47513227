import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from swin_mm.errors import UserError
from swin_mm.ops import dispatch
from swin_mm.ops.pixels import resize_argmax, resize_cross_entropy, resize_logits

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
    picked = full.gather(1, resize_argmax(logits.float(), size, **steps)[:, None])  # by the kernel
    torch.testing.assert_close(picked[:, 0], full.amax(1), rtol=0, atol=1e-6)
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


@given(small, small | large, st.sampled_from([1, 2, 16, 37]), st.booleans())
def test_the_float32_kernel_equals_torch_in_float64(source, size, classes, align):
    torch.manual_seed(0)
    logits = (10 * torch.randn(2, classes, *source)).requires_grad_()
    labels, weights = torch.randint(classes, (2, *size)), torch.rand(2, *size)
    full = resize(logits.double(), size, align)
    expected = (F.cross_entropy(full, labels, reduction="none") * weights).sum().float()
    loss, predicted = resize_cross_entropy(logits, labels, weights, align)
    found, exact = ((y, *torch.autograd.grad(3 * y, logits)) for y in (loss, expected))
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-3)
    assert (full.amax(1) - full.gather(1, predicted[:, None])[:, 0]).max() < 1e-5


def test_the_first_of_equal_classes_wins():
    logits = torch.zeros(40, 2, 2)
    logits[[7, 19, 23, 35]] = 1
    assert resize_argmax(logits, (5, 5)).eq(7).all()


def test_a_nan_reaches_the_loss_and_a_label_that_is_no_class_is_refused():
    logits, labels, weights = (
        torch.zeros(1, 3, 2, 2),
        torch.zeros(1, 4, 4).long(),
        torch.ones(1, 4, 4),
    )
    for label in (-1, 3):
        with pytest.raises(RuntimeError, match="out of bounds"):
            resize_cross_entropy(logits, labels + label, weights)
    logits[0, 2, 0, 0] = torch.nan
    assert resize_cross_entropy(logits, labels, weights)[0].isnan()
    assert resize_argmax(logits * torch.nan, (4, 4)).eq(0).all()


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

    logits = torch.randn(1, 64, 64, 16, requires_grad=True)
    with Watch():
        labels = resize_argmax(logits, (512, 128))
        resize_cross_entropy(logits, labels, torch.ones(1, 512, 128))[0].backward()
    assert max(sizes) <= 64 * 512 * 128 / 8
