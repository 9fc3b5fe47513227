"""Folders of images and masks: pairing the files, in the arrangements that people use."""

import posixpath
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import product

from swin_mm.data.folder import Folder, fold, stem, suffix, words
from swin_mm.data.formats.mask_classes import coded_counts, describe_classes
from swin_mm.data.formats.mask_globs import pair_by_globs
from swin_mm.data.formats.mask_objects import describe_objects, holds_objects
from swin_mm.data.info import IGNORE, DatasetInfo, Sample
from swin_mm.data.instances import RESIZED, find_frames, misfit, refuse_if_mostly_resized
from swin_mm.data.mask_files import MaskScan, scan_mask
from swin_mm.data.splits import SPLIT_WORDS, role_of, split_by_folder
from swin_mm.errors import UserError, some

_MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "ann", "anns", "annot"),
    *("trainannot", "valannot", "testannot", "gt", "gts", "groundtruth", "truth", "target"),
    *("targets", "seg", "segs", "segmentation", "segmentations", "trimaps", "manual"),
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "photo", "photos", "frames", "input", "inputs"}
_FILLER = {"dir", "jpeg", "class", "ground", "fine", "png", "raw", "rgb", "original", "originals"}
# Pictures beside the masks that are neither images nor class masks.
_OTHER = re.compile(
    r"SegmentationObject|Visuali[sz]ation|annotations_instance|gt(Fine|Coarse)_(instance\w*|color)\.png$",
    re.I,
)
_MASK_ENDING = re.compile(
    r"[-_. ](masks?|labels?|gt|seg|segmentation|ann|annotation|lab|l|m|manual\d?"
    r"|gt(fine|coarse)_label(train)?ids)$"
)
_PHOTO_SUFFIXES = ".jpg", ".jpeg", ".webp", ".tif", ".tiff"
_IMAGE_ENDING = re.compile(r"(_leftimg8bit|_sat|_training|_test)$")


def looks_like_labels(name: str) -> bool:
    """Whether a file's name or folder says that it holds labels."""
    by_name = _OTHER.search(name) or _MASK_ENDING.search(stem(name))
    return bool(by_name) or _holds_masks(posixpath.dirname(name))


def find_pairs(folder: Folder) -> dict[str, list[str]]:
    """The images that each mask could belong to: one, if all is well. Empty if no mask has any."""
    if folder.options.images and folder.options.masks:
        return pair_by_globs(folder, folder.options.images, folder.options.masks)
    names = [name for name in folder.images if not _OTHER.search(name)]
    # A word in a folder above everything, such as `road_segmentation`, says nothing.
    common = len(posixpath.commonpath(names or [""]))
    in_mask_folder = {name: _holds_masks(posixpath.dirname(name)[common:]) for name in names}
    stems = {(posixpath.dirname(name), own) for name in names for own in _image_stems(name)}
    endings = {
        name
        for name in names
        if (base := _MASK_ENDING.sub("", stem(name))) != stem(name)
        and (posixpath.dirname(name), base) in stems
    }
    homes = set(map(posixpath.dirname, endings))
    masks = {
        name
        for name in names
        if name in endings or (in_mask_folder[name] and posixpath.dirname(name) not in homes)
    }
    by_stem: dict[tuple[str, tuple[str, ...] | None], list[str]] = defaultdict(list)
    by_words = defaultdict(list)
    for name in names:
        if name not in masks:
            for key in product(_image_stems(name), (_place(posixpath.dirname(name)), None)):
                by_stem[key].append(name)
            by_words[_plain(stem(name)), _place(posixpath.dirname(name))].append(name)

    chosen, pairs = folder.selected(sorted(masks)), {}
    # A script adds these to Cityscapes. Our predictions are labels only if the user says so.
    unwanted = {
        name.replace("_labelIds.", "_labelTrainIds.") for name in chosen if "_labelIds." in name
    }
    unwanted |= set() if folder.options.annotations else folder.signed(chosen)
    for mask in (name for name in chosen if name not in unwanted):
        place, own = _place(posixpath.dirname(mask)), stem(mask)
        bases = own, _MASK_ENDING.sub("", own), stem(own)  # the last for `a.jpg.png`
        tries = (
            *(by_stem.get((base, place)) for base in bases[:2]),
            by_words.get((_plain(own), place)),
            *([n for n in by_stem.get((base, None), ()) if _may_pair(n, mask)] for base in bases),
        )
        pairs[mask] = next(filter(None, tries), [])
    if not any(pairs.values()):
        pairs = {mask: _owner(mask, by_stem) for mask in pairs}
    if not any(pairs.values()):
        pairs = _beside_photos(folder)
    return pairs if any(pairs.values()) else {}


def _beside_photos(folder: Folder) -> dict[str, list[str]]:
    """`x.png` beside `x.jpg`, unless it is the same picture in another format."""
    pairs = {
        mask: photos
        for mask in folder.selected(folder.having(".png", ".gif", ".bmp"))
        if (photos := [n for n in folder.namesakes(mask) if suffix(n) in _PHOTO_SUFFIXES])
    }
    with suppress(UserError):
        for mask in list(pairs)[:1]:
            if len((scan := scan_mask(folder.root / mask)).counts) > 256 or (
                len(scan.counts) > 64 and max(scan.counts.values()) < sum(scan.counts.values()) / 4
            ):
                return {}
    return pairs


