"""The options that settle a dataset with two readings. The command line makes flags of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from swin_mm.errors import UserError


def _option(help: str, **argparse_keywords: Any) -> Any:
    return field(default=None, metadata={"help": help, **argparse_keywords})


@dataclass(frozen=True)
class ReadOptions:
    """None leaves the choice to the reader. Each field's metadata are keywords for argparse."""

    format: str | None = _option(
        "which labels to read, where the folder holds several kinds",
        choices=("coco", "labelme", "yolo", "voc", "masks"),
    )
    images: str | None = _option(
        "for any other layout of images and masks: the images, relative to the folder",
        metavar="GLOB",
    )
    masks: str | None = _option(
        "their masks, paired with them by what each * matches", metavar="GLOB"
    )
    annotations: str | None = _option(
        "read only the annotation files or masks whose path contains one of these; * is a wildcard",
        metavar="A,B,...",
    )
    class_names: str | None = _option(
        "names for mask values or YOLO classes 0, 1, ..., in place of the names file",
        metavar="A,B,...",
    )
    mask_values: str | None = _option(
        "what the numbers in a mask file stand for", choices=("classes", "objects")
    )
    ignore_value: int | None = _option(
        "a mask value that marks unlabelled pixels, besides 255; -1 makes 255 a class",
        type=int,
        metavar="N",
    )
    mask_threshold: int | None = _option(
        "read masks as two classes, with the foreground at this value and above",
        type=int,
        metavar="N",
    )
    crowds: str | None = _option(
        "whether annotations with iscrowd=1 are regions to ignore or ordinary objects",
        choices=("ignore", "objects"),
    )
    box_only: str | None = _option(
        "objects with a box and no mask: ignore them, fill the box to make a mask, "
        "or train boxes alone",
        choices=("ignore", "fill", "boxes"),
    )
    size_mismatch: str | None = _option(
        "labels made for another image size: scale them to the image, or keep their coordinates",
        choices=("scale", "keep"),
    )
    exif: str | None = _option(
        "whether photos that an EXIF tag turns were labelled as they are stored, or upright",
        choices=("stored", "upright"),
    )
    yolo_rows: str | None = _option(
        "what YOLO rows of more than a box hold: its keypoints, or a polygon in its place",
        choices=("keypoints", "polygons"),
    )
    max_lost: float | None = _option(
        "the share of the labelled images that faults may cost before reading stops (default 0.1)",
        type=float,
        metavar="SHARE",
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> ReadOptions:
        """Build options from keywords or a config, refusing unknown names and values."""
        known = {option.name: option.metadata for option in fields(cls)}
        given = {name: value for name, value in values.items() if value is not None}
        if isinstance(names := given.get("class_names"), list | tuple):
            given["class_names"] = ",".join(map(str, names))
        for name, value in given.items():
            if name not in known:
                raise UserError(f"{name!r} is not a dataset option. They are: {', '.join(known)}.")
            kind, choices = known[name].get("type", str), known[name].get("choices")
            fits = isinstance(value, int | float if kind is float else kind)
            if not fits or (choices and value not in choices):
                wanted = " or ".join(choices) if choices else f"a value of type {kind.__name__}"
                raise UserError(f"--{name.replace('_', '-')} takes {wanted}, not {value!r}.")
        if ("images" in given) != ("masks" in given):
            raise UserError("--images and --masks go together. Give both, or neither.")
        return cls(**given)
