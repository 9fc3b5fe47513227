"""Which class each code in a dataset's masks stands for."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from swin_mm.data.class_names import ClassRow, ClassTable, find_class_table
from swin_mm.data.folder import Folder, stem
from swin_mm.data.info import IGNORE, DatasetInfo
from swin_mm.data.mask_files import (
    COLOUR,
    MaskCoding,
    MaskScan,
    code_colour,
    code_text,
    colour_codes,
)
from swin_mm.errors import UserError, some

_VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)
_CITYSCAPES = {
    **{7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole"},
    **{19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky"},
    **{24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train"},
    **{32: "motorcycle", 33: "bicycle"},
}
_STRAY = 0.02  # of the pixels at 0 and of those at 255
_BLURRED, _SLIP = 0.2, 9  # the most grey: a share of all pixels; pixels of one value in a file
_VOC_VOID = COLOUR | 0xE0E0C0
_VOID_NAMES = {"background", "_background_", "void", "ignore", "unlabeled", "unlabelled", "unknown"}


class _Class(NamedTuple):
    name: str
    id: int
    codes: list[int]


def describe_classes(folder: Folder, scans: dict[str, MaskScan]) -> tuple[DatasetInfo, MaskCoding]:
    """A description with its classes and no samples yet, and the coding of their labels."""
    table, options = find_class_table(folder) or _known_table(scans), folder.options
    coloured = _colour_table(table)
    threshold = options.mask_threshold
    may_be_two = options.ignore_value is None and not _names_more(table)
    if threshold is None and may_be_two and _are_black_and_white(scans):
        folder.report("The masks lie almost all at 0 or 255, so they are two classes, cut at 128.")
        threshold = 128
    by_colour = threshold is None and _reads_colours(scans, coloured)
    held = {name: set(coded_counts(scan, by_colour)) for name, scan in scans.items()}
    where = {code: name for name, codes in reversed(held.items()) for code in codes}

    if threshold is not None:
        bright = {code for code in where if max(code_colour(code)) >= threshold}
        classes = _two_classes(table, [*where.keys() - bright], [*bright])
    else:
        _refuse_smoothed(scans)
        if coloured and (max(where) >= COLOUR or where.keys() <= coloured.keys()):
            classes = [_Class(row.name, i, [code]) for code, (i, row) in coloured.items()]
        elif max(where) >= COLOUR:
            classes = _unnamed_colours(table, where)
        elif where.keys() == {0, 255} and not _names_255(table):
            classes = _two_classes(table, [0], [255])
        else:
            if may_be_two:
                _refuse_nearly_binary(scans, by_colour)
            classes = _by_value(table, where, held, options.ignore_value)

    classes = [c for c in classes if c.codes != [options.ignore_value] and c.name != "__ignore__"]
    merged: dict[str, _Class] = {}
    for entry in classes:
        if (first := merged.setdefault(entry.name, entry)) is not entry:
            first.codes.extend(entry.codes)
            folder.report("Classes that share a name, merged", entry.name)
    if len(merged) > IGNORE:
        raise UserError(
            f"The masks have {len(merged):,} classes; the limit is {IGNORE}. If each value is "
            "one object, pass --mask-values objects."
        )
    ignored = {255, _VOC_VOID, options.ignore_value} - {255 if options.ignore_value == -1 else None}
    ignored |= {0} if _is_ade(scans) else set()
    ignored |= set(range(34)) if _cityscapes_ids(scans) == "labelIds" else set()
    ignored |= {code for code, (_, row) in coloured.items() if row.name == "__ignore__"}
    labels = {code: IGNORE for code in where if code in ignored}
    labels |= {code: label for label, entry in enumerate(merged.values()) for code in entry.codes}
    if unknown := sorted(where.keys() - labels.keys()):
        raise _unknown_code(table, unknown[0], where[unknown[0]])

    ids = [entry.id for entry in merged.values()]
    description = DatasetInfo(
        folder.root, "masks", "semantic", list(merged), ids, has_class_masks=True
    )
    in_colour = max(where) >= COLOUR and threshold is None
    if not table or table.source == "ADE20K":
        description.positions = list(range(len(ids))) if table or ids == [0, 255] else ids
        remedy = "write labelmap.txt, with `NAME:R,G,B` on each line" if in_colour else ""
        folder.report(f"No file names the classes; {remedy or 'see --class-names'}.")
    listed = {row.name: row.colour for _, row in coloured.values() if row.colour}
    if in_colour:
        description.palette = [code_colour(entry.codes[0]) for entry in merged.values()]
    elif listed.keys() >= merged.keys():
        description.palette = [listed[name] for name in merged]
    return description, MaskCoding(labels, by_colour)


def coded_counts(scan: MaskScan, by_colour: bool) -> dict[int, int]:
    if not (by_colour and scan.colours):
        return scan.counts
    counts: Counter[int] = Counter()
    for index, pixels in scan.counts.items():
        counts[scan.colours[index]] += pixels
    return counts


def _is_ade(scans: dict[str, MaskScan]) -> bool:
    return all(re.fullmatch(r"ade_(train|val)_\d{8}", stem(name)) for name in scans)


def _cityscapes_ids(scans: dict[str, MaskScan]) -> str | None:
    """Which of its two numberings the masks have, if they are Cityscapes'."""
    for kind in ("labelIds", "labelTrainIds"):
        if all(re.search(rf"_gt(Fine|Coarse)_{kind}\.png$", name) for name in scans):
            return kind
    return None


