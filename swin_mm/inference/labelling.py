"""`predict --labels`: results as a dataset that a labelling tool opens and `--data` reads."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml
from PIL import Image

from swin_mm.data import IGNORE, polygons
from swin_mm.data.folder import LABELS_RECORD
from swin_mm.data.predicted import label_digest
from swin_mm.data.reading import read_labels
from swin_mm.errors import UserError, some
from swin_mm.files import file_digest
from swin_mm.inference.results import Instances, Result
from swin_mm.palette import class_colours

FORMATS = "coco", "labelme", "yolo", "masks"


class _Object(NamedTuple):
    label: int
    box: list[int]  # left, top, right, bottom
    rings: list[np.ndarray]  # none for a box alone


class LabelFolder:
    """Refuses at once what it could not write, or could write only over someone's work."""

    def __init__(self, root: Path, format: str, predictor: Any, stems: Sequence[str]) -> None:
        self.root, self.format = root, format
        self.classes, self.ids = predictor.classes, predictor.class_ids
        self.has_objects = predictor.task != "semantic"
        if format == "masks" and self.has_objects and (predictor.task == "box" or self.ids[1:]):
            raise UserError(
                "Mask files hold the outlines of one class of objects, and this model gives "
                "boxes alone or several classes. Choose --labels coco, labelme or yolo."
            )
        self._refuse_to_lose(set(stems))
        self._images: list[dict[str, Any]] = []
        self._annotations: list[str] = []
        self._stems: dict[str, None] = {}

    def _refuse_to_lose(self, stems: set[str]) -> None:
        record: Any = {"files": {}, "inputs": []}
        with suppress(OSError, ValueError):
            record |= json.loads((self.root / LABELS_RECORD).read_bytes())
        now = _digests(self.root)
        if changed := [name for name, known in now.items() if record["files"].get(name) != known]:
            cause = f"files that were corrected or are not ours ({some(changed)})"
        elif left := [stem for stem in record["inputs"] if stem not in stems]:
            cause = f"the labels of other images ({some(left)})"
        else:
            return
        raise UserError(f"{self.root} holds {cause}, which would be lost. Choose another --out.")

    @contextmanager
    def writing(self) -> Iterator[Callable[[Result, str], None]]:
        """Gives a function that adds an input's result. The folder appears when it is whole."""
        self._draft = self.root.with_name(f".{self.root.name}.partial")
        shutil.rmtree(self._draft, ignore_errors=True)
        try:
            yield self._add
            if self._stems:
                self._finish()
                self._refuse_to_lose(set(self._stems))  # they may have been edited meanwhile
                shutil.rmtree(self.root, ignore_errors=True)
                self._draft.replace(self.root)
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)

    def _path(self, name: str) -> Path:
        (path := self._draft / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write(self, name: str, content: Any) -> None:
        text = content if isinstance(content, str) else json.dumps(content)
        self._path(name).write_text(text, "utf-8", errors="replace")

    def _add(self, result: Result, stem: str) -> None:
        assert result.path is not None
        self._stems[stem] = None
        home = {"coco": "images/default/", "labelme": ""}.get(self.format, "images/")
        if result.frame is None:
            shutil.copyfile(result.path, self._path(name := f"{home}{stem}{result.path.suffix}"))
        else:
            stem = f"{stem}_{result.frame:06}"
            Image.fromarray(result.image).save(self._path(name := f"{home}{stem}.jpg"), quality=95)
        getattr(self, f"_add_{self.format}")(result, stem, Path(name).name)

    def _objects(self, result: Result) -> Iterator[_Object]:
        if not isinstance(result, Instances):
            for label, ring in polygons.region_outlines(result.labels):
                if self.classes[label] != "background":
                    yield _Object(label, _bounds([ring]), [ring])
            return
        for i, label in enumerate(result.labels.tolist()):
            if result.masks is None:
                left, top, right, bottom = box = result.boxes[i].round().astype(int).tolist()
                yield from [_Object(label, box, [])] * (left < right and top < bottom)
            elif rings := polygons.outlines(result.masks.crop(i)):
                yield _Object(label, _bounds(rings), rings)

    def _add_coco(self, result: Result, stem: str, name: str) -> None:
        (height, width), number = result.image.shape[:2], len(self._images) + 1
        self._images.append(dict(id=number, file_name=name, width=width, height=height))
        for label, (left, top, right, bottom), rings in self._objects(result):
            area = sum(cv2.contourArea(ring.astype(np.int32)) for ring in rings)
            entry = dict(
                id=len(self._annotations) + 1,
                image_id=number,
                category_id=self.ids[label],
                bbox=[left, top, right - left, bottom - top],
                segmentation=[ring.ravel().tolist() for ring in rings],
                area=area or (right - left) * (bottom - top),
                iscrowd=0,
            )
            self._annotations.append(json.dumps(entry))

    def _add_labelme(self, result: Result, stem: str, name: str) -> None:
        shapes = [
            dict(
                label=self.classes[label],
                points=points.astype(float).tolist(),
                group_id=number if rings[1:] else None,
                description="",
                shape_type="polygon" if rings else "rectangle",
                flags={},
            )
            for number, (label, box, rings) in enumerate(self._objects(result))
            for points in rings or [np.reshape(box, (2, 2))]
        ]
        height, width = result.image.shape[:2]
        image = dict(imagePath=name, imageData=None, imageHeight=height, imageWidth=width)
        self._write(f"{stem}.json", dict(version="5.0.0", flags={}, shapes=shapes, **image))

    def _add_yolo(self, result: Result, stem: str, name: str) -> None:
        rows = []
        for label, box, rings in self._objects(result):
            near, far = np.reshape(box, (2, 2))
            points = polygons.joined(rings) if rings else np.array([(near + far) / 2, far - near])
            fractions = (points / result.image.shape[1::-1]).ravel()
            rows.append(" ".join([str(label), *(f"{value:.7f}" for value in fractions)]) + "\n")
        self._write(f"labels/{stem}.txt", "".join(rows))

    def _add_masks(self, result: Result, stem: str, name: str) -> None:
        if not isinstance(result, Instances):
            values = result.ids
        else:
            assert result.masks is not None
            values = np.zeros(result.masks.size, np.uint16 if len(result) < 2**16 - 1 else np.int32)
            for i in reversed(range(len(result))):  # the best on top
                crop = result.masks.crop(i)
                crop.region(values)[crop.pixels] = i + 1 + (i + 1 >= IGNORE)
        mask = Image.fromarray(values)
        if mask.mode == "L":  # an editor then shows the classes in colour
            mask.putpalette(class_colours(256).tobytes())
        mask.save(self._path(f"masks/{stem}.png"))

    def _finish(self) -> None:
        named = dict(zip(self.ids, self.classes, strict=True))
        if self.format == "coco":
            categories = [dict(id=i, name=name, supercategory="") for i, name in named.items()]
            start = json.dumps(
                dict(info={}, licenses=[], categories=categories, images=self._images)
            )
            text = f'{start[:-1]}, "annotations": [{", ".join(self._annotations)}]}}'
            self._write("annotations/instances_default.json", text)
        elif self.format == "yolo":
            config = dict(train="images", val="images", names=dict(enumerate(self.classes)))
            self._write("data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False))
        elif self.format == "labelme":
            self._write("labels.txt", "\n".join(["__ignore__", *self.classes, ""]))
        else:
            self._write("id2label.json", named)
        record: dict[str, Any] = dict(model_labelled=[])
        record["objects"] = self.format == "masks" and self.has_objects
        self._write(LABELS_RECORD, record)
        data = read_labels(self._draft)
        labels = [label_digest(data, sample) for sample in data.samples]
        files = dict(inputs=[*self._stems], files=_digests(self._draft))
        self._write(LABELS_RECORD, record | dict(model_labelled=labels) | files)


def _bounds(rings: list[np.ndarray]) -> list[int]:
    points = np.vstack(rings)
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def _digests(root: Path) -> dict[str, str]:
    files = (path for path in root.rglob("*") if path.is_file() and path != root / LABELS_RECORD)
    return {path.relative_to(root).as_posix(): file_digest(path) for path in sorted(files)}
