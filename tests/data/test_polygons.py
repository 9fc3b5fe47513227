import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from swin_mm.data import polygons
from swin_mm.ops.rle import crop_of


def drawn(rings, size=(90, 120)):
    rles = coco_mask.frPyObjects([ring.ravel().tolist() for ring in rings], *size)
    return coco_mask.decode(coco_mask.merge(rles)) > 0


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def blotches(seed, cells):
    coarse = np.random.default_rng(seed).random((cells, cells, 3))
    return cv2.resize(coarse, (120, 90), interpolation=cv2.INTER_CUBIC).argmax(axis=2)


@given(st.integers(0, 1000), st.integers(3, 40))
def test_parts_and_holes_survive_in_one_ring_or_several(seed, cells):
    mask = blotches(seed, cells) > 0
    rings = polygons.outlines(crop_of(mask))
    assert min(iou(drawn(rings), mask), iou(drawn([polygons.joined(rings)]), mask)) > 0.93


def test_a_washer_keeps_its_hole_in_few_corners():
    mask = cv2.circle(np.zeros((90, 120), np.uint8), (60, 45), 30, 1, 20) > 0
    (ring,) = polygons.outlines(crop_of(mask))
    assert len(ring) < 60 and not drawn([ring])[35:55, 50:70].any()


@given(st.integers(0, 1000), st.integers(3, 12))
def test_regions_leave_no_gaps(seed, cells):
    labels, painted = blotches(seed, cells), np.full((90, 120), -1)
    for label, ring in polygons.region_outlines(labels):
        painted[drawn([ring])] = label
    assert painted.min() >= 0 and (painted == labels).mean() > 0.95