def _names_255(table: ClassTable | None) -> bool:
    return table is not None and any(row.id == 255 for row in table.rows)


def _known_table(scans: dict[str, MaskScan]) -> ClassTable | None:
    """The classes of Pascal VOC, ADE20K and Cityscapes, known by their file names."""
    if all(re.search(r"SegmentationClass\w*/20(0[7-9]|1[0-2])_\d{6}\.png$", n) for n in scans):
        return ClassTable("Pascal VOC", [ClassRow(name) for name in _VOC_NAMES.split()])
    if _is_ade(scans):
        return ClassTable("ADE20K", [ClassRow(f"class {i}", i) for i in range(1, 151)])
    if kind := _cityscapes_ids(scans):
        ids = _CITYSCAPES if kind == "labelIds" else range(len(_CITYSCAPES))
        return ClassTable("Cityscapes", list(map(ClassRow, _CITYSCAPES.values(), ids, strict=True)))
    return None


def _colour_table(table: ClassTable | None) -> dict[int, tuple[int, ClassRow]]:
    """Each row that has a colour, with its id, by that colour's code."""
    rows: dict[int, tuple[int, ClassRow]] = {}
    for i, row in enumerate(table.rows if table else ()):
        if table and row.colour:
            code = int(colour_codes(np.array(row.colour)))
            _, first = rows.setdefault(code, (i if row.id is None else row.id, row))
            if first.name != row.name:
                raise UserError(
                    f"{table.source} gives the colour {row.colour} to both {first.name} and "
                    f"{row.name}. Give each class its own colour and export again."
                )
    return rows


def _reads_colours(scans: dict[str, MaskScan], coloured: dict[int, tuple[int, ClassRow]]) -> bool:
    """Whether palette indices mean nothing, as when each file has its own palette."""
    pairs = {pair for scan in scans.values() for pair in scan.colours.items()}
    indices, colours = {index for index, _ in pairs}, {colour for _, colour in pairs}
    plain = {code for scan in scans.values() if not scan.colours for code in scan.counts}
    if coloured and colours - {_VOC_VOID} <= coloured.keys() and len(colours) == len(indices):
        return True
    is_mixed = max(plain, default=0) >= COLOUR or (
        bool(plain - {0}) and max(colours, default=0) < COLOUR
    )
    return len(pairs) > len(indices) or (is_mixed and len(colours) == len(indices))


def _refuse_smoothed(scans: dict[str, MaskScan]) -> None:
    for name, scan in scans.items():
        if scan.is_lossy or scan.is_blended:
            cause = "is a JPEG, whose compression" if scan.is_lossy else "was smoothed, which"
            raise UserError(
                f"The mask {name} {cause} changes labels (it holds {len(scan.counts)} values). "
                "Export masks as PNG, resized only by nearest neighbour; for black and white "
                "masks, pass --mask-threshold 128."
            )


def _names_more(table: ClassTable | None) -> bool:
    """Whether it rules out that the masks are black and white."""
    return table is not None and (len(table.rows) > 2 or _names_255(table))


def _are_black_and_white(scans: dict[str, MaskScan]) -> bool:
    """Whether their other values come from compression, smoothing or a slip, and are no classes."""
    greys, largest = np.zeros(257), 0
    for scan in scans.values():
        for code, pixels in scan.counts.items():
            greys[min(max(code_colour(code)), 256)] += pixels
            largest = max(largest, pixels * (code not in (0, 255)))
    others, total = greys[1:255], greys.sum()
    if not (largest and greys[0] and greys[240:256].any()) or greys[256]:
        return False
    if any(scan.is_lossy for scan in scans.values()):
        return bool(greys[16:240].sum() < _BLURRED * total)
    if any(scan.is_blended for scan in scans.values()):
        return bool(4 * others[:16].max() < others.sum() < _BLURRED * total)
    return largest <= _SLIP


