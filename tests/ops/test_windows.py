import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_mm.ops.windows import window_layout

CPU = torch.device("cpu")
SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40))


@given(SHAPES, st.integers(1, 12), st.sampled_from(["regular", "shifted", "shuffled"]))
def test_each_token_has_one_slot_among_its_own_images_windows(shape, window, arrangement):
    layout = window_layout(shape, window, arrangement, hide_pads=True, device=CPU)
    batch, pixels = shape[0], shape[1] * shape[2]
    real = layout.index < batch * pixels
    assert layout.padded == (not real.all())
    for image, slots in enumerate(layout.index.view(batch, -1)):
        tokens = slots[slots < batch * pixels].sort().values
        assert tokens.equal(torch.arange(pixels) + image * pixels)
    if layout.padded:
        assert not set(layout.groups[real].tolist()) & set(layout.groups[~real].tolist())


@given(SHAPES, st.integers(2, 12))
def test_shifted_windows_are_a_roll_of_the_padded_map(shape, window):
    batch, height, width = shape
    count = batch * height * width
    tokens = torch.nn.functional.pad(
        torch.arange(count).view(shape), (0, -width % window, 0, -height % window), value=count
    )
    rolled = tokens.roll((-(window // 2),) * 2, (1, 2))
    expected = rolled.unfold(1, window, window).unfold(2, window, window).reshape(-1, window**2)
    assert window_layout(shape, window, "shifted", hide_pads=False, device=CPU).index.equal(
        expected
    )


def test_a_layout_made_for_inference_serves_training():
    with torch.inference_mode():
        layout = window_layout((1, 41, 43), 7, "shifted", hide_pads=False, device=CPU)
    assert not layout.index.is_inference()
