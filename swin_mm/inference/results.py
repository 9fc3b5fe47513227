"""What a prediction returns: objects that can draw and save themselves."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from PIL import Image

from swin_mm.data.signature import save_signed
from swin_mm.errors import UserError
from swin_mm.models.detector import LazyCrop
from swin_mm.ops.masks import MaskCrop, encode_mask
from swin_mm.visuals.overlay import Palette, Parts, draw_instances, draw_label_map

MIN_SCORE = 0.3  # for a checkpoint that has no threshold of its own
_NOTEBOOK_SIDE = 2048


@dataclass(frozen=True, eq=False)
class Masks(Sequence[np.ndarray]):
    """One (H, W) boolean array per instance, made when it is asked for.

    A hundred masks of a 32-megapixel photo would take 3 GB; until then they take 300 kB.
    """

    crops: Sequence[LazyCrop] = field(repr=False)
    size: tuple[int, int]  # height, width

    def __len__(self) -> int:
        return len(self.crops)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray | list[int]) -> Masks: ...
    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer):
            return Masks([self.crops[i] for i in np.arange(len(self))[index]], self.size)
        left, top, pixels = self.crop(index)
        full = np.zeros(self.size, dtype=bool)
        full[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return full

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        stack = np.empty((len(self), *self.size), dtype=dtype or bool)
        for i, mask in enumerate(self):
            stack[i] = mask
        return stack

    def crop(self, index: int | np.integer) -> MaskCrop:
        """The mask around its box alone: (left, top, boolean pixels)."""
        return self.crops[int(index)]()

    def rle(self, index: int) -> dict[str, Any]:
        """The mask in COCO's run-length encoding."""
        return encode_mask(self.crop(index), self.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Result:
    image: np.ndarray = field(repr=False)  # (H, W, 3) upright RGB
    classes: tuple[str, ...] = field(repr=False)  # in label order
    class_ids: tuple[int, ...] = field(repr=False)  # the dataset's own id for each label
    palette: Palette | None = field(default=None, repr=False)
    path: Path | None = None  # None for an image that came from memory
    frame: int | None = None  # of a video, from 0
    time: float | None = field(default=None, repr=False)  # of that frame, in seconds

    def draw(self) -> Image.Image:
        raise NotImplementedError

    def _repr_jpeg_(self) -> bytes:
        """What Jupyter shows."""
        (picture := self.draw()).thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()


@dataclass(frozen=True, eq=False, kw_only=True)
class Instances(_Result):
    """The objects in one image, best first. Index it to keep some: `found[found.scores > 0.5]`."""

    boxes: np.ndarray  # (N, 4) float32: left, top, right, bottom
    scores: np.ndarray  # (N,) float32
    labels: np.ndarray  # (N,) int64, indices into `classes`
    masks: Masks | None  # None for a model without a mask head
    min_score: float = MIN_SCORE  # the checkpoint's threshold, from which `draw` shows them

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | np.ndarray | list[int]) -> Self:
        kept = np.atleast_1d(np.arange(len(self))[index])
        masks = None if self.masks is None else self.masks[kept]
        return replace(
            self,
            boxes=self.boxes[kept],
            scores=self.scores[kept],
            labels=self.labels[kept],
            masks=masks,
        )

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    @property
    def names(self) -> list[str]:
        """Each instance's class name."""
        return [self.classes[label] for label in self.labels]

    @property
    def areas(self) -> np.ndarray:
        """(N,) pixels in each mask, or in each box for a model without masks."""
        if self.masks is None:
            return (self.boxes[:, 2:] - self.boxes[:, :2]).prod(axis=1).round().astype(np.int64)
        return np.array([np.count_nonzero(crop().pixels) for crop in self.masks.crops], np.int64)

    def confident(self, min_score: float | None = None) -> Self:
        """Those that score at least `min_score`, by default the checkpoint's threshold."""
        return self[self.scores >= (self.min_score if min_score is None else min_score)]

    def to_coco(self, **extra: Any) -> list[dict[str, Any]]:
        """Entries of a COCO results list, each beginning with `extra` (`image_id=7`, say)."""
        entries = []
        for i, (left, top, right, bottom) in enumerate(self.boxes.tolist()):
            entry = extra | {
                "category_id": self.class_ids[self.labels[i]],
                "category_name": self.classes[self.labels[i]],
                "bbox": [left, top, right - left, bottom - top],
                "score": float(self.scores[i]),
            }
            entries.append(
                entry if self.masks is None else entry | {"segmentation": self.masks.rle(i)}
            )
        return entries

    def draw(self, min_score: float | None = None, draw: Parts = None) -> Image.Image:
        """The image with the `confident` instances. `draw` names what to show of them."""
        shown = self.confident(min_score)
        return draw_instances(
            self.image,
            shown.boxes,
            shown.labels,
            self.classes,
            masks=None if shown.masks is None else shown.masks.crops,
            scores=shown.scores,
            palette=self.palette,
            parts=draw,
        )

    def save(self, path: str | Path, min_score: float | None = None, draw: Parts = None) -> None:
        """Write `draw`'s picture."""
        _save(self.draw(min_score, draw), Path(path), self.path)


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelMap(_Result):
    """The class of every pixel of one image."""

    labels: np.ndarray  # (H, W), indices into `classes`

    @property
    def ids(self) -> np.ndarray:
        """(H, W): the dataset's own class ids, as its label files hold them."""
        return np.array(self.class_ids, dtype=np.min_scalar_type(max(self.class_ids)))[self.labels]

    @property
    def areas(self) -> np.ndarray:
        """(classes,) pixels of each class."""
        strips = np.array_split(self.labels, self.labels.size // (1 << 22) + 1)
        return sum(np.bincount(strip.ravel(), minlength=len(self.classes)) for strip in strips)  # type: ignore[return-value]

    def mask(self, name: str) -> np.ndarray:
        """(H, W) boolean: the pixels of one class."""
        if name not in self.classes:
            raise UserError(
                f"There is no class {name!r}. The model knows {', '.join(self.classes)}."
            )
        return self.labels == self.classes.index(name)

    def draw(self) -> Image.Image:
        """The image tinted by class, above a legend."""
        return draw_label_map(self.image, self.labels, self.classes, palette=self.palette)

    def save(self, path: str | Path) -> None:
        """Write `draw`'s picture."""
        _save(self.draw(), Path(path), self.path)

    def save_ids(self, path: str | Path) -> None:
        """Write `ids` as a grey PNG, of 16 bits if an id needs them."""
        if Path(path).suffix.lower() != ".png":
            raise UserError(
                f"{path} would not keep class ids exactly. Use a name that ends in .png."
            )
        _save(Image.fromarray(self.ids), Path(path), self.path)


Result = Instances | LabelMap


def _save(picture: Image.Image, path: Path, source: Path | None) -> None:
    """Write a signed image file, whole or not at all, and never over its source."""
    if source is not None and source.exists() and path.exists() and path.samefile(source):
        raise UserError(f"{path} is the input image. Save under another name.")
    save_signed(picture, path)
