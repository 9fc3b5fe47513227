from functools import partial

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from swin_mm.inference.results import Masks
from swin_mm.inference.tiling.instances import detect_in_tiles
from swin_mm.models.detector import Detections
from swin_mm.ops.masks import MaskCrop


def perfect(scene, masks=True, label=lambda value: 0):
    """Finds what it can see of each object in a scene whose pixels hold object numbers."""
    values = [int(value) for value in np.unique(scene) if value]
    boxes, crops = [], []
    for value in values:
        x, y, width, height = cv2.boundingRect((scene == value).astype(np.uint8))
        boxes.append((x, y, x + width, y + height))
        crops.append(partial(MaskCrop, x, y, scene[y : y + height, x : x + width] == value))
    scores, labels = 1 - np.float32(values) / 100, np.int64([label(value) for value in values])
    return Detections(np.float32(boxes).reshape(-1, 4), scores, labels, crops if masks else None)


def assert_recovered(scene, side, **options):
    found, expected = (
        detect_in_tiles(
            lambda tile: perfect(tile.of(scene), **options), scene.shape[:2], side, 0.99
        ),
        perfect(scene, **options),
    )
    assert found.boxes.tolist() == expected.boxes.tolist()
    assert found.labels.tolist() == expected.labels.tolist()
    if expected.crops is not None:
        assert np.array_equal(Masks(found.crops, scene.shape), Masks(expected.crops, scene.shape))


@given(st.integers(0, 1000), st.integers(64, 200), st.booleans())
def test_discs_of_any_size_come_out_whole_and_once(seed, side, masks):
    random, scene = np.random.default_rng(seed), np.zeros((300, 420), np.uint8)
    for value in range(1, 16):
        centre, radius = (
            random.integers(0, (420, 300)).tolist(),
            int(random.integers(3, 160 // value + 10)),
        )
        if not scene[cv2.circle(np.zeros_like(scene), centre, radius, 1, -1) > 0].any():
            cv2.circle(scene, centre, radius, value, -1)
    assert_recovered(scene, side, masks=masks)


def test_neighbours_with_like_boxes_are_told_apart_by_their_masks():
    scene = np.zeros((250, 250), np.uint8)
    for value, shift in ((1, 0), (2, 8)):
        cv2.line(scene, (10 + shift, 10), (230 + shift, 230), value, 3)
    assert_recovered(scene, 128)


def test_pieces_of_different_classes_are_not_joined():
    scene = np.zeros((64, 224), np.uint8)
    scene[10:50, 10:210] = 1

    def detect(tile):
        seen = tile.of(scene) * (tile.right - tile.left <= 128)
        return perfect(seen, label=lambda _: int(tile.left > 0))

    found = detect_in_tiles(detect, scene.shape[:2], 128, 0.5)
    assert sorted(found.boxes.tolist()) == [[10, 10, 128, 50], [96, 10, 210, 50]]


def test_a_scrap_at_an_edge_is_dropped_if_the_next_tile_sees_nothing_there():
    scene = np.zeros((64, 224), np.uint8)
    scene[10:50, 115:128] = 1
    views = iter((scene[:, :128], scene[:, 96:] * 0))
    assert (
        len(detect_in_tiles(lambda _: perfect(next(views)), scene.shape[:2], 128, 0.5).boxes) == 0
    )


@pytest.mark.parametrize("masks", [True, False])
def test_an_empty_scene(masks):
    assert_recovered(np.zeros((200, 200), np.uint8), 64, masks=masks)


def test_long_thin_objects_are_joined_from_boxes_alone():
    """Boxes of lines that nearly touch can be told apart in two ways, so a rare one is lost."""
    ious = []
    for seed in range(12):
        random, scene = np.random.default_rng(seed), np.zeros((600, 600), np.uint8)
        for value in range(1, 30):
            start = random.integers(0, 600, 2)
            ends = start.tolist(), (start + random.integers(-250, 250, 2)).clip(0, 599).tolist()
            if not scene[cv2.line(np.zeros_like(scene), *ends, 1, 5) > 0].any():
                cv2.line(scene, *ends, value, 3)
        found = detect_in_tiles(lambda t, s=scene: perfect(t.of(s), False), scene.shape, 128, 0.99)
        pairs = box_iou(torch.tensor(perfect(scene).boxes), torch.tensor(found.boxes))
        ious += [*pairs.amax(0), *pairs.amax(1)]
    assert np.mean(np.array(ious) > 0.9) > 0.99


def test_an_object_is_whole_though_the_tiles_inside_it_see_nothing():
    scene = cv2.circle(np.zeros((500, 500), np.uint8), (250, 250), 230, 1, -1)
    found = detect_in_tiles(
        lambda tile: perfect(tile.of(scene) * (not tile.of(scene).all())), (500, 500), 128, 0.5
    )
    assert np.array_equal(Masks(found.crops, scene.shape), [scene > 0])


def test_one_view_of_a_small_image_serves_all_its_large_objects():
    scene, windows = np.zeros((192, 192), int), []
    for row in range(12):
        scene[16 * row : 16 * row + 8, 4:188] = row + 1

    def survey(window):  # it sees nothing, so that no object is settled
        windows.append(window)
        return perfect(0 * window.of(scene))

    found = detect_in_tiles(lambda tile: perfect(tile.of(scene)), scene.shape, 128, 0.5, survey)
    assert windows == [(0, 0, 192, 192)] and len(found.boxes) == 12
