"""LabelMe's own JSON: one file an image."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image

from swin_mm.data.class_names import clean_name, find_class_table
from swin_mm.data.folder import Folder
from swin_mm.data.formats.coco import Record, declared_size
from swin_mm.data.geometry import (
    Mask,
    Size,
    as_polygon,
    box_polygon,
    encode,
    extent,
    union,
    without,
)
from swin_mm.data.images import MAX_PIXELS
from swin_mm.data.info import EVERY_CLASS, DatasetInfo
from swin_mm.data.instances import BAD_MASK, MISSING, Collector, Shape
from swin_mm.data.splits import split_by_folder
from swin_mm.errors import UserError

_NO_CLASS = ("__ignore__", "_background_")
_NO_AREA = ("point", "points", "line", "linestrip")
# The last two are X-AnyLabeling's. Like the two before them, they list their corners.
_AREAS = "rectangle circle mask polygon oriented_rectangle rotation quadrilateral"


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and {"shapes", "imagePath"} <= content.keys()


def read_labelme(folder: Folder, files: dict[str, Record]) -> DatasetInfo:
    drawn = {name: _drawn_shapes(folder, name, content) for name, content in files.items()}
    used = {shape["label"] for shapes in drawn.values() for shape in shapes}
    table = find_class_table(folder, by_number=False)
    listed = [row.name for row in table.rows] if table else []
    if table:
        folder.report_each(f"Labels not in {table.source}", sorted(used - {*listed, *_NO_CLASS}))
    classes = [name for name in dict.fromkeys([*listed, *sorted(used)]) if name not in _NO_CLASS]
    labels = {"__ignore__": EVERY_CLASS} | {name: label for label, name in enumerate(classes)}
    # A rectangle among outlines is a rectangular outline; among rectangles alone it is a box.
    kinds = [shape["shape_type"] for shapes in drawn.values() for shape in shapes]
    fill = kinds.count("rectangle") <= len(kinds) / 2 and folder.options.box_only is None
    if fill and "rectangle" in kinds:
        folder.report("Rectangles among other shapes are read as masks; see --box-only.")

    collector = Collector(folder)
    owners: dict[str, str] = {}
    for name, split in split_by_folder(folder, files).items():
        collector.splits.setdefault(split, [])
        if not (image := _locate(collector, name, files[name])):
            continue
        if (owner := owners.setdefault(image, name)) != name:
            raise UserError(
                f"{owner} and {name} both label {image}. Choose with --annotations FOLDER."
            )
        declared = declared_size(files[name], "imageHeight", "imageWidth")
        if declared and math.prod(declared) <= MAX_PIXELS:
            size = declared
        elif info := folder.probe(image):
            size = info.height, info.width
        else:
            continue
        collector.add(
            split, image, _objects(folder, name, drawn[name], size, labels, fill), declared
        )
    folder.accounted.update(files)
    description = collector.describe("labelme", classes, list(range(1, len(classes) + 1)))
    for sample in description.samples:
        sample.is_stacked = True
    return description


def _objects(
    folder: Folder, name: str, drawn: list[Record], size: Size, labels: dict[str, int], fill: bool
) -> list[Shape]:
    """One for each group, in the order in which their last parts were drawn."""
    groups: dict[tuple, list[tuple[str, Mask]]] = {}
    for index, shape in enumerate(drawn):
        if (mask := _mask(shape, size)) is None:
            folder.report(BAD_MASK, name)
        elif shape["label"] == "_background_":  # it erases what was drawn before
            for parts in groups.values():
                parts[:] = ((kind, without(part, mask, size)) for kind, part in parts)
        else:
            group = index if shape.get("group_id") is None else str(shape["group_id"])
            key = labels[shape["label"]], group
            groups[key] = [*groups.pop(key, ()), (shape["shape_type"], mask)]
    shapes = []
    for (label, _), parts in groups.items():
        whole = union([mask for _, mask in parts], size)
        is_outline = fill or any(kind != "rectangle" for kind, _ in parts)
        box, mask = (None, whole) if is_outline else (extent(whole), None)
        shapes.append(Shape(label, box, mask, crowd=label == EVERY_CLASS))
    return shapes


def _locate(collector: Collector, name: str, content: Record) -> str | None:
    """The image of the same name, since renaming a pair leaves `imagePath` stale; then the rest."""
    folder, written = collector.folder, str(content["imagePath"])
    if len(beside := folder.namesakes(name)) == 1:
        return beside[0]
    if any(found != name for found in folder.find_images(written, name)):
        return collector.locate(written, name)
    if folder.json(name).get("imageData"):
        return name
    folder.leave_out(MISSING, written, f"of {name}")
    return None


def _drawn_shapes(folder: Folder, name: str, content: Record) -> list[Record]:
    shapes = content["shapes"]
    if not isinstance(shapes, list) or not all(
        isinstance(shape, dict) and {"label", "points"} <= shape.keys() for shape in shapes
    ):
        raise UserError(f"{name} has a shape with no label or points. Save it again in LabelMe.")
    for shape in shapes:
        shape["label"] = clean_name(shape["label"])
        shape["shape_type"] = shape.get("shape_type") or "polygon"
        if shape["shape_type"] in _NO_AREA:
            folder.report("Points and lines, which have no area, left out", name)
        elif shape["shape_type"] not in _AREAS.split():
            raise UserError(
                f"{name} has a shape of the type {shape['shape_type']!r}, which is not read. "
                "Draw it as a polygon."
            )
    return [shape for shape in shapes if shape["shape_type"] not in _NO_AREA]


def _mask(shape: Record, size: Size) -> Mask | None:
    try:
        points = np.array(shape["points"], dtype=float).reshape(-1, 2)
        (x1, y1), (x2, y2) = points.min(axis=0), points.max(axis=0)
        if not np.abs(points).max() < 10 * max(size):
            return None
        if shape["shape_type"] == "rectangle":
            return box_polygon((x1, y1, x2, y2))
        if shape["shape_type"] == "mask":
            return _pasted(shape["mask"], round(x1), round(y1), size)
        if shape["shape_type"] == "circle":
            centre, rim = points
            angles = np.linspace(0, 2 * math.pi, 64, endpoint=False)
            points = centre + math.dist(centre, rim) * np.stack([np.cos(angles), np.sin(angles)], 1)
    except KeyError, OSError, SyntaxError, TypeError, ValueError, OverflowError:
        return None
    return [polygon] if (polygon := as_polygon(points)) else None


def _pasted(encoded: str, left: int, top: int, size: Size) -> Mask | None:
    """A painted shape, which is stored as a PNG of its box."""
    patch = Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"])
    if max(patch.width * patch.height, size[0] * size[1]) > MAX_PIXELS:
        return None
    canvas = Image.new("L", size[::-1])
    canvas.paste(patch.convert("L"), (left, top))
    return encode(np.asarray(canvas) > 0)
