"""What every reader of objects shares: laying labels on the upright image, and cleaning them."""

import math
from dataclasses import dataclass, field

from swin_mm.data.description import Description, Instance, Sample
from swin_mm.data.folder import Folder
from swin_mm.data.geometry import Box, Frame, Mask, Size, extent, mask_area
from swin_mm.data.images import ImageInfo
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


def find_frame(folder: Folder, name: str, info: ImageInfo, declared: Size | None) -> Frame | None:
    """Which pixels were labelled, as told by the labels' size. None, with a report, if neither."""
    upright = info.height, info.width
    stored = upright[::-1] if info.orientation > 4 else upright
    if declared in (None, upright):
        return Frame(upright, 1, upright)
    assert declared is not None
    if declared == stored:
        return Frame(stored, info.orientation, upright)
    if folder.options.size_mismatch == "keep":
        return Frame(upright, 1, upright)
    if folder.options.size_mismatch == "scale":
        is_turned = (declared[0] > declared[1]) != (info.height > info.width)
        return Frame(declared, info.orientation if is_turned and stored != upright else 1, upright)
    folder.report(
        RESIZED, f"{name} is {info.width}×{info.height}, its labels {declared[1]}×{declared[0]}"
    )
    return None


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

    def locate(self, written: str, beside: str) -> str | None:
        """The image that an annotation file means, or None with a report."""
        found = self.folder.find_images(written, beside)
        if not found:
            self.folder.report(MISSING, written)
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
        *,
        normalised: bool = False,
        image_id: int | None = None,
    ) -> None:
        samples = self.splits.setdefault(split, [])
        if not (info := self.folder.probe(name)):
            return
        if not (frame := find_frame(self.folder, name, info, declared)):
            return
        if normalised:
            frame = frame._replace(source=(1, 1))
        instances: list[Instance] = []
        seen: dict[tuple[int, Box], Instance] = {}
        for shape in shapes:
            if instance := self._clean(shape, frame, name):
                twin = seen.setdefault((instance.label, instance.box), instance)
                if twin is not instance and twin == instance:
                    self.folder.report("Objects labelled twice, kept as they are", name)
                instances.append(instance)
        sample = Sample(self.folder.root / name, info.width, info.height, instances)
        sample.image_id, sample.fingerprint = image_id, info.fingerprint
        samples.append(sample)

    def describe(self, format: str, classes: list[str], class_ids: list[int]) -> Description:
        refuse_if_mostly_resized(self.folder, sum(map(len, self.splits.values())))
        if self.boxes and self.fractions == self.boxes:
            raise UserError("Every box lies within the first pixel. Write coordinates in pixels.")
        if self.boxes >= 10 and self.outside > self.boxes / 2:
            places = self.folder.reports.get(_CLIPPED) or self.folder.reports[_EMPTY]
            raise UserError(
                f"Most boxes reach far outside their images, as in {places[0]}. Check the export: "
                "COCO takes [left, top, width, height] in pixels; YOLO, the centre and size."
            )
        return Description(self.folder.root, format, None, classes, class_ids, self.splits)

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
