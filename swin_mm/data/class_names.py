"""The file that names a dataset's classes: a list, or a table with values or colours."""

import csv
import re
import unicodedata
from typing import Any, NamedTuple

from swin_mm.data.folder import Folder, some, stem, suffix, words
from swin_mm.errors import UserError

Colour = tuple[int, int, int]

_STEMS = {
    *("classes", "classnames", "classdict", "classlist", "classmap", "categories", "names"),
    *("labels", "labelmap", "labelnames", "labelcolors", "labelcolours", "labelclassdict"),
    *("id2label", "objectinfo150"),
}
_COLUMNS = {
    "name": ("name", "classname", "classnames", "labelname", "class", "label", "category"),
    "id": ("pixelvalue", "value", "id", "idx", "index", "classid", "labelid"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}
_HEADINGS = {"name", "names", "class", "classes", "classname", "classnames", "labelname"}
_RGB = r"\(?(?P<r>\d{1,3})[\s,;]+(?P<g>\d{1,3})[\s,;]+(?P<b>\d{1,3})\)?"
# A file is read by the first of these that fits all of its lines.
_LINE_FORMS = (
    rf"(?P<name>.+?):{_RGB}(:.*)?",  # CVAT
    rf"{_RGB}[\s,;]+(?P<name>.+)",
    rf"(?P<name>.+?)[\s,;:]+{_RGB}",
    r"(?P<id>\d{1,5})(\s*[,;:=]\s*|\s+)(?P<name>.+)",
    r"(?P<name>.+?)\s*[,;:=\t]\s*(?P<id>\d{1,5})",
    r"(?P<name>.+)",
)


class ClassRow(NamedTuple):
    name: str
    id: int | None = None
    colour: Colour | None = None


class ClassTable(NamedTuple):
    source: str
    rows: list[ClassRow]


def clean_name(name: Any) -> str:
    """A class name as it is compared: without stray spaces or macOS's split accents."""
    text = str(name).encode(errors="replace").decode()
    return " ".join(unicodedata.normalize("NFC", text).split())


def find_class_table(folder: Folder) -> ClassTable | None:
    """The names given by --class-names, or by the names file nearest the root."""
    if given := folder.options.class_names:
        return _table("--class-names", [ClassRow(clean_name(name)) for name in given.split(",")])
    names = [
        name
        for name in folder.having(".txt", ".csv", ".tsv", ".json", ".names")
        if suffix(name) == ".names" or "".join(words(stem(name))) in _STEMS
    ]
    depth = min((name.count("/") for name in names), default=0)
    tables = [_table(name, _rows(folder, name)) for name in names if name.count("/") == depth]
    tables = [table for table in tables if table.rows]
    if len({tuple(row.name for row in table.rows) for table in tables}) > 1:
        raise UserError(
            f"{some([table.source for table in tables])} name different classes. "
            "Keep one of them, or pass --class-names."
        )
    return max(tables, key=lambda table: table.rows[0].colour is not None, default=None)


def _table(source: str, rows: list[ClassRow]) -> ClassTable:
    if rows and rows[0] == ClassRow("__ignore__"):  # LabelMe numbers it -1
        rows = rows[1:]
    if not all(row.name for row in rows):
        raise UserError(f"{source} has a class with no name. Name it.")
    ids = [row.id for row in rows if row.id is not None]
    if len(set(ids)) < len(ids):
        raise UserError(f"{source} gives one number to two classes. Correct it.")
    return ClassTable(source, rows)


def _rows(folder: Folder, name: str) -> list[ClassRow]:
    if suffix(name) == ".json":
        return _json_rows(folder.json(name))
    lines = [line for _, line in folder.lines(name) if line.strip(",;\t")]
    if lines and "".join(words(lines[0])) in _HEADINGS:
        del lines[0]
    elif len(lines) == 1 and not re.search(r"\d", lines[0]):
        lines = re.split("[,;]", lines[0])
    if not lines:
        return []
    try:
        if records := _records(lines):
            rows = [_row(record) for record in records]
        else:
            lines = [line.replace('"', "").rstrip(",;") for line in lines]
            form = next(form for form in _LINE_FORMS if all(re.fullmatch(form, x) for x in lines))
            rows = [_row(match.groupdict()) for x in lines if (match := re.fullmatch(form, x))]
    except (KeyError, ValueError, StopIteration, csv.Error):
        raise UserError(
            f"{name} is no table of classes. Write lines of `NAME`, `VALUE NAME` or `NAME:R,G,B`."
        ) from None
    if stem(name) == "objectinfo150":  # ADE20K lists synonyms; these are mmseg's choices
        firsts = (row._replace(name=row.name.split(",")[0]) for row in rows)
        return [
            r._replace(name="television receiver") if r.name == "television" else r for r in firsts
        ]
    return rows


def _records(lines: list[str]) -> list[dict[str, str]]:
    """The rows below a header line, by column; nothing if there is no header."""
    for start, line in enumerate(lines[:5]):  # a title may come first
        delimiter = max("\t;,", key=line.count)
        header = ["".join(words(cell)) for cell in next(csv.reader([line], delimiter=delimiter))]
        columns = {
            column: header.index(title)
            for column, titles in _COLUMNS.items()
            for title in reversed(titles)
            if title in header
        }
        if "name" in columns and len(columns) > 1:
            body = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
            return [
                {c: (cells + [""] * len(header))[i] for c, i in columns.items()} for cells in body
            ]
    return []


def _row(record: dict[str, str]) -> ClassRow:
    colour = (int(record["r"]), int(record["g"]), int(record["b"])) if "r" in record else None
    if colour and not all(0 <= channel <= 255 for channel in colour):
        raise ValueError(colour)
    number = int(record["id"].removesuffix(".0")) if "id" in record else None
    return ClassRow(clean_name(record["name"]), number, colour)


def _json_rows(content: Any) -> list[ClassRow]:
    """A list of names, or names by value in either direction; nothing for any other JSON."""
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return [ClassRow(clean_name(name)) for name in content]
    items = content.items() if isinstance(content, dict) else ()
    if all(key.isdecimal() and isinstance(name, str) for key, name in items):
        return [ClassRow(clean_name(name), int(key)) for key, name in items]
    if all(isinstance(value, int) for _, value in items):
        return [ClassRow(clean_name(name), value) for name, value in items]
    return []
