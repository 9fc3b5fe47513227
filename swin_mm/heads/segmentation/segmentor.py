"""mmseg's EncoderDecoder, predicting labels without making full-size logits."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from mmengine.structures import PixelData
from mmseg.models import segmentors
from mmseg.structures import SegDataSample
from mmseg.utils import OptSampleList, SampleList
from torch import Tensor

from swin_mm.ops.cpu.host import recycling
from swin_mm.ops.pixels import resize_argmax, resize_logits
from swin_mm.registry import MODELS


class LazyPixelData(PixelData):
    """PixelData whose `data` is computed when it is first read."""

    _data_fields: set[str]

    @classmethod
    def of(cls, compute: Callable[[], Tensor]) -> LazyPixelData:
        lazy = cls()
        lazy._data_fields.add("data")
        lazy.__dict__["_compute"] = compute
        return lazy

    def __getattr__(self, name: str) -> Tensor:
        if name != "data" or "_compute" not in self.__dict__:
            raise AttributeError(name)
        self.__dict__["data"] = self.__dict__["_compute"]()
        del self.__dict__["_compute"]
        return self.data

    def to_dict(self) -> Mapping:
        """The evaluator converts every result, so this waits to be read as well."""
        return _Fields(self) if "_compute" in self.__dict__ else super().to_dict()


class _Fields(Mapping):
    def __init__(self, element: PixelData) -> None:
        self.element = element

    def __getitem__(self, key: str) -> Any:
        return dict(self.element.all_items())[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.element.all_keys())

    def __len__(self) -> int:
        return len(self.element.all_keys())


@MODELS.register_module()
class EncoderDecoder(segmentors.EncoderDecoder):
    """mmseg's EncoderDecoder. A result's `seg_logits` are resized only if they are read."""

    @property
    def is_fast(self) -> bool:
        """Whether `logits` covers the model."""
        return getattr(self.decode_head, "is_fast", False)

    @recycling()
    def logits(self, inputs: Tensor) -> Tensor:
        """(N, classes, h, w), at any stride, for normalised images, by tensor operations alone."""
        return self.decode_head.logits(self.extract_feat(inputs))

    def predict(self, inputs: Tensor, data_samples: OptSampleList = None) -> SampleList:
        whole = self.test_cfg is not None and self.test_cfg.get("mode", "whole") == "whole"
        if not whole or self.out_channels == 1 or not self.is_fast:
            return super().predict(inputs, data_samples)
        samples = data_samples or [SegDataSample() for _ in inputs]
        padded = samples[0].get("pad_shape", samples[0].get("img_shape", inputs.shape[2:]))[:2]
        for logits, sample in zip(self.logits(inputs), samples, strict=True):
            size = tuple(sample.get("ori_shape", padded))
            steps: dict[str, Any] = {
                "padded_size": tuple(padded),
                "padding": sample.get("img_padding_size", sample.get("padding_size", (0,) * 4)),
                "flip": sample.flip_direction if sample.get("flip") else None,
                "align_corners": self.align_corners,
            }
            sample.pred_sem_seg = PixelData(data=resize_argmax(logits, size, **steps)[None])
            sample.seg_logits = LazyPixelData.of(partial(resize_logits, logits, size, **steps))
        return samples
