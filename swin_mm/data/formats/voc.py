"""Pascal VOC XML, as the challenge, labelImg, CVAT and Roboflow write it: one file an image."""

import math
import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from swin_mm.data.class_names import clean_name, find_class_table
from swin_mm.data.folder import Folder, stem
from swin_mm.data.formats.coco import declared_size
from swin_mm.data.geometry import as_polygon, extent, turned
from swin_mm.data.info import DatasetInfo
from swin_mm.data.instances import Collector, Shape
from swin_mm.data.splits import split_by_folder
from swin_mm.errors import UserError


def find_files(folder: Folder) -> list[str]:
    """The XML files of each folder in which one of the first few starts as VOC's do."""
    homes = defaultdict(list)
    for name in folder.selected(folder.having(".xml")):
        homes[posixpath.dirname(name)].append(name)

    def is_voc(name: str) -> bool:
        with suppress(OSError), (folder.root / name).open("rb") as file:
            return bool(re.search(rb"[< ]annotation[\s>\[]", file.read(4096).replace(b"\0", b"")))
        return False

    return [name for own in homes.values() if any(map(is_voc, own[:20])) for name in own]


def read_voc(folder: Folder, names: list[str]) -> DatasetInfo:
    table = find_class_table(folder, by_number=False)
    listed = [row.name for row in table.rows] if table else []
    collector, owners = Collector(folder), dict[str, str]()
    labels = dict[str, int]()  # by first appearance, until all are known
    for name, split in split_by_folder(folder, names, lists="main").items():
        collector.splits.setdefault(split, [])
        try:
            if (root := _parse(folder, name)).tag != "annotation":
                continue
            shapes = [_shape(folder, root, one, labels) for one in root.iterfind("object")]
        except ValueError as error:
            folder.leave_unreadable(name, UserError(f"is not valid VOC XML ({error})"))
            continue
        folder.accounted.add(name)
        # Renaming a pair leaves `filename` stale.
        written = (root.findtext("filename") or "").replace("\\", "/")
        if not written or (stem(written) != stem(name) and stem(name) in folder.by_stem):
            written = f"{stem(name)}.jpg"
        beside = folder.namesakes(name)
        if not (image := beside[0] if len(beside) == 1 else collector.locate(written, name)):
            continue
        if (owner := owners.setdefault(image, name)) != name:
            raise UserError(
                f"{owner} and {name} both label {image}. Choose with --annotations FOLDER."
            )
        size = {side: root.findtext(f"size/{side}") for side in ("height", "width")}
        collector.add(split, image, shapes, declared_size(size))

    classes = [name for name in dict.fromkeys([*listed, *sorted(labels)]) if name in labels]
    final = {labels[name]: label for label, name in enumerate(classes)}
    description = collector.describe("voc", classes, list(range(1, len(classes) + 1)))
    for sample in description.samples:
        for instance in sample.instances:
            instance.label = final[instance.label]
    return description


def _parse(folder: Folder, name: str) -> Element:
    def refuse_entity(*_: object) -> None:
        raise UserError(f"{name} declares XML entities, which are not read. Export it again.")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse_entity
    try:
        parser.Parse((folder.root / name).read_bytes().lstrip(), True)
    except (expat.ExpatError, LookupError, OSError) as error:
        raise ValueError(error) from None
    return builder.close()


def _numbers(element: Element, *paths: str) -> list[float]:
    return [float((element.findtext(path) or "").replace(",", ".")) for path in paths]


def _shape(folder: Folder, root: Element, element: Element, labels: dict[str, int]) -> Shape:
    if not (name := clean_name(element.findtext("name"))):
        raise ValueError("an object has no name")
    shape = Shape(labels.setdefault(name, len(labels)))
    shape.crowd = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    if (box := element.find("robndbox")) is not None:  # roLabelImg's, in radians
        x, y, width, height, angle = _numbers(box, "cx", "cy", "w", "h", "angle")
        shape.box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        degrees = math.degrees(angle)
    elif (box := element.find("bndbox")) is not None:
        x1, y1, x2, y2 = _numbers(box, "xmin", "ymin", "xmax", "ymax")
        # The challenge counts pixels from 1, and includes the last. The tools write edges.
        first = int("VOC20" in (root.findtext("source/database") or ""))
        shape.box = min(x1, x2) - first, min(y1, y2) - first, max(x1, x2), max(y1, y2)
        degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    else:
        raise ValueError(f"a {name} has no bndbox")
    if not math.isfinite(degrees + sum(shape.box)):
        raise ValueError(f"a {name} has no finite box")
    if degrees:
        corners = turned(shape.box, degrees)
        shape.box = extent(corners)
        shape.mask = corners if folder.options.box_only == "fill" else None
    if points := [one.text for one in element.iterfind("polygon/*") if not len(one)]:  # Roboflow's
        shape.mask = [polygon] if (polygon := as_polygon(points)) else []
    return shape
