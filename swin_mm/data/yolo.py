"""YOLO boxes and polygons: one text file an image, with `data.yaml` or a list of names."""

import posixpath
from typing import Any

import yaml

from swin_mm.data.class_names import clean_name, find_class_table
from swin_mm.data.description import Description
from swin_mm.data.folder import Folder, fold, stem, words
from swin_mm.data.geometry import as_polygon
from swin_mm.data.instances import Collector, Shape
from swin_mm.data.splits import SPLIT_WORDS, split_by_folder
from swin_mm.errors import UserError, some

MAX_CLASSES = 10_000
BAD_FILE = "Bad label files, left out with their images"


def find_label_files(folder: Folder) -> dict[str, str]:
    """The label file of each image that has one: beside it, or in `labels` for `images`."""
    texts = {fold(name): name for name in folder.selected(folder.having(".txt"))}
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
        if path := next((path for path in paths if path in texts), None):
            found[image] = texts[path]
    return found


def read_yolo(folder: Folder, label_files: dict[str, str]) -> Description:
    config_name, config = _find_config(folder)
    source, names = _class_names(folder, config_name, config)
    splits = _configured_splits(folder, config_name, config)
    if not splits:
        # A folder below `images` counts even if no image in it has objects.
        homes = set(map(posixpath.dirname, label_files))
        images = (n for n in folder.images if posixpath.dirname(n) in homes or "images/" in fold(n))
        for image, split in split_by_folder(folder, images).items():
            splits.setdefault(split, []).append(image)

    collector = Collector(folder)
    seen: set[int] = set()
    for split, members in splits.items():
        if not any(image in label_files for image in members):
            if split == "test":
                folder.report("The test split has no label files and is left out.")
                continue
            raise UserError(
                f"No image of the {split} split has a label file. For {members[0]}, put "
                f"{stem(members[0])}.txt beside it or in a `labels` folder that mirrors `images`."
            )
        collector.splits[split] = []
        for image in members:
            shapes: list[Shape] | None = []
            if image in label_files:
                shapes = _shapes(folder, label_files[image], "kpt_shape" in config)
            else:
                folder.report("Images with no label file, read as having no objects", image)
            for shape in shapes or ():
                seen.add(shape.label)
                if shape.label not in (names or range(MAX_CLASSES)):
                    raise UserError(
                        f"{label_files[image]} has class {shape.label}, which {source} does not "
                        "name. Classes count from 0; correct the file or pass --class-names."
                    )
            if shapes is not None:
                collector.add(split, image, shapes, normalised=True)

    paired = set(label_files.values())
    homes = set(map(posixpath.dirname, paired))
    orphans = (
        name
        for name in folder.selected(folder.having(".txt"))
        if name not in paired and posixpath.dirname(name) in homes and name != source
        if stem(name) not in SPLIT_WORDS and "readme" not in words(stem(name))
    )
    folder.report_each("Label files with no image", orphans)

    ids = sorted(names) or list(range(max(seen, default=-1) + 1))
    if ids != list(range(len(ids))):
        raise UserError(f"{source} must number its classes 0, 1, 2 and so on, without gaps.")
    if not names:
        folder.report("No file names the classes, so they are numbered; see --class-names.")
    description = collector.describe("yolo", [names.get(i, f"class {i}") for i in ids], ids)
    description.positions = None if names else ids
    return description


def _find_config(folder: Folder) -> tuple[str, dict[str, Any]]:
    configs = {}
    for name in folder.having(".yaml", ".yml"):
        try:
            # BaseLoader keeps every value as text, so that a class called `no` stays a name.
            content = yaml.load((folder.root / name).read_bytes(), yaml.BaseLoader)
        except (OSError, yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{name} is not valid YAML ({cause}). Correct or remove it.") from None
        if isinstance(content, dict) and "names" in content:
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
    if not config or folder.options.class_names:
        if not (table := find_class_table(folder)):
            return "the dataset", {}
        numbered = enumerate(table.rows)
        return table.source, {i if row.id is None else row.id: row.name for i, row in numbered}
    given = config["names"]
    items = list(given.items() if isinstance(given, dict) else enumerate(given))
    if isinstance(given, str) or not all(
        str(key).isdecimal() and isinstance(value, str) for key, value in items
    ):
        raise UserError(f"{name}: write names as a list, such as `names: [cat, dog]`.")
    if config.get("nc", str(len(items))) != str(len(items)):
        folder.report(f"{name} has nc: {config['nc']} but {len(items)} names; the names are used.")
    return name, {int(key): clean_name(value) for key, value in items}


def _configured_splits(folder: Folder, name: str, config: dict[str, Any]) -> dict[str, list[str]]:
    """The images of each split in `data.yaml`; nothing if its training images cannot be found."""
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
            folder.report(
                f"{name} gives the training images as {split} too; that entry is not used."
            )
            del splits[split]
    if "train" not in splits:
        return {}
    if "val" not in splits:  # the entry may say `val` where the folder is `valid`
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
                found = (collector.locate(line, listing) for _, line in folder.lines(listing))
                return [image for image in found if image]
            if images := [name for name in folder.images if fold(name).startswith(path + "/")]:
                return images
    return []


def _shapes(folder: Folder, name: str, has_keypoints: bool) -> list[Shape] | None:
    """A file's objects; None if a line is bad, since that object would be trained as background."""
    shapes = []
    for number, line in folder.lines(name):
        fields = line.replace(";", " ").replace(", ", " ").split()
        # Commas part the fields, or else mark the decimals.
        fields = line.split(",") if len(fields) == 1 else [f.replace(",", ".") for f in fields]
        try:
            label, *values = map(float, fields)
        except ValueError:
            label, values = -1.0, []
        values = values[:4] if has_keypoints else values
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
        folder.report(BAD_FILE, f"{name} line {number} {fault}")
        return None
    return shapes
