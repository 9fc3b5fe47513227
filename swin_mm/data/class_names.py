"""The file that names a dataset's classes: a list, or a table with values or colours."""

import csv
import re
import unicodedata
from contextlib import suppress
from typing import Any, NamedTuple

from swin_mm.data.folder import Folder, stem, suffix, words
from swin_mm.errors import UserError, some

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
_LONGEST_LINE = 500
_HEADINGS = {"names", "classes", "classname", "classnames", "labelname"}
_COLUMN_HEADINGS = {"name", "class", "label"}  # in a text file, these are classes
_RGB = r"\(?(?P<r>\d{1,3})[\s,;]+(?P<g>\d{1,3})[\s,;]+(?P<b>\d{1,3})\)?"
# A file is read by the first of these that fits its lines, or else as one name a line.
_LINE_FORMS = (
    rf"(?P<name>.+?):{_RGB}(:.*)?",  # CVAT
    rf"{_RGB}[\s,;]+(?P<name>.+)",
    rf"(?P<name>.+?)[\s,;:]+{_RGB}",
    r"(?P<id>\d{1,5})(\s*[,;:=]\s*|\s+)(?P<name>.+)",
    r"(?P<name>.+?)\s*[,;:=\t]\s*(?P<id>\d{1,5})",
)


class ClassRow(NamedTuple):
    name: str
    id: int | None = None
    colour: Colour | None = None


class ClassTable(NamedTuple):
    source: str
    rows: list[ClassRow]

    @property
    def numbered(self) -> dict[int, str]:
        return {i if row.id is None else row.id: row.name for i, row in enumerate(self.rows)}


def clean_name(name: Any) -> str:
    """A class name as it is compared: without stray spaces or macOS's split accents."""
    text = str("" if name is None else name).encode(errors="replace").decode().replace("\0", "")
    return " ".join(unicodedata.normalize("NFC", text).split())


def find_class_table(
    folder: Folder, first: ClassTable | None = None, by_number: bool = True
) -> ClassTable | None:
    """The names given by --class-names, by `first`, or by the names file nearest the root.

    Where labels give their class `by_number`, no other names file may number them otherwise.
    """
    names = [
        name
        for name in folder.having(".txt", ".csv", ".tsv", ".json", ".names")
        if suffix(name) == ".names" or "".join(words(stem(name))) in _STEMS
    ]
    folder.accounted.update(names)
    if given := folder.options.class_names:
        return _table("--class-names", [ClassRow(clean_name(name)) for name in given.split(",")])
    depth = -1 if first else min((name.count("/") for name in names), default=0)
    nearest, further = [first] if first else [], list[ClassTable]()
    for name in names:
        with suppress(*[UserError] * (name.count("/") > depth)):  # it may be something else
            if (table := _table(name, _rows(folder, name))).rows:
                (nearest if name.count("/") == depth else further).append(table)
    if len({tuple(row.name for row in table.rows) for table in nearest}) > 1:
        raise UserError(
            f"{some([table.source for table in nearest])} name different classes. "
            "Keep one of them, or pass --class-names."
        )
    chosen = max(nearest, key=lambda table: table.rows[0].colour is not None, default=None)
    for table in further:
        if chosen and by_number and not chosen.rows[0].colour:
            _refuse_other_order(chosen, table)
    return chosen


def _refuse_other_order(ours: ClassTable, theirs: ClassTable) -> None:
    numbers = {name: number for number, name in ours.numbered.items()}
    for number, name in theirs.numbered.items():
        if numbers.get(name, number) != number:
            raise UserError(
                f"{name} is class {numbers[name]} in {ours.source} and class {number} in "
                f"{theirs.source}, so the labels beside that file may mean other classes. "
                "Renumber those labels, or delete the file that is wrong."
            )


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
    is_table = suffix(name) in (".csv", ".tsv")
    # Characters are classes too: `#` begins a comment only before a word.
    lines = [line.strip() for line in folder.text(name).splitlines()]
    lines = [x for x in lines if x.strip(",;" * is_table) and not re.match(r"#+\s*[^\W\d]", x)]
    if lines and "".join(words(lines[0])) in _HEADINGS | (_COLUMN_HEADINGS if is_table else set()):
        del lines[0]
    elif len(lines) == 1 and not re.search(r"\d", lines[0]):
        lines = re.split("[,;]", lines[0])
    if max(map(len, lines), default=0) > _LONGEST_LINE:
        raise UserError(
            f"{name} has a line of over {_LONGEST_LINE} characters. Write one class a line."
        )
    rows = []
    for record in _records(lines):
        try:
            rows.append(_row(record))
        except KeyError, ValueError, OverflowError:
            raise UserError(
                f"{name} has a line that is not like the others: {', '.join(record.values())}. "
                "Write every line as `NAME`, `VALUE NAME` or `NAME:R,G,B`."
            ) from None
    if stem(name) == "objectinfo150":  # ADE20K lists synonyms; these are mmseg's choices
        firsts = (row._replace(name=row.name.split(",")[0]) for row in rows)
        return [
            r._replace(name="television receiver") if r.name == "television" else r for r in firsts
        ]
    return rows


def _header(lines: list[str]) -> tuple[int, str, dict[str, int]] | None:
    """The header's line, its delimiter and the place of each known column."""
    for start, line in enumerate(lines[:5]):  # a title may come first
        delimiter = max("\t;,", key=line.count)
        titles = ["".join(words(cell)) for cell in line.split(delimiter)]
        columns = {
            column: titles.index(title)
            for column, known in _COLUMNS.items()
            for title in reversed(known)
            if title in titles
        }
        if "name" in columns and len(columns) > 1:
            return start, delimiter, columns
    return None


def _records(lines: list[str]) -> list[dict[str, str]]:
    """The cells of each line, by the header if there is one, or else by the lines' form."""
    if header := _header(lines):
        start, delimiter, columns = header
        body = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
        return [{c: "".join(cells[i : i + 1]) for c, i in columns.items()} for cells in body]
    lines = [line.replace('"', "").rstrip(",;") or line for line in lines]
    for form in _LINE_FORMS:
        matches = [re.fullmatch(form, line) for line in lines]
        records = [match.groupdict() for match in matches if match]
        if "<r>" in form and len(records) > len(lines) / 2:  # `_row` refuses the odd lines
            return [m.groupdict() if m else {"": x} for m, x in zip(matches, lines, strict=True)]
        # In `1 euro`, `2 euro` the number is part of the name.
        if len({record["name"] for record in records}) == len(lines) > 1:
            return records
    return [{"name": line} for line in lines]


def _row(record: dict[str, str]) -> ClassRow:
    colour = (int(record["r"]), int(record["g"]), int(record["b"])) if "r" in record else None
    if colour and not all(0 <= channel <= 255 for channel in colour):
        raise ValueError(colour)
    number = int(float(record["id"])) if "id" in record else None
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
