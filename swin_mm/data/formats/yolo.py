"""YOLO boxes and polygons: one text file an image, with `data.yaml` or a list of names."""

import posixpath
from array import array
from contextlib import suppress
from typing import Any

import numpy as np
import yaml

from swin_mm.data.class_names import ClassRow, ClassTable, clean_name, find_class_table
from swin_mm.data.folder import LABELS_RECORD, Folder, fold, stem
from swin_mm.data.geometry import as_polygon
from swin_mm.data.info import DatasetInfo
from swin_mm.data.instances import Collector, Shape
from swin_mm.data.splits import SPLIT_WORDS, role_of, split_by_folder
from swin_mm.errors import UserError, some

MAX_CLASSES = 10_000
BAD_FILE = "Bad label files, left out with their images"


def find_label_files(folder: Folder) -> dict[str, str]:
    """The label file of each image that has one: beside it, or in `labels` for `images`."""
    texts = {fold(name): name for name in folder.having(".txt")}
    found = {}
    for image in folder.images if texts else ():
        *folders, base = fold(posixpath.splitext(image)[0] + ".txt").split("/")
        places = [
            [*folders[:i], swap, *folders[i + 1 :]]
            for i in reversed(range(len(folders)))
            if folders[i] in ("images", "image", "imgs", "img", "jpegimages")
            for swap in ("labels", "label", "annotations")
        ]
        paths = ("/".join([*place, base]) for place in [*places, folders, [*folders, "labels"]])
        if own := [texts[path] for path in paths if path in texts]:
            found[image] = (folder.selected(own) or own)[0]
    return found if folder.selected(found.values()) else {}


def read_yolo(folder: Folder, label_files: dict[str, str]) -> DatasetInfo:
    config_name, config = _find_config(folder)
    source, names = _class_names(folder, config_name, config)
    selected = set(folder.selected(label_files.values()))
    splits = _splits(folder, config_name, config, label_files)
    for split, members in list(splits.items()):
        members[:] = (n for n in members if n not in label_files or label_files[n] in selected)
        if any(image in label_files for image in members):
            continue
        if members and split != "test" and not folder.options.annotations:
            raise UserError(
                f"No image of the {split} split has a label file. For {members[0]}, put "
                f"{stem(members[0])}.txt beside it or in a `labels` folder that mirrors `images`."
            )
        del splits[split]
    used = dict.fromkeys(label_files.get(image) for own in splits.values() for image in own)
    rows = {name: _rows(folder, name) for name in used if name}
    folder.accounted.update(rows)
    has_keypoints = _has_keypoints(folder, config, [row for own in rows.values() for _, row in own])

    collector = Collector(folder, normalised=True)
    seen = {int(config["nc"]) - 1} if str(config.get("nc")).isdecimal() and not names else {-1}
    for split, members in splits.items():
        collector.splits[split] = []
        for image in members:
            shapes: list[Shape] | None = []
            if name := label_files.get(image):
                shapes = _shapes(folder, name, rows[name], has_keypoints)
            else:
                folder.report("Images with no label file, read as having no objects", image)
            if shapes is None:
                folder.accounted.add(image)
                continue
            for shape in shapes:
                seen.add(shape.label)
                if shape.label not in (names or range(MAX_CLASSES)):
                    raise UserError(
                        f"{name} has class {shape.label}, which {source} does not name. Classes "
                        "count from 0; correct the file or pass --class-names."
                    )
            collector.add(split, image, shapes)
    _report_orphans(folder, set(label_files.values()))

    ids = sorted(names) or list(range(min(max(seen) + 1, MAX_CLASSES)))
    if ids != list(range(len(ids))):
        raise UserError(f"{source} must number its classes 0, 1, 2 and so on, without gaps.")
    if not names:
        folder.report("No file names the classes, so they are numbered; see --class-names.")
    description = collector.describe("yolo", [names.get(i, f"class {i}") for i in ids], ids)
    description.positions = None if names else ids
    return description


def _report_orphans(folder: Folder, paired: set[str]) -> None:
    """Files of YOLO rows where the label files are, which no image has."""
    roles = set(map(role_of, {posixpath.dirname(name) + "/" for name in paired}))
    for name in folder.selected(folder.having(".txt")):
        if name in paired or name in folder.accounted or role_of(name) not in roles:
            continue
        with suppress(UserError):
            if any(len(row) >= 5 for _, row in _rows(folder, name)):
                folder.leave_out("Label files with no image", name)


