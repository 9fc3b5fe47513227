"""COCO JSON, as COCO, Roboflow, CVAT, Label Studio and LabelMe lay it out."""

import math
import posixpath
from array import array
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from swin_mm.data.class_names import clean_name
from swin_mm.data.folder import Folder, Reports, read_json, stem, words
from swin_mm.data.geometry import Box, Mask, Size, as_polygon, as_rle, extent, turned
from swin_mm.data.info import EVERY_CLASS, DatasetInfo
from swin_mm.data.instances import BAD_MASK, MISSING, Collector, Shape
from swin_mm.data.splits import SPLIT_WORDS, SPLITS, name_splits
from swin_mm.errors import UserError, some

Record = dict[str, Any]
# Files of COCO's other tasks, which come in the same archive as `instances_*.json`.
OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "annotations"} <= content.keys()


def compact(record: Record) -> Record:
    """A JSON hook that packs polygons as they are parsed, which halves the peak memory."""
    if type(parts := record.get("segmentation")) is list:
        with suppress(TypeError, OverflowError):
            record["segmentation"] = [array("d", part) for part in parts]
    record.pop("imageData", None)
    return record


def read_coco(folder: Folder, files: dict[str, Record]) -> DatasetInfo:
    for name, content in files.items():
        _vet(name, content)
    splits = name_splits(files)
    folder.accounted.update(files)
    folder.report_each(
        "Annotation files of no split, left out", (n for n in files if not splits[n])
    )
    names = sorted(filter(splits.get, files), key=lambda name: SPLITS.index(splits[name]))

    ids: dict[str, Any] = {}  # by class name, from the first file that has it
    categories = {name: _categories(folder, name, files[name]) for name in names}
    for by_id in categories.values():
        for key, class_name in by_id.items():
            if class_name != "__ignore__":
                ids.setdefault(class_name, key)
    label_of = {"__ignore__": EVERY_CLASS} | {name: label for label, name in enumerate(ids)}
    crowds = folder.options.crowds or _crowd_reading(folder, [files[name] for name in names])

    collector, fill = Collector(folder), folder.options.box_only == "fill"
    owners: dict[tuple[str, str], str] = {}
    claims: dict[str, int] = {}
    for name in names:
        content, split = files.pop(name), splits[name]
        labels = {key: label_of[class_name] for key, class_name in categories[name].items()}
        grouped = defaultdict(list)
        for annotation in content.pop("annotations"):
            grouped[_key(annotation["image_id"])].append(annotation)
        collector.splits.setdefault(split, [])
        records: dict[str, list[Record]] = defaultdict(list)
        for record in content["images"]:
            if image := collector.locate(record["file_name"], name, _key(record["id"]) in grouped):
                records[image].append(record)
            else:
                grouped.pop(_key(record["id"]), None)
        for image, same in records.items():
            if (owner := owners.setdefault((split, image), name)) != name:
                raise UserError(
                    f"{owner} and {name} both label {image}. List the files to read, of every "
                    "split, with --annotations A,B."
                )
            own = [a for record in same for a in grouped.pop(_key(record["id"]), [])]
            if len(same) > 1:
                folder.leave_out("Images with several records, left out", image, labelled=bool(own))
                continue
            shapes = [_shape(folder, image, annotation, labels, crowds, fill) for annotation in own]
            # A missing val/0.jpg must not be taken for train/0.jpg, which has other objects.
            boxes = hash(tuple([shape.box for shape in shapes]))
            is_foreign = claims.setdefault(image, boxes) != boxes
            if (
                is_foreign
                and image not in same[0]["file_name"]
                and _is_in_other_split(image, split)
            ):
                folder.leave_out(MISSING, same[0]["file_name"], labelled=bool(own))
                continue
            key = _key(same[0]["id"])
            image_id = key if isinstance(key, int) else None
            collector.add(split, image, shapes, declared_size(same[0]), image_id=image_id)
        for key in grouped:
            folder.leave_out("Annotations for image ids that no image has", f"{key} in {name}")

    class_ids = list(ids.values())
    if len(set(class_ids)) < len(ids) or not all(isinstance(key, int) for key in class_ids):
        class_ids = _fresh_ids(class_ids)
    return collector.describe("coco", list(ids), class_ids)


