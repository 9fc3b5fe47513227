"""Masks that tell objects apart: by a number for each, or by a file for each."""

from collections import Counter
from collections.abc import Iterator

import cv2
import numpy as np

from swin_mm.data import geometry
from swin_mm.data.class_names import ClassTable, find_class_table
from swin_mm.data.folder import Folder, stem
from swin_mm.data.info import EVERY_CLASS, IGNORE, DatasetInfo, Instance, Sample
from swin_mm.data.mask_files import MaskScan, read_codes
from swin_mm.data.predicted import records_in
from swin_mm.errors import UserError
from swin_mm.ops.rle import MaskCrop, encode_mask

_NEARLY_ALL = 0.9
_LOOKED_AT = 20  # files
_MANY = 40  # values, which would be more classes than one image shows
_REMEDY = "Pass --mask-values objects if each {} is one object, or {}."


def holds_objects(folder: Folder, masks_of: list[list[str]], scans: dict[str, MaskScan]) -> bool:
    """Whether the masks, which are listed for each image, are of objects rather than of classes."""
    options, groups = folder.options, [masks for masks in masks_of if len(masks) > 1]
    if options.mask_values == "objects" or any(one.get("objects") for one in records_in(folder)):
        return True
    if groups:
        stems = Counter(stem(name) for masks in groups for name in masks)
        named = any(n > 1 and not any(map(str.isdigit, name)) for name, n in stems.items())
        if not (options.mask_values or named) and _are_whole(folder, [*scans], binary=True):
            return True
        raise UserError(
            f"{groups[0][0]} and {groups[0][1]} are masks of one image. "
            + _REMEDY.format("file", "merge each image's masks into one")
        )
    if options.mask_values or options.mask_threshold is not None:
        return False

    values = [own for scan in scans.values() if (own := _numbers(scan, options.ignore_value))]
    counts = [max(own) for own in values if len(own) >= _NEARLY_ALL * max(own)]
    most = max(counts, default=0)
    is_numbered = len(counts) >= _NEARLY_ALL * len(values) and most > 4
    if not is_numbered or (len(set(counts)) < 2 and most < _MANY):
        return False
    table = find_class_table(folder)
    if (table and len(table.rows) > 1) or any(s.is_lossy or s.is_blended for s in scans.values()):
        return False
    if (table or most >= _MANY or max(counts) >= 2 * min(counts)) and _are_whole(folder, [*scans]):
        return True
    raise UserError(
        f"Each mask holds the values 1 to n, with n from {min(counts)} to {most}. "
        + _REMEDY.format("value", "--mask-values classes")
    )


def describe_objects(
    folder: Folder, samples: list[tuple[Sample, list[str], int]], scans: dict[str, MaskScan]
) -> DatasetInfo:
    """Give each sample the objects in its masks, which have this EXIF orientation."""
    name = _class_name(find_class_table(folder))
    binary = any(len(masks) > 1 for _, masks, _ in samples)
    for sample, masks, orientation in samples:
        for mask in masks:
            codes = geometry.exif_transpose(read_codes(folder.root / mask), orientation)
            codes = geometry.resize(codes.astype(np.int32), sample.size)
            if binary:
                codes = (codes > codes.max() // 2).view(np.uint8)
            wanted = _numbers(scans[mask], folder.options.ignore_value)
            for code, crop in _crops(codes):
                is_object = binary or code in wanted
                shape = crop.box, encode_mask(crop, sample.size), int(crop.pixels.sum())
                sample.instances.append(
                    Instance(0 if is_object else EVERY_CLASS, *shape, not is_object)
                )
    return DatasetInfo(folder.root, "masks", None, [name], [1])


def _numbers(scan: MaskScan, ignored: int | None) -> set[int]:
    """A file's values, less the background's and what marks unlabelled pixels."""
    is_void = ignored is None and IGNORE - 1 not in scan.counts and len(scan.counts) > 2
    is_void = is_void and max(scan.counts) == IGNORE
    return scan.counts.keys() - {0, IGNORE if is_void else ignored}


def _crops(codes: np.ndarray) -> Iterator[tuple[int, MaskCrop]]:
    from scipy import ndimage

    for code, where in enumerate(ndimage.find_objects(codes), 1):
        if where:
            yield code, MaskCrop(where[1].start, where[0].start, codes[where] == code)


def _are_whole(folder: Folder, names: list[str], binary: bool = False) -> bool:
    """Whether nearly every value lies in one piece, as an object's does and a class's does not."""
    whole = []
    for name in names[:: -(-len(names) // _LOOKED_AT)]:
        codes = read_codes(folder.root / name)
        for _, crop in _crops((codes > 0).view(np.uint8) if binary else codes):
            areas = cv2.connectedComponentsWithStats(crop.pixels.view(np.uint8))[2][1:, -1]
            whole.append(areas.max() >= _NEARLY_ALL * areas.sum())
    return int(sum(whole)) >= _NEARLY_ALL * len(whole)


def _class_name(table: ClassTable | None) -> str:
    names = (
        [row.name for row in table.rows if "background" not in row.name.lower()] if table else []
    )
    if table and len(names) > 1:
        raise UserError(
            f"Masks of objects hold one class, but {table.source} names {len(names)}. "
            "Pass --class-names with the one that they show."
        )
    return names[0] if names else "object"
