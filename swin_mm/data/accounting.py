"""Whatever looks like an image or a label is used, or named with the reason why it is not."""

from swin_mm.data.folder import Folder, stem, words
from swin_mm.data.formats.mask_folders import looks_like_labels
from swin_mm.data.images import IMAGE_SUFFIXES, PICTURE_SUFFIXES
from swin_mm.data.info import DatasetInfo

MAX_LOST = 0.1
_LABEL_SUFFIXES = ".txt", ".json", ".geojson", ".xml", ".csv", ".npy", ".npz", ".mat", ".roi"
_NOTES = {"readme", "license", "licence"}


def name_unused_files(folder: Folder) -> None:
    for name in folder.files:
        if name not in folder.accounted and (reason := _reason(folder, name)):
            folder.report(reason, name)


def _reason(folder: Folder, name: str) -> str | None:
    ending = name.lower().endswith
    is_picture = ending(PICTURE_SUFFIXES)
    if is_picture and not ending(tuple(IMAGE_SUFFIXES)):
        return "Pictures in a format that is not read"
    if is_picture and not looks_like_labels(name):
        return "Images with no labels, left out"
    labels = ending(_LABEL_SUFFIXES) and (stem(name) in folder.by_stem or looks_like_labels(name))
    if not (is_picture or labels) or _NOTES.intersection(words(stem(name))):
        return None
    if not folder.selected([name]):
        return "Labels left out by --annotations"
    return "Labels in another form than the one read (see --format)"


def excess_loss(folder: Folder, description: DatasetInfo) -> str | None:
    """Why the data should not be used, if faults cost too many of its labelled images."""
    total = len(folder.lost) + sum(bool(s.instances or s.mask_path) for s in description.samples)
    limit = MAX_LOST if folder.options.max_lost is None else folder.options.max_lost
    if len(folder.lost) <= limit * total:
        return None
    causes = ". ".join(map(folder.line, dict.fromkeys(folder.lost.values())))
    return (
        f"{len(folder.lost):,} of the {total:,} labelled images cannot be used. {causes}. "
        "Mend those files, or pass --max-lost 1 to go on without them."
    )