def _refuse_nearly_binary(scans: dict[str, MaskScan], by_colour: bool) -> None:
    """Small regions in black and white masks must not make all of the white unlabelled."""
    pixels = sum(
        (Counter(coded_counts(scan, by_colour)) for scan in scans.values()), Counter[int]()
    )
    black, white = pixels.pop(0, 0), pixels.pop(255, 0)
    if 0 < pixels.total() < _STRAY * min(black, white):
        raise UserError(
            f"The masks are 0 and 255 but for {pixels.total():,} pixels, which have "
            f"{some([str(value) for value in sorted(pixels)])}. Pass --mask-threshold 128 if they "
            "are black and white, or --ignore-value 255 if 255 is unlabelled."
        )


def _two_classes(table: ClassTable | None, dark: list[int], bright: list[int]) -> list[_Class]:
    names = [row.name for row in table.rows] if table else ["foreground"]
    if table and len(names) > 2:
        raise UserError(
            f"The masks are black and white, but {table.source} names {len(names)} classes. "
            "Pass --class-names with the two that they show."
        )
    if table and len(names) == 2 and (table.rows[0].id or 0) > (table.rows[1].id or 0):
        names.reverse()
    if len(names) == 1:
        names.insert(0, "background")
    return [_Class(names[0], 0, dark), _Class(names[1], 255, bright)]


def _unnamed_colours(table: ClassTable | None, where: dict[int, str]) -> list[_Class]:
    codes = sorted(where.keys() - {_VOC_VOID})
    if len(codes) == 2 and codes[0] == 0 and table and len(table.rows) <= 2:
        dark, bright = _two_classes(table, [0], codes[1:])
        return [dark, bright._replace(id=1)]
    if table:
        raise UserError(
            f"The masks are in colour ({where[codes[-1]]} has {code_text(codes[-1])}), but "
            f"{table.source} gives no colours. Write labelmap.txt, with `NAME:R,G,B` on each line."
        )
    names = ("#" + bytes(code_colour(code)).hex() if code else "background" for code in codes)
    return [_Class(name, i, [codes[i]]) for i, name in enumerate(names)]


def _by_value(
    table: ClassTable | None, where: dict[int, str], held: dict[str, set[int]], ignored: int | None
) -> list[_Class]:
    values = sorted(where.keys() - {ignored, None if ignored == -1 else 255})
    objects = [value for value in values if value]
    if objects and 255 in where and ignored is None and not _names_255(table):
        is_grey_ramp = not table and objects[0] >= 32
        is_two_styles = objects == [1] and not any({1, 255} <= codes for codes in held.values())
        if is_grey_ramp or is_two_styles:
            raise UserError(
                f"{where[255]} has value 255 and {where[objects[0]]} has {objects[0]}, so 255 may "
                "be unlabelled (--ignore-value 255), a class (--ignore-value -1) or the same "
                "foreground (--mask-threshold 1). Pass one of these."
            )
    if not table:
        names = {0: "background", 1: "foreground"} if values == [0, 1] else {}
        return [_Class(names.get(value, f"class {value}"), value, [value]) for value in values]

    rows, count = table.rows, len(table.rows)
    if rows[0].id is None:
        if count == 1 and values == [0, 1] and rows[0].name != "background":
            rows = [ClassRow("background"), *rows]
        start = int(bool(values) and values[0] > 0 and values[-1] == count)
        if ignored == 0 and not start and rows[0].name.lower() not in _VOID_NAMES:
            raise UserError(
                f"With 0 ignored, {rows[0].name} in {table.source} could be value 0 or 1. "
                "Write the names file as `VALUE NAME` lines."
            )
        rows = [row._replace(id=i) for i, row in enumerate(rows, start)]
        if ignored == -1 and 255 in values and len(values) == count:  # grey levels, darkest first
            rows = [row._replace(id=value) for row, value in zip(rows, values, strict=True)]
    classes = [_Class(row.name, row.id or 0, [row.id or 0]) for row in rows]
    is_void = [c.id == 255 and c.name.lower() in _VOID_NAMES - {"background"} for c in classes]
    return sorted(
        (c for c, void in zip(classes, is_void, strict=True) if not void), key=lambda c: c.id
    )


def _unknown_code(table: ClassTable | None, code: int, name: str) -> UserError:
    assert table is not None  # without names, every code makes a class
    remedy = f"Add it there, or pass --ignore-value {code} if it marks unlabelled pixels."
    if code >= COLOUR:
        remedy = "Add it there, or correct the mask."
    elif code == len(table.rows) and table.rows[0].id is None:
        remedy = (
            f"Pass --ignore-value {code} if it means unlabelled, --ignore-value 0 if 0 does, "
            "or --class-names background,... if 0 is a background that the list omits."
        )
    return UserError(
        f"{name} has {code_text(code)}, which is not one of the {len(table.rows)} classes in "
        f"{table.source}. {remedy}"
    )
