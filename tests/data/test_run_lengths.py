import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from swin_mm.data.run_lengths import encode_masks


@given(st.integers(1, 70), st.integers(1, 70))
@example(1, 1)
@example(1, 9)
@example(300, 401)
def test_runs_equal_pycocotools(height, width):
    densities = np.reshape([0, 0.0001, 0.02, 0.5, 0.999, 1], (-1, 1, 1))
    masks = np.random.default_rng(0).random((len(densities), height, width)) < densities
    stripes = np.indices((height, width)).sum(axis=0) % 2 == 0
    for batch in (masks, masks[:, ::-1], stripes[None], ~stripes[None]):
        expected = coco_mask.encode(np.asfortranarray(batch.transpose(1, 2, 0), np.uint8))
        assert encode_masks(batch) == [r | {"counts": r["counts"].decode()} for r in expected]
