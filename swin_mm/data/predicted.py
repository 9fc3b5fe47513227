"""Which labels a model made: `predict --labels` records them, and reading finds those unchanged."""

import json
import posixpath
from typing import Any

import numpy as np

from swin_mm.data.folder import LABELS_RECORD, Folder
from swin_mm.data.info import DatasetInfo, Instance, Sample
from swin_mm.errors import UserError
from swin_mm.files import digest


def label_digest(data: DatasetInfo, sample: Sample) -> str:
    """An image with its labels, however a tool orders, numbers or spells them when it saves."""

    def outline(one: Instance) -> Any:
        if isinstance(one.mask, dict):
            return one.mask["counts"]
        points = np.reshape(np.concatenate(one.mask) if one.mask else one.box, (-1, 2))
        return sorted(points.round().astype(int).tolist())

    facts = [repr((data.classes[one.label], one.crowd, outline(one))) for one in sample.instances]
    facts += [repr((data.classes[label], pixels)) for label, pixels in sample.pixels.items()]
    return digest(json.dumps([sample.fingerprint, sorted(facts)]).encode())


def records_in(folder: Folder) -> list[dict[str, Any]]:
    names = [name for name in folder.files if posixpath.basename(name) == LABELS_RECORD]
    folder.accounted.update(names)
    records = list(map(folder.json, names))
    for name, record in zip(names, records, strict=True):
        if not (isinstance(record, dict) and isinstance(record.get("model_labelled"), list)):
            raise UserError(f"{name} is damaged. Delete it once the labels have been corrected.")
    return records


def mark_predicted(folder: Folder, data: DatasetInfo) -> None:
    if not (known := {str(x) for record in records_in(folder) for x in record["model_labelled"]}):
        return
    for sample in data.samples:
        sample.is_predicted = label_digest(data, sample) in known
    if count := sum(sample.is_predicted for sample in data.samples):
        folder.report(
            f"{count:,} images have a model's labels, unchanged. They train, but do not validate."
        )
