"""Pooling RoIs from the pyramid."""

from collections.abc import Sequence

from mmcv.ops import RoIAlign
from mmdet.models.roi_heads import roi_extractors
from torch import Tensor

from swin_mm.ops.roi_align import roi_align
from swin_mm.registry import MODELS


@MODELS.register_module()
class SingleRoIExtractor(roi_extractors.SingleRoIExtractor):
    """mmdet's extractor on our RoIAlign. Its output is channels-last."""

    @property
    def is_plain(self) -> bool:
        """Whether it pools by average, aligned RoIAlign."""
        layer = self.roi_layers[0]
        return type(layer) is RoIAlign and layer.aligned and layer.pool_mode == "avg"

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        if not self.is_plain or roi_scale_factor is not None:
            return super().forward(feats, rois, roi_scale_factor)
        layer = self.roi_layers[0]
        # An inverted box has no size, and so a level that is out of range.
        levels = self.map_roi_levels(rois, len(feats)).clamp(0, len(feats) - 1)
        scales = [1 / stride for stride in self.featmap_strides[: len(feats)]]
        return roi_align(feats, rois, levels, scales, layer.output_size, layer.sampling_ratio)
