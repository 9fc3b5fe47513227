"""What every reader of objects shares: laying labels on the upright image, and cleaning them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from swin_mm.data.folder import Folder
from swin_mm.data.geometry import Box, Frame, Mask, Size, extent, mask_area
from swin_mm.data.images import ImageInfo
from swin_mm.data.info import DatasetInfo, Instance, Sample
from swin_mm.errors import UserError, some

MISSING = "Missing images, left out"
RESIZED = "Images whose labels were made for another size, left out (see --size-mismatch)"
BAD_MASK = "Bad polygons or masks, dropped"
_EMPTY = "Objects with no area inside their image, left out"
_CLIPPED = "Boxes that reach outside their image, clipped"


@dataclass(slots=True)
class Shape:
    """An object as its file gives it."""

    label: int
    box: Box | None = None
    mask: Mask | None = None
    area: float | None = None
    crowd: bool = False


def find_frames(
    folder: Folder, images: Sequence[tuple[str, ImageInfo, Size | None]]
) -> list[Frame | None]:
    """Which pixels each image's labels lie on, given their size. None where it is not the image's.

    That size tells stored pixels from upright ones only if EXIF swaps an image's unequal sides.
    What those images show holds for the others too.
    """
    told: dict[bool | None, list[str]] = defaultdict(list)
    readings = [_is_stored(folder, *image[1:]) for image in images]
    for (name, info, _), stored in zip(images, readings, strict=True):
        if info.orientation != 1:
            told[stored].append(name)
    if len(told) == 3 and not folder.options.exif:
        raise UserError(
            f"{told[True][0]} was labelled as it is stored, and {told[False][0]} upright, as its "
            f"EXIF tag turns it. For {some(told[None])}, pass --exif stored or --exif upright."
        )
    usual = folder.options.exif == "stored" if folder.options.exif else True in told
    frames: list[Frame | None] = []
    for (_, info, declared), stored in zip(images, readings, strict=True):
        upright = info.height, info.width
        orientation = info.orientation if (usual if stored is None else stored) else 1
        own = upright[::-1] if orientation > 4 else upright
        if declared in (None, own) or folder.options.size_mismatch == "keep":
            frames.append(Frame(own, orientation, upright))
        else:
            scales = folder.options.size_mismatch == "scale"
            frames.append(Frame(declared, orientation, upright) if declared and scales else None)
    return frames


def _is_stored(folder: Folder, info: ImageInfo, declared: Size | None) -> bool | None:
    if info.orientation <= 4 or info.height == info.width or not declared:
        return None
    fits = sorted(declared) == sorted((info.height, info.width))
    if not (fits or folder.options.size_mismatch == "scale"):
        return None
    return (declared[0] > declared[1]) != (info.height > info.width)


def misfit(info: ImageInfo, declared: Size | None) -> str:
    assert declared is not None
    return f"is {info.width}×{info.height}, its labels {declared[1]}×{declared[0]}"


def refuse_if_mostly_resized(folder: Folder, kept: int) -> None:
    if len(places := folder.reports.get(RESIZED, [])) > kept:
        raise UserError(
            f"Most labels were made for another image size: {some(places[:3])}. Pass "
            "--size-mismatch scale if the images were resized afterwards, or --size-mismatch keep "
            "if only the recorded sizes are wrong."
        )


@dataclass
class Collector:
    """Gathers the samples of a dataset of objects."""

    folder: Folder
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    boxes: int = 0
    fractions: int = 0  # boxes that look like fractions of the image
    outside: int = 0  # boxes that reach far outside it
    normalised: bool = False  # whether coordinates are meant as such fractions
    waiting: list[tuple] = field(default_factory=list)

    def locate(self, written: str, beside: str, labelled: bool = True) -> str | None:
        """The image that an annotation file means, or None with a report."""
        found = self.folder.find_images(written, beside)
        if not found:
            self.folder.leave_out(MISSING, written, labelled=labelled)
        elif len({(self.folder.root / name).read_bytes() for name in found[:8] if found[1:]}) > 1:
            raise UserError(
                f"{beside} names {written}, which could be any of {some(found)}. "
                "Write more of the path in that file, or move the other images away."
            )
        return found[0] if found else None

    def add(
        self,
        split: str,
        name: str,
        shapes: list[Shape],
        declared: Size | None = None,
        image_id: int | None = None,
    ) -> None:
        self.splits.setdefault(split, [])
        if info := self.folder.probe(name, bool(shapes)):
            self.folder.accounted.add(name)
            self.waiting.append((name, info, declared, split, shapes, image_id))

    def _place_shapes(self) -> None:
        frames = find_frames(self.folder, [entry[:3] for entry in self.waiting])
        self.waiting.reverse()  # each is freed as it is done
        for frame in frames:
            name, info, declared, split, shapes, image_id = self.waiting.pop()
            if not frame:
                self.folder.leave_out(RESIZED, name, misfit(info, declared), bool(shapes))
                continue
            if self.normalised:
                frame = frame._replace(source=(1, 1))
            sample = Sample.of(self.folder.root / name, info)
            sample.image_id = image_id
            seen: dict[tuple[int, Box], Instance] = {}
            for instance in filter(None, (self._clean(shape, frame, name) for shape in shapes)):
                twin = seen.setdefault((instance.label, instance.box), instance)
                if twin is not instance and twin == instance:
                    self.folder.report("Objects labelled twice, kept as they are", name)
                sample.instances.append(instance)
            self.splits[split].append(sample)

    def describe(self, format: str, classes: list[str], class_ids: list[int]) -> DatasetInfo:
        self._place_shapes()
        refuse_if_mostly_resized(self.folder, sum(map(len, self.splits.values())))
        if self.boxes and self.fractions == self.boxes:
            raise UserError("Every box lies within the first pixel. Write coordinates in pixels.")
        if self.boxes >= 10 and self.outside > self.boxes / 2:
            places = self.folder.reports.get(_CLIPPED) or self.folder.reports[_EMPTY]
            raise UserError(
                f"Most boxes reach far outside their images, as in {places[0]}. Check the export: "
                "COCO takes [left, top, width, height] in pixels; YOLO, the centre and size."
            )
        return DatasetInfo(self.folder.root, format, None, classes, class_ids, self.splits)

    def _clean(self, shape: Shape, frame: Frame, name: str) -> Instance | None:
        report, (height, width) = self.folder.report, frame.target
        box, mask, area = shape.box, shape.mask, shape.area
        if box and not math.isfinite(sum(box)):
            box = None
        if not frame.is_identity:
            box, mask, area = box and frame.box(box), mask and frame.mask(mask), None
        if isinstance(mask, dict) and tuple(mask["size"]) != frame.target:
            mask = []
            report("Masks of another size than their image, dropped", name)
        if mask:
            bounds = extent(mask)
            # Rasterising takes memory in proportion to a polygon's length.
            is_wild = max(-bounds[0], -bounds[1], bounds[2], bounds[3]) > 5 * (width + height)
            if is_wild or bounds[2] <= bounds[0] or bounds[3] <= bounds[1]:
                mask = []
                report(BAD_MASK, name)
            elif not box or _differ(box, bounds):
                if box:
                    report("Boxes that disagree with their mask, redrawn around it", name)
                box, area = bounds, None
        if not box:
            report("Objects with no usable box or mask, left out", name)
            return None

        x1, y1, x2, y2 = box
        excess = max(-x1, -y1, x2 - width, y2 - height)
        self.boxes += 1
        self.fractions += x2 <= 2 and y2 <= 2 and x2 - x1 < 1
        if excess > 0:
            self.outside += not mask and excess > 0.05 * max(width, height)
            box = x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
        if x2 <= x1 or y2 <= y1:
            report(_EMPTY, name)
            return None
        if excess > 1:
            report(_CLIPPED, name)
        if not (area and 0 < area < math.inf):
            area = mask_area(mask, frame.target) if mask else None
        if area == 0:  # a sliver that covers no pixel
            mask = []
            report(BAD_MASK, name)
        return Instance(shape.label, box, mask, area or (x2 - x1) * (y2 - y1), shape.crowd)


def _differ(box: Box, bounds: Box) -> bool:
    """Whether a box is further from its mask than a loose hand explains."""
    slack_x, slack_y = 2 + (bounds[2] - bounds[0]) / 4, 2 + (bounds[3] - bounds[1]) / 4
    return (
        not (box[0] < box[2] and box[1] < box[3])
        or abs(box[0] - bounds[0]) > slack_x
        or abs(box[2] - bounds[2]) > slack_x
        or abs(box[1] - bounds[1]) > slack_y
        or abs(box[3] - bounds[3]) > slack_y
    )
