"""What a run trained on, and what a score was measured on."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from swin_mm import weights
from swin_mm.config_parts import datasets_in, each
from swin_mm.data import SplitRecord
from swin_mm.data.reading import folders_of, record_by_name
from swin_mm.errors import UserError
from swin_mm.files import digest, file_digest
from swin_mm.log import warn


def is_ours(dataset: Mapping[str, Any]) -> bool:
    return str(dataset.get("type")).startswith("swin_mm.")


def record_of(checkpoint: Mapping[str, Any], moved_to: Any = None) -> SplitRecord | None:
    """The splits of the run that saved a checkpoint, or None if they are unknown.

    A checkpoint that holds none had them from its data's file names, perhaps now at `moved_to`.
    """
    if isinstance(stored := checkpoint["meta"].get("splits"), dict):
        return SplitRecord.parse(stored)
    if not (stamp := weights.checkpoint.stamp_of(checkpoint)):
        return None
    dataset = next(filter(is_ours, datasets_in(stamp["config"].get("val_dataloader"))), None)
    if dataset is None:
        return SplitRecord()
    root, task = dataset["data_root"], "semantic" if "Semantic" in dataset["type"] else "box"
    if moved_to and not os.path.isdir(root):
        place = folders_of(moved_to)[0]
        warn(f"the run's data is no longer in {root}, so {place} is split as if it were that")
        root = place
    with suppress(UserError):
        return record_by_name(root, task, **(dataset.get("options") or {}))
    return None


def record_to_continue(checkpoint: Mapping[str, Any]) -> SplitRecord | None:
    """What keeps a run that starts from a checkpoint from validating on what that has seen."""
    if (record := record_of(checkpoint)) and record.splits:
        return record.continued()
    if weights.checkpoint.stamp_of(checkpoint):
        warn(
            f"the images that {weights.name_of(checkpoint)} trained on are unknown, as its data is "
            "not where it was. Any of them in the validation split would raise the scores"
        )
    return None


def follow_record(loader: Any, record: SplitRecord | None) -> None:
    """Have our datasets in a loader's config, which is not built yet, keep a run's splits."""
    if record and isinstance(loader, Mapping):
        for dataset in filter(is_ours, datasets_in(loader)):
            dataset["record"] = record


def _infos(dataset: Any) -> Iterator[dict[str, Any]]:
    return map(dataset.get_data_info, range(len(dataset) * hasattr(dataset, "get_data_info")))


def image_paths(dataset: Any, regions: bool | None = None) -> list[Path]:
    """Its image files, or with `regions` only those of which it has, or has not, just a part."""
    wanted = (info for info in _infos(dataset) if regions in (None, bool(info.get("region"))))
    paths = dict.fromkeys(info.get("img_path") or "" for info in wanted)
    return [Path(path) for path in paths if os.path.isfile(path)]


def _content(info: dict[str, Any]) -> str:
    """An image and its labels, whatever their files are called."""
    files = (info.get(key) or "" for key in ("img_path", "seg_map_path"))
    facts: list[Any] = [file_digest(path) for path in files if os.path.isfile(path)]
    facts.append(info.get("instances") or getattr(info.get("sample"), "instances", None))
    if coding := getattr(info.get("sample"), "coding", None):
        facts += sorted(coding.labels.items())
    return digest(repr(facts).encode())


def name_data(loader: Mapping[str, Any] | None) -> dict[str, Any]:
    """Where the data of a loader's config lies."""
    dataset: Any = next(iter(datasets_in(loader)), {})
    inside = dataset.get("ann_file") or (dataset.get("data_prefix") or {}).get("img_path")
    places = (Path(root, inside or "") for root in each(dataset.get("data_root") or ""))
    return {"data": " + ".join(map(os.path.abspath, places)), "split": dataset.get("split")}


def describe_data(dataset: Any, record: SplitRecord | None) -> dict[str, Any]:
    """How many images there are, how many a run trained on, and a digest of them with labels."""
    with ThreadPoolExecutor(4) as pool:
        contents = sorted(pool.map(_content, _infos(dataset), buffersize=64))
    known, split = record is not None and bool(record.splits), getattr(dataset, "split", None)
    paths = image_paths(dataset, False if split == "val" else None)  # a held-out part is unseen
    seen = sum(record.holds("train", path) for path in paths) if record else 0
    return {
        "images": len(dataset),
        "trained_on": seen if known else None,
        "digest": digest("".join(contents).encode()),
    }


def in_words(scored: Mapping[str, Any]) -> str:
    split = f" ({scored['split']})" if scored["split"] else ""
    seen = f", {scored['trained_on']:,} of which it trained on" if scored["trained_on"] else ""
    return f"{scored['checkpoint']} on {scored['images']:,} images of {scored['data']}{split}{seen}"