def read_ground_truth(
    path: Path, crowds: str | None
) -> tuple[dict[str, Any], dict[Any, list[Shape]]]:
    """One file, without its images: the id of each class name, and the shapes of each image id."""
    content, reports = read_json(path, str(path), object_hook=compact), Reports()
    content = {"annotations": [], **content} if isinstance(content, dict) else {}  # as in test-dev
    _vet(str(path), content)
    by_id = _categories(reports, str(path), content)
    ids: dict[str, Any] = {}
    for key, name in by_id.items():
        ids.setdefault(name, key)
    label_of = {name: label for label, name in enumerate(ids)}
    labels = {key: label_of[name] for key, name in by_id.items()}
    crowds = crowds or _crowd_reading(reports, [content])
    shapes: dict[Any, list[Shape]] = {record["id"]: [] for record in content["images"]}
    by_key = {_key(key): own for key, own in shapes.items()}
    for annotation in content["annotations"]:
        if (own := by_key.get(_key(annotation["image_id"]))) is not None:
            own.append(_shape(reports, str(path), annotation, labels, crowds))
    return ids, shapes


def declared_size(record: Record, height: str = "height", width: str = "width") -> Size | None:
    size = _key(record.get(height)), _key(record.get(width))
    return size if all(isinstance(side, int) and 0 < side < 2**31 for side in size) else None


def _key(value: Any) -> Any:
    """An id, the same whether it was written 7, 7.0 or "7"."""
    if type(value) is int:
        return value
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 100 else text


def _is_in_other_split(image: str, split: str) -> bool:
    return any(SPLIT_WORDS.get(word, split) != split for word in words(posixpath.dirname(image)))


def _fresh_ids(keys: list[Any]) -> list[int]:
    """Keep the first use of each whole-number id, and number the others after the largest."""
    last = max((key for key in keys if isinstance(key, int)), default=0)
    ids: dict[int, None] = {}
    for key in keys:
        ids[key if isinstance(key, int) and key not in ids else (last := last + 1)] = None
    return list(ids)


def _vet(name: str, content: Record) -> None:
    needs = {
        "images": {"id", "file_name"},
        "categories": {"id", "name"},
        "annotations": {"image_id", "category_id"},
    }
    for section, keys in needs.items():
        if not isinstance(content.get(section), list):
            raise UserError(f'{name} has no list of "{section}". Export it again as COCO JSON.')
        for index, record in enumerate(content[section]):
            if not isinstance(record, dict) or not keys <= record.keys():
                raise UserError(
                    f"{name}: entry {index} of {section} needs {' and '.join(sorted(keys))}. "
                    "Export it again as COCO JSON for detection or instance segmentation."
                )
    seen = set()
    for record in content["images"]:
        record["file_name"] = str(record["file_name"])
        if (key := _key(record["id"])) in seen:
            raise UserError(
                f"{name} gives the id {key} to two images, one of them {record['file_name']}, so "
                "their objects cannot be told apart. Renumber the images and their annotations."
            )
        seen.add(key)