def _find_config(folder: Folder) -> tuple[str, dict[str, Any]]:
    configs = {}
    for name in folder.having(".yaml", ".yml"):
        try:
            # BaseLoader keeps every value as text, so that a class called `no` stays a name.
            content = yaml.load((folder.root / name).read_bytes(), yaml.BaseLoader)
        except (OSError, yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{name} is not valid YAML ({cause}). Correct or remove it.") from None
        keys = content.keys() if isinstance(content, dict) else ()
        if "names" in keys or ("train" in keys and ("nc" in keys or "val" in keys)):
            configs[name] = content
    chosen = folder.selected(configs) or list(configs)
    chosen = [name for name in chosen if stem(name) == "data"] or chosen
    if any(configs[name] != configs[chosen[0]] for name in chosen) or (
        len(set(map(posixpath.dirname, chosen))) > 1
    ):
        raise UserError(
            f"Several files describe a dataset: {some(chosen)}. Give the folder of one, "
            "or name the one to read data.yaml."
        )
    return (chosen[0], configs[chosen[0]]) if chosen else ("", {})


def _class_names(folder: Folder, name: str, config: dict[str, Any]) -> tuple[str, dict[int, str]]:
    given, own = config.get("names"), None
    if given and given not in ("null", "~"):
        items = list(given.items() if isinstance(given, dict) else enumerate(given))
        if isinstance(given, str) or not all(
            str(key).isdecimal() and isinstance(value, str) for key, value in items
        ):
            raise UserError(f"{name}: write names as a list, such as `names: [cat, dog]`.")
        if config.get("nc", str(len(items))) != str(len(items)):
            folder.report(f"{name} has nc: {config['nc']} but {len(items)} names, which are used.")
        own = ClassTable(name, [ClassRow(clean_name(value), int(key)) for key, value in items])
    table = find_class_table(folder, own)
    return (table.source, table.numbered) if table else ("the dataset", {})


def _splits(
    folder: Folder, name: str, config: dict[str, Any], label_files: dict[str, str]
) -> dict[str, list[str]]:
    splits = _configured_splits(folder, name, config)
    if "train" in splits:
        taken = {image for images in splits.values() for image in images}
        left = [n for n in label_files if n not in taken]
        folder.report_each(f"Labelled images in no split of {name}, left out", left)
        folder.accounted.update(label_files[image] for image in left)
        return splits
    # A folder below `images` counts even if no image in it has objects.
    homes = set(map(posixpath.dirname, label_files))
    images = (n for n in folder.images if posixpath.dirname(n) in homes or "images/" in fold(n))
    configured = {image: split for split, own in splits.items() for image in own}
    splits = {}
    for image, split in (split_by_folder(folder, images) | configured).items():
        splits.setdefault(split, []).append(image)
    return splits


def _configured_splits(folder: Folder, name: str, config: dict[str, Any]) -> dict[str, list[str]]:
    """The images of each split in `data.yaml` that can be found."""
    splits: dict[str, list[str]] = {}
    for key, entries in config.items():
        for entry in (
            (entries if isinstance(entries, list) else [entries]) if key in SPLIT_WORDS else ()
        ):
            if not isinstance(entry, str) or entry in ("", "null", "~"):
                continue
            if images := _images_at(folder, name, f"{config.get('path', '')}/{entry}"):
                splits.setdefault(SPLIT_WORDS[key], []).extend(images)
            else:
                folder.report(f"Paths in {name} that hold no image", f"{key}: {entry}")
    splits = {split: list(dict.fromkeys(images)) for split, images in splits.items()}
    for split in ("val", "test"):
        if split in splits and splits[split] == splits.get("train"):
            if not folder.having(LABELS_RECORD):  # we write it so, as Ultralytics needs both
                folder.report(f"{name} gives the training images as {split} too; it is not used.")
            del splits[split]
    if "train" in splits and "val" not in splits:  # it may say `val` where the folder is `valid`
        taken = {image for images in splits.values() for image in images}
        rest = (n for n in folder.images if n not in taken and "images/" in fold(n))
        is_val = {word for word, split in SPLIT_WORDS.items() if split == "val"}
        if found := [n for n in rest if is_val.intersection(fold(n).split("/"))]:
            splits["val"] = found
    return splits


def _images_at(folder: Folder, config_name: str, entry: str) -> list[str]:
    """The images of a folder or list, found by the longest ending of a path from any machine."""
    parts = [part for part in fold(entry).replace("\\", "/").split("/") if part not in ("", ".")]
    home = fold(posixpath.dirname(config_name))
    files = {fold(name): name for name in folder.files}
    for start in range(len(parts)):
        if SPLIT_WORDS.keys() & parts[start - 1 : start] and start == len(parts) - 1:
            break  # `images` alone is not `test/images`
        for base in dict.fromkeys([home, ""]):
            path = posixpath.normpath(posixpath.join(base, *parts[start:]))
            if path in files and path.endswith(".txt"):
                collector, listing = Collector(folder), files[path]
                folder.accounted.add(listing)
                found = (
                    collector.locate(line, listing, False) for _, line in folder.lines(listing)
                )
                return [image for image in found if image]
            if images := [name for name in folder.images if fold(name).startswith(path + "/")]:
                return images
    return []


def _rows(folder: Folder, name: str) -> list[tuple[int, array]]:
    """The numbers of each numbered line; none where it holds anything else."""
    rows = []
    for number, line in folder.lines(name):
        fields = line.replace(";", " ").replace(", ", " ").split()
        # Commas part the fields, or else mark the decimals.
        fields = line.split(",") if len(fields) == 1 else [f.replace(",", ".") for f in fields]
        try:
            rows.append((number, array("d", map(float, fields))))
        except ValueError:
            rows.append((number, array("d")))
    return rows


def _has_keypoints(folder: Folder, config: dict[str, Any], rows: list[array]) -> bool:
    """Whether long rows are a box and its keypoints, which look much like a polygon's points."""
    if "kpt_shape" in config or folder.options.yolo_rows:
        return folder.options.yolo_rows != "polygons"
    rows = [row for row in rows if len(row) > 6]
    if len(lengths := set(map(len, rows))) != 1:  # every object has all of the keypoints
        return False
    table, extra = np.array(rows), lengths.pop() - 5
    visibility = table[:, 7::3]
    if extra % 3 == 0 and np.isin(visibility, (0, 1, 2)).all():
        return True
    for step in (step for step in (2, 3) if extra % step == 0):
        points = table[:, 5:].reshape(len(table), -1, step)[..., :2]
        marked = (points > 0).all(axis=2, keepdims=True)
        reach = np.where(marked, np.abs(points - table[:, None, 1:3]), 0)
        with np.errstate(all="ignore"):  # 1 at the box's border
            reach = (2 * reach / table[:, None, 3:5]).max(axis=(1, 2))
        if (reach < 1.1).mean() > 0.9 and np.median(reach) > 0.5:
            raise UserError(
                f"Every label has {extra + 4} numbers, which may be a box with keypoints or a "
                "polygon. Pass --yolo-rows keypoints or --yolo-rows polygons."
            )
    return False


def _shapes(
    folder: Folder, name: str, rows: list[tuple[int, array]], has_keypoints: bool
) -> list[Shape] | None:
    """A file's objects; None if a line is bad, since that object would be trained as background."""
    shapes = []
    distinct = {row.tobytes(): (number, row) for number, row in rows}  # as Ultralytics reads them
    for number, row in distinct.values():
        label, values = row[0] if row else -0.5, row[1:5] if has_keypoints else row[1:]
        if len(values) % 2 and 0 <= values[-1] <= 1:  # a model's confidence
            values.pop()
        polygon = as_polygon(values)
        if not label.is_integer() or not (polygon or len(values) == 4):
            fault = "is not `class x y width height` or `class x y x y x y ...`"
        elif not all(-1 <= value <= 2 for value in values):
            fault = "has coordinates that are not fractions of the image's size"
        elif polygon:
            shapes.append(Shape(int(label), mask=[polygon]))
            continue
        else:
            x, y, half_x, half_y = values[0], values[1], values[2] / 2, values[3] / 2
            shapes.append(Shape(int(label), (x - half_x, y - half_y, x + half_x, y + half_y)))
            continue
        folder.leave_out(BAD_FILE, name, f"line {number} {fault}")
        return None
    return shapes