def _owner(mask: str, by_stem: dict[tuple[str, tuple[str, ...] | None], list[str]]) -> list[str]:
    """The image of one object's file: named as a folder above it, or as it less its number."""
    names = re.sub(r"[-_. ]\d+$", "", stem(mask)), *reversed(fold(mask).split("/")[:-1])
    found = ([n for n in by_stem.get((name, None), ()) if _may_pair(n, mask)] for name in names)
    return next(filter(None, found), [])


def read_masks(folder: Folder, pairs: dict[str, list[str]]) -> DatasetInfo:
    masks_of = _by_image(folder, pairs)
    splits = split_by_folder(folder, masks_of)
    samples: dict[str, list[Sample]] = {split: [] for split in splits.values()}
    scans: dict[str, MaskScan] = {}
    folder.accounted.update(masks_of, *masks_of.values())
    readable, usable = [], []
    for image in splits:
        try:
            for mask in masks_of[image]:
                scans[mask] = scan_mask(folder.root / mask)
        except UserError as error:
            folder.leave_unreadable(mask, error)
            continue
        if info := folder.probe(image):
            readable.append((image, info, scans[mask].size))
    for (image, info, size), frame in zip(readable, find_frames(folder, readable), strict=True):
        mask = masks_of[image][-1]
        if not frame or any(scans[other].size != size for other in masks_of[image]):
            folder.leave_out(RESIZED, image, f"(mask {mask}) {misfit(info, size)}")
            continue
        if frame.source != size:
            raise UserError(f"{mask} must cover {image}: pass --size-mismatch scale, not keep.")
        samples[splits[image]].append(sample := Sample.of(folder.root / image, info))
        usable.append((sample, masks_of[image], frame.orientation))
    scans = {mask: scans[mask] for _, masks, _ in usable for mask in masks}
    refuse_if_mostly_resized(folder, len(usable))
    if not scans:
        raise UserError(f"No image and mask can be used. {' '.join(folder.problems)}")

    are_objects = holds_objects(folder, [masks for _, masks, _ in usable], scans)
    description = (describe_objects if are_objects else _describe_classes)(folder, usable, scans)
    if len(samples) > 1 and not any(sample.labels for sample in samples.get("test", ())):
        samples.pop("test", None)  # benchmarks keep those labels to themselves
    description.splits = samples
    return description


def _describe_classes(
    folder: Folder, samples: list[tuple[Sample, list[str], int]], scans: dict[str, MaskScan]
) -> DatasetInfo:
    description, coding = describe_classes(folder, scans)
    for sample, (mask,), orientation in samples:
        sample.mask_path, sample.mask_orientation = folder.root / mask, orientation
        sample.coding = coding
        pixels: Counter[int] = Counter()
        for code, count in coded_counts(scans[mask], coding.by_colour).items():
            pixels[coding.labels[code]] += count
        is_scaled = pixels.total() != sample.width * sample.height
        del pixels[IGNORE]
        sample.pixels = description.count_pixels(sample) if is_scaled else dict(pixels)
        if not sample.pixels:
            folder.report("Masks with no labelled pixel", mask)
    return description


def _by_image(folder: Folder, pairs: dict[str, list[str]]) -> dict[str, list[str]]:
    """The masks of each image, in the order of the images. Several must lie in one folder."""
    masks_of: dict[str, list[str]] = defaultdict(list)
    roles = {role_of(mask) for mask, images in pairs.items() if images}
    for mask, images in pairs.items():
        if not images:
            folder.leave_out("Masks with no image", mask, labelled=role_of(mask) in roles)
            continue
        if len(images) > 1:
            raise UserError(f"{mask} could be the mask of {some(images)}. Move the others away.")
        masks_of[images[0]].append(mask)
        other = masks_of[images[0]][0]
        is_apart = posixpath.dirname(other) != posixpath.dirname(mask)
        if other != mask and (is_apart or stem(images[0]) in (stem(other), stem(mask))):
            raise UserError(
                f"{images[0]} has two masks, {other} and {mask}. Choose with --annotations FOLDER."
            )
    return dict(sorted(masks_of.items()))


def _image_stems(name: str) -> set[str]:
    return {stem(name), _IMAGE_ENDING.sub("", stem(name))}


@lru_cache(maxsize=4096)
def _holds_masks(directory: str) -> bool:
    """Told by the innermost folder whose name speaks of images or masks."""
    for part in reversed(directory.split("/")):
        own = set(words(part))
        if own & _IMAGE_WORDS and not own & {"mask", "masks", "label", "labels", "gt"}:
            return False
        if own & _MASK_WORDS:
            return True
    return False


def _plain(name: str) -> tuple[str, ...]:
    """The words of a name that do not say whether it is an image or a mask."""
    own = (SPLIT_WORDS.get(word, word) for word in words(name))
    return tuple(
        w for w in own if w not in _MASK_WORDS and w not in _IMAGE_WORDS and w not in _FILLER
    )


@lru_cache(maxsize=4096)
def _place(directory: str) -> tuple[str, ...]:
    """What an image's folder and its mask's have in common: `images/val` and `val_masks` agree."""
    return tuple(sorted(_plain(directory)))


def _may_pair(image: str, mask: str) -> bool:
    """Whether two files do not lie in different splits or scenes."""
    first, second = (set(_place(posixpath.dirname(name))) for name in (image, mask))
    tells = {word for word in first | second if word in SPLIT_WORDS or word.isdigit()}
    return not (tells & (first - second) and tells & (second - first))
