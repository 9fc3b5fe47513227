from itertools import pairwise, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from swin_mm.inference import Predictor
from swin_mm.inference.tiling.grid import overlap_of, spans
from swin_mm.inference.tiling.labels import label_in_tiles


def pooled(pixels):
    """A model with no context: each channel's mean over 4×4 pixels is a class's logit."""
    return F.avg_pool2d(torch.tensor(pixels).permute(2, 0, 1).float(), 4, ceil_mode=True)


def labels_of(logits, shape):
    return (
        F.interpolate(logits[None], scale_factor=4, mode="bilinear")[0]
        .argmax(0)[: shape[0], : shape[1]]
        .numpy()
    )


@given(st.integers(1, 20_000), st.integers(64, 2000))
def test_spans_cover_the_length_and_only_neighbours_overlap(length, side):
    found = spans(length, side)
    assert (found[0][0], found[-1][1]) == (0, length)
    assert all(0 < stop - start <= side for start, stop in found)
    assert all(a[1] - b[0] == overlap_of(side) and b[1] > a[1] for a, b in pairwise(found))
    assert all(a[1] <= c[0] for a, c in zip(found, found[2:], strict=False))


@given(st.integers(1, 300), st.integers(1, 300), st.integers(64, 200))
def test_tiles_of_a_model_without_context_give_the_whole_images_labels(height, width, side):
    image = np.random.default_rng(0).random((height, width, 3))
    assert (
        label_in_tiles(lambda tile: pooled(tile.of(image)), image.shape[:2], side)
        != labels_of(pooled(image), image.shape)
    ).mean() < 1e-4


def test_tiles_that_disagree_fade_into_each_other():
    image, side, seen = np.zeros((450, 600, 3)), 256, []

    def noise(pixels):
        seen.append(
            torch.rand(pooled(pixels).shape, generator=torch.Generator().manual_seed(len(seen)))
        )
        return seen[-1]

    found = label_in_tiles(lambda tile: noise(tile.of(image)), image.shape[:2], side)

    def weights(start, stop, length):
        weight, fade = torch.ones(-((start - stop) // 4)), torch.tensor([0, *range(15)]) / 15
        if start:
            weight[:16] = fade
        if stop < length:
            weight[-16:] = 1 - fade
        return weight

    total = torch.zeros(3, 113, 150)
    for logits, (rows, columns) in zip(
        seen, product(spans(450, side), spans(600, side)), strict=True
    ):
        weight = weights(*rows, 450)[:, None] * weights(*columns, 600)
        total[:, rows[0] // 4 :, columns[0] // 4 :][:, : len(weight), : weight.shape[1]] += (
            logits * weight
        )
    assert (found != labels_of(total, image.shape)).mean() < 1e-4


@pytest.mark.parametrize("name", ["upernet_swin-t", "mask-rcnn_swin-t"])
def test_a_tile_is_predicted_at_its_own_resolution(name, checkpoint, photo):
    image, whole = photo(0, 96, 288), Predictor(checkpoint(name))  # which leaves 96×160 as it is
    tiled, first = Predictor(checkpoint(name), tile=160)(image), whole(image[:, :160])
    if name.startswith("upernet"):
        assert np.array_equal(tiled.labels[:, :128], first.labels[:, :128])
        assert np.array_equal(tiled.labels[:, 164:], whole(image[:, 128:]).labels[:, 36:])
        return
    ours, theirs = (each[each.boxes[:, 2] < 126] for each in (tiled, first))
    assert len(ours) > 0 and np.array_equal(ours.boxes, theirs.boxes)
    assert np.array_equal(np.array(ours.masks)[..., :160], theirs.masks)
