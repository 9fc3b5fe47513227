import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from pycocotools import mask as coco_mask

from swin_mm.ops import masks
from swin_mm.ops.masks import MaskCrop, encode_mask, paste_masks, whole_masks
from swin_mm.ops.rle import crop_of, decode_mask

SIZE = (61, 90)
BOXES = [
    [10.3, 5.8, 70.1, 44.6],
    [0, 0, 90, 61],
    [80.5, 50.2, 120, 70],  # over the border
    [-20, -9, 8, 30],
    [30.2, 30.1, 31.4, 30.9],  # about a pixel
    [12, 10, 12, 40],  # no width
    [12.5, 10, 12.5, 40],
]


@pytest.mark.parametrize("threshold", [0.5, 0.2, -1])
@pytest.mark.parametrize("paste", [whole_masks, masks._paste_everywhere], ids=["CPU", "GPU"])
def test_pastes_as_mmdet_does(paste, threshold, monkeypatch):
    monkeypatch.setattr(masks, "_STRIP", 500)
    monkeypatch.setattr(masks, "_GPU_STRIP", 12_000)
    torch.manual_seed(0)
    boxes, probabilities = torch.tensor(BOXES), torch.rand(len(BOXES), 28, 28)
    expected = torch.zeros(len(boxes), *SIZE)
    for image, grid, box in zip(expected, probabilities, boxes, strict=True):
        pasted, window = _do_paste_mask(grid[None, None], box[None], *SIZE)
        image[window] = pasted[0].nan_to_num()
    with torch.autocast("cpu"):
        found = paste(probabilities, boxes, SIZE, threshold)
    assert found.dtype == (torch.uint8 if threshold < 0 else torch.bool)
    if threshold < 0:
        assert (found - (expected * 255 - 0.5)).abs().max() < 0.51
    else:
        clear = (expected - threshold).abs() > 1e-5
        assert torch.equal(found[clear], (expected >= threshold)[clear])


def test_a_box_outside_the_image_has_an_empty_mask():
    boxes = torch.tensor([[100.0, 5, 120, 20], [-30, -30, -10, -10]])
    crops = paste_masks(torch.ones(2, 28, 28), boxes, SIZE)
    assert [coco_mask.area(encode_mask(crop, SIZE)) for crop in crops] == [0, 0]
    assert not whole_masks(torch.ones(2, 28, 28), boxes, SIZE).any()


@given(
    shape=st.tuples(*[st.integers(1, 9)] * 2),
    margins=st.tuples(*[st.sampled_from([0, 0, 1, 40])] * 4),
    density=st.sampled_from([0, 0.5, 0.9, 1]),
)
@example(shape=(4, 3), margins=(0, 0, 0, 0), density=1)
@example(shape=(4, 3), margins=(0, 0, 2, 2), density=1)
def test_encodes_as_pycocotools_does(shape, margins, density):
    pixels = np.random.default_rng(shape).random(shape) < density
    image = np.pad(pixels, [margins[:2], margins[2:]])
    expected = coco_mask.encode(np.asfortranarray(image, np.uint8))
    found = encode_mask(MaskCrop(margins[2], margins[0], pixels), image.shape)
    assert found == encode_mask(crop_of(image), image.shape)
    assert found == expected | {"counts": expected["counts"].decode()}


@given(st.integers(0, 10_000), st.integers(1, 40), st.integers(1, 40), st.floats(0, 1))
def test_run_lengths_decode_as_pycocotools_encodes_them(seed, height, width, share):
    random, mask = np.random.default_rng(seed), np.zeros((height, width), np.uint8, order="F")
    part = mask[random.integers(height) * (seed % 2) :, random.integers(width) :]
    part[:] = random.random(part.shape) < share
    rle, canvas = coco_mask.encode(mask), np.zeros_like(mask)
    crop = decode_mask(rle | {"counts": rle["counts"].decode()})
    crop.region(canvas)[:] = crop.pixels
    assert np.array_equal(canvas, mask)