def _categories(folder: Reports, name: str, content: Record) -> dict[Any, str]:
    """Class names by id, in the order of the ids, without the placeholders that tools add."""
    used = {_key(annotation["category_id"]) for annotation in content["annotations"]}
    parents = {str(record.get("supercategory")) for record in content["categories"]}
    by_id: dict[Any, str] = {}
    for record in content["categories"]:
        key, class_name = _key(record["id"]), clean_name(record["name"])
        is_roboflow_root = record.get("supercategory") == "none" and key == 0
        is_placeholder = (is_roboflow_root and str(record["name"]) in parents) or (
            class_name.lower() in ("_background_", "__background__")
        )
        if is_placeholder and key not in used:
            continue
        if by_id.setdefault(key, class_name) != class_name:
            raise UserError(
                f"{name} gives the category id {key} to both {by_id[key]} and {class_name}. "
                "Renumber one of them."
            )
    if unknown := used - by_id.keys():
        raise UserError(
            f"{name} has annotations with category_id {some(sorted(map(str, unknown)))}, which its "
            "categories do not list. Add the category, or correct the ids."
        )
    first = {class_name: key for key, class_name in reversed(by_id.items())}
    repeated = (class_name for key, class_name in by_id.items() if first[class_name] != key)
    folder.report_each("Categories that share a name, merged", repeated)
    return dict(sorted(by_id.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def _is_set(flag: Any) -> bool:
    return bool(flag) and str(flag).lower() not in ("0", "false")


def _is_brush(annotation: Record) -> bool:
    """CVAT marks every painted mask as a crowd, and gives each annotation these attributes."""
    attributes = annotation.get("attributes")
    is_rle = isinstance(annotation.get("segmentation"), dict)
    return is_rle and isinstance(attributes, dict) and "occluded" in attributes


def _crowd_reading(folder: Reports, contents: list[Record]) -> str | None:
    """A value for --crowds, or None to tell CVAT's painted masks from the rest."""
    annotations = [a for content in contents for a in content["annotations"]]
    marked = [a for a in annotations if _is_set(a.get("iscrowd"))]
    if marked and len(marked) == len(annotations):
        folder.report("Every annotation has iscrowd=1; they are read as ordinary objects.")
        return "objects"
    crowds = sum(not _is_brush(annotation) for annotation in marked)
    if crowds > len(annotations) / 2:
        raise UserError(
            f"{crowds} of {len(annotations)} annotations have iscrowd=1, which COCO uses for "
            "regions to ignore and some tools for painted masks. "
            "Pass --crowds objects or --crowds ignore."
        )
    if crowds and not any("cocodataset.org" in str(content.get("info")) for content in contents):
        folder.report(
            f"Annotations with iscrowd=1 ({crowds:,}) are neither trained nor scored; "
            "--crowds objects makes them objects."
        )
    return None


def _shape(
    folder: Reports,
    image: str,
    annotation: Record,
    labels: dict[Any, int],
    crowds: str | None,
    fill: bool = False,
) -> Shape:
    label, area = labels[_key(annotation["category_id"])], annotation.get("area")
    crowd = _is_set(annotation.get("iscrowd"))
    if crowd and crowds != "ignore":
        crowd = crowds is None and not _is_brush(annotation)
    mask = _mask(folder, image, annotation.get("segmentation"))
    box, degrees = _box(annotation)
    if degrees and mask:  # the mask is turned already
        box = None
    elif degrees and box:
        if not math.isfinite(degrees):
            raise UserError(
                f"{image} has a box with an angle or a bbox_mode that tools read in several ways: "
                f"{annotation['bbox']}. Export polygons, or boxes as [left, top, width, height]."
            )
        corners = turned(box, degrees)
        box, mask = extent(corners), corners if fill else mask
    crowd = crowd or label == EVERY_CLASS or _is_set(annotation.get("ignore"))
    return Shape(label, box, mask, area if type(area) in (int, float) else None, crowd)


def _box(annotation: Record) -> tuple[Box | None, float]:
    """The box, and its clockwise turn about its centre in degrees; NaN if that is unknown."""
    try:
        value, attributes = annotation.get("bbox"), annotation.get("attributes")
        x, y, width, height, *more = map(float, value if isinstance(value, list) else ())
        degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0.0
    except TypeError, ValueError, OverflowError:
        return None, 0
    mode = str(annotation.get("bbox_mode", 1))  # detectron2's, by number or by name
    if mode == "0" or "XYXY_ABS" in mode:
        width, height = width - x, height - y
    elif more and (mode == "4" or "XYWHA_ABS" in mode):
        x, y, degrees, more = x - width / 2, y - height / 2, -more[0], more[1:]
    elif mode != "1" and "XYWH_ABS" not in mode:
        degrees = math.nan
    if any(more) or annotation.get("rotation") or annotation.get("angle"):
        degrees = math.nan
    x2, y2 = x + width, y + height
    if width >= 0 <= height:  # a box dragged up or left has a negative side
        return (x, y, x2, y2), degrees
    return (min(x, x2), min(y, y2), max(x, x2), max(y, y2)), degrees


def _mask(folder: Reports, image: str, value: Any) -> Mask | None:
    if not value:
        return None
    if type(value) is list and len(value) == 1 and (polygon := as_polygon(value[0])):
        return [polygon]  # nine in ten
    if isinstance(value, dict) and (rle := as_rle(value)):
        return rle
    parts = value if isinstance(value, list) else [None]
    is_pairs = len(parts) > 2 and all(isinstance(p, array) and len(p) == 2 for p in parts)
    if is_pairs or not isinstance(parts[0], array | list):  # one polygon, with no list around it
        parts = [parts]
    if not any(parts):
        return None
    polygons = [polygon for part in parts if (polygon := as_polygon(part))]
    if len(polygons) < len(parts):
        folder.report(BAD_MASK, image)
    return polygons


def is_other_task(name: str, names: list[str]) -> bool:
    """Whether a file is COCO's captions, keypoints or the like, beside its instances."""
    beside = posixpath.join(posixpath.dirname(name), "instances_")
    return stem(name).startswith(OTHER_TASKS) and any(other.startswith(beside) for other in names)
