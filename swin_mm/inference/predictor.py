"""A loaded model that turns images into results."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swin_mm import weights
from swin_mm.data.bands import Pixels, check_bands
from swin_mm.data.images import Source, read_pixels
from swin_mm.data.video import is_video, read_frames
from swin_mm.errors import UserError
from swin_mm.files import digest, file_digest
from swin_mm.inference.inputs import as_iterable, find_files, is_many, nothing_in
from swin_mm.inference.loading import ModelName, resolve
from swin_mm.inference.network import Network
from swin_mm.inference.onnx.file import OnnxModel, is_onnx
from swin_mm.inference.preprocessing import Pipeline, Prepared, use_tile
from swin_mm.inference.results import MIN_SCORE, Instances, LabelMap, Masks, Result
from swin_mm.models.building import build_model
from swin_mm.models.devices import amp_dtype, autocast, choose_device
from swin_mm.ops.conv import transpose_weights
from swin_mm.ops.cpu.host import release_spare_memory


class _Decoded(NamedTuple):
    origin: dict[str, Any]  # a result's `path`, `frame` and `time`
    image: np.ndarray
    prepared: Prepared


class Predictor:
    """Predicts with a checkpoint, an ONNX file or a published model's name.

    `model` is needed only for checkpoints that swin_mm did not save. `tile` is the side of the
    overlapping squares that images are cut into, or "off"; by default, as in training. Images are
    run one at a time, since padding them to a common size would make each result depend on the
    others.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        model: ModelName | None = None,
        *,
        tile: int | str | None = None,
        device: str | None = None,
        amp: bool = False,
    ) -> None:
        self.config, contents = resolve(checkpoint, model, to_predict=True)
        use_tile(self.config, tile)
        meta = contents["meta"]["dataset_meta"]
        self.classes: tuple[str, ...] = tuple(meta["classes"])
        self.class_ids: tuple[int, ...] = tuple(meta["class_ids"])
        self.palette = (
            meta.get("palette") if isinstance(meta.get("palette"), list | tuple) else None
        )
        self.min_score = weights.min_score(contents) or MIN_SCORE
        self.identity = _identity(checkpoint, contents)
        self.pipeline, place = Pipeline(self.config), choose_device("cpu")
        if is_onnx(checkpoint):
            if amp:
                raise UserError(
                    "An ONNX file runs in float32. Leave out --amp, or use its checkpoint."
                )
            module: Any = OnnxModel(checkpoint, device)
        else:
            module = build_model(self.config, contents).to(place := choose_device(device))
            transpose_weights(module)
        self.network = Network(self.config, module, place)
        self.task, self.tile = self.network.family.task, self.network.tile
        self._amp_dtype = amp_dtype(place) if amp else None

    def __call__(self, inputs: Source | Iterable[Source]) -> Any:
        """The result for one image, or a list for a folder, a glob, a list or a video."""
        many = (
            is_many(inputs) or is_video(Path(inputs))
            if isinstance(inputs, str | os.PathLike)
            else as_iterable(inputs) is inputs
        )
        results = list(self.stream(inputs))
        return results if many else results[0]

    def stream(
        self, inputs: Source | Iterable[Source], on_error: Callable[[UserError], None] | None = None
    ) -> Iterator[Result]:
        """Results one by one, in constant memory; the next file is decoded while the model runs.

        An image that cannot be read raises `UserError`, or is given to `on_error` and skipped.
        """
        with ThreadPoolExecutor(1) as reader:
            pending, ahead = map(reader.submit, self._decoders(inputs)), None
            while decoding := ahead or next(pending, None):
                ahead = None
                try:
                    decoded = decoding.result()
                except UserError as error:
                    if on_error is None:
                        raise
                    on_error(error)
                    continue
                if not is_huge(decoded.image):
                    ahead = next(pending, None)
                result = self._predict(decoded)
                if is_huge(decoded.image):
                    release_spare_memory()
                yield result
                del decoded, result

    def _decoders(self, inputs: Source | Iterable[Source]) -> Iterator[Callable[[], _Decoded]]:
        for source in as_iterable(inputs):
            if isinstance(source, str | os.PathLike):
                for path, *_ in (files := find_files(source)):
                    if is_video(path):
                        yield from self._frames(path)
                    else:
                        yield partial(self._decode, path, path=path)
                if not files:
                    yield partial(_fail, UserError(nothing_in(source)))
                continue
            try:  # copied now, because a video reader may reuse the object for its next frame
                yield partial(self._decode, _copied(read_pixels(source)))
            except UserError as error:
                yield partial(_fail, error)

    def _frames(self, path: Path) -> Iterator[Callable[[], _Decoded]]:
        try:
            for frame, (values, time) in enumerate(read_frames(path)):
                pixels = Pixels(values, str(path))
                if self.pipeline.bands:  # one message, not one a frame
                    check_bands(pixels, self.pipeline.bands)
                yield partial(self._decode, pixels, path=path, frame=frame, time=time)
        except UserError as error:
            yield partial(_fail, error)

    def _decode(self, source: Path | Pixels, **origin: Any) -> _Decoded:
        pixels = source if isinstance(source, Pixels) else read_pixels(source)
        return _Decoded(origin, *self.pipeline(pixels))

    def _predict(self, decoded: _Decoded) -> Result:
        origin, image, prepared = decoded
        common: dict[str, Any] = dict(origin, image=image, palette=self.palette)
        common |= dict(classes=self.classes, class_ids=self.class_ids)
        with autocast(self.network.device, self._amp_dtype):
            found = self.network(prepared)
        if isinstance(found, np.ndarray):
            return LabelMap(labels=found, **common)
        boxes, scores, labels, crops = found
        masks = None if crops is None else Masks(crops, image.shape[:2])
        return Instances(
            boxes=boxes,
            scores=scores,
            labels=labels,
            masks=masks,
            min_score=self.min_score,
            **common,
        )


def _identity(source: str | Path, contents: dict[str, Any]) -> str:
    """A digest that tells models apart, from their classes and a sample of each tensor."""
    if not (tensors := contents["state_dict"]):
        return file_digest(source)
    samples = [tensor.flatten()[:64].tolist() for tensor in tensors.values()]
    return digest(repr((samples, list(contents["meta"]["dataset_meta"]["classes"]))).encode())


def _copied(pixels: Pixels) -> Pixels:
    return pixels._replace(values=pixels.values.copy())


def _fail(error: UserError) -> _Decoded:
    raise error


def is_huge(image: np.ndarray) -> bool:
    """Whether an image should be the only one in memory, at the cost of overlapping no work."""
    return image.shape[0] * image.shape[1] > 16_000_000
