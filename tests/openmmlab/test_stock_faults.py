import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmcv.utils.ext_loader import check_ops_exist
from mmdet.models import SingleRoIExtractor
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmdet.structures.mask import BitmapMasks
from mmengine import Config
from mmengine.utils.dl_utils import mmcv_full_available
from mmseg.models.losses import CrossEntropyLoss


@pytest.mark.parametrize("package", ["mmdet", "mmseg"])
def test_external_bases_load(package, tmp_path):
    (tmp_path / "config.py").write_text(f"_base_ = '{package}::_base_/default_runtime.py'")
    assert Config.fromfile(tmp_path / "config.py").default_scope == package


def test_rois_keep_their_place_on_half_precision_features():
    features = torch.zeros(1, 1, 4, 1100, dtype=torch.bfloat16)
    features[..., 1029:1032] = 1
    extractor = SingleRoIExtractor(dict(type="RoIAlign", output_size=(1, 2)), 1, [1])
    pooled = extractor([features], torch.tensor([[0.0, 1029, 1, 1035, 3]]))
    assert pooled.dtype == torch.bfloat16
    assert pooled.flatten().tolist() == [1, 0]


def test_half_precision_deltas_are_decoded_in_float32():
    anchors, deltas = (
        torch.tensor([[1029.0, 0, 1035, 6]]),
        torch.tensor([[0, 0, 0.5, 0]]).bfloat16(),
    )
    half_width = 3 * np.exp(0.5)
    expected = [1032 - half_width, 0, 1032 + half_width, 6]
    assert DeltaXYWHBBoxCoder().decode(anchors, deltas)[0].tolist() == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("avg_non_ignore", [False, True])
def test_class_weights_on_a_padded_crop_give_torchs_loss(avg_non_ignore):
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 2, 5, 5), torch.randint(2, (2, 5, 5))
    labels[:, 3:] = 255
    loss = CrossEntropyLoss(class_weight=[1, 5], avg_non_ignore=avg_non_ignore)
    expected = F.cross_entropy(logits, labels, torch.tensor([1.0, 5]), ignore_index=255)
    torch.testing.assert_close(loss(logits, labels, ignore_index=255), expected)


@pytest.mark.parametrize(("warp", "amount"), [("rotate", 30), ("shear", 0.3), ("translate", 3)])
def test_130_masks_warp_as_two_halves_do(warp, amount):
    masks = BitmapMasks(
        np.random.default_rng(0).integers(2, size=(130, 9, 12), dtype=np.uint8), 9, 12
    )
    halves = [getattr(half, warp)((9, 12), amount).masks for half in (masks[:65], masks[65:])]
    np.testing.assert_array_equal(
        getattr(masks, warp)((9, 12), amount).masks, np.concatenate(halves)
    )


def test_the_compiled_ops_are_found_without_find_loader():
    assert mmcv_full_available() and check_ops_exist()
