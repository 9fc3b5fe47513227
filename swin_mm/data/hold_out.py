"""A validation split for data that has none, and the record by which a run keeps its own."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from operator import not_
from pathlib import Path

import numpy as np

from swin_mm.data.folder import stem
from swin_mm.data.info import DatasetInfo, Sample
from swin_mm.files import digest, file_digest

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 2000
REGIONS = "regions"  # in a record, the images that lie partly in each split
# And those that the runs which it continues trained on, and last validated on.
SEEN, UNSEEN = "trained earlier", "validated earlier"
_SMALLEST_REGION = 64
_PLACE = "@"  # marks the digest of a path
_RUNS = 5  # into which a group that holds most of the images is cut

type Groups = list[list[Sample]]
type Halves = tuple[list[Sample], list[Sample]]  # training and validation samples


@dataclass(frozen=True)
class SplitRecord:
    """The images of a run's splits, as digests of their content and of their paths."""

    splits: Mapping[str, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, splits: Mapping[str, Iterable[Path]]) -> SplitRecord:
        with ThreadPoolExecutor(4) as pool:
            digests = {name: [*pool.map(_digests, paths)] for name, paths in splits.items()}
        return cls({name: frozenset().union(*pairs) for name, pairs in digests.items()})

    @classmethod
    def parse(cls, stored: Mapping[str, str]) -> SplitRecord:
        return cls({name: frozenset(text.split()) for name, text in stored.items()})

    def to_text(self) -> dict[str, str]:
        return {name: " ".join(sorted(digests)) for name, digests in self.splits.items()}

    def holds(self, split: str, path: Path) -> bool:
        """By the file's content or else, since it may have been edited, by its path."""
        if not self.splits:
            return False
        content, place = _digests(path)
        known = any(content in digests for digests in self.splits.values())
        return (content if known else place) in self.splits.get(split, ())

    def continued(self) -> SplitRecord:
        """The record from which a further run starts, before it has splits of its own."""
        train, val, cut = (self.splits.get(key, frozenset()) for key in ("train", "val", REGIONS))
        return SplitRecord({SEEN: train, UNSEEN: val, REGIONS: cut})

    @property
    def is_settled(self) -> bool:
        return SEEN not in self.splits or "train" in self.splits

    def bars(self, sample: Sample) -> bool:
        """Whether a sample must not validate."""
        return sample.is_predicted or (SEEN in self.splits and self.holds(SEEN, sample.path))

    def is_split_by_region(self, path: Path) -> bool:
        return REGIONS in self.splits and self.holds(REGIONS, path)

    def is_within(self, paths: Iterable[Path]) -> bool:
        """Whether it has images, and all are among `paths` with the content that they had."""
        found = set(map(file_digest, paths)) if self.splits else set()
        contents = {x for digests in self.splits.values() for x in digests if x[0] != _PLACE}
        return bool(contents) and contents <= found

    def divide(self, samples: list[Sample]) -> Halves:
        """The run's own two splits. Of other data, all that it did not train on is held out."""
        trained, validated = (
            [self.holds(split, sample.path) for sample in samples] for split in ("train", "val")
        )
        if not (any(trained) and any(validated)):
            validated = [not seen for seen in trained]
        validated = [
            held and not s.is_predicted for s, held in zip(samples, validated, strict=True)
        ]
        marked = list(zip(samples, trained, validated, strict=True))
        return [s for s, seen, held in marked if seen or not held], [s for s, _, v in marked if v]


def _digests(path: Path) -> tuple[str, str]:
    return file_digest(path), _PLACE + digest(os.fsencode(path))


def source_name(sample: Sample) -> str:
    """A file's stem, without the mark that Roboflow gives each augmented copy."""
    return re.sub(r"_[a-z]+\.rf\.[0-9a-f]+$", "", stem(sample.path.name))


def hold_out(samples: list[Sample], say: Callable[[str], None], record: SplitRecord) -> Halves:
    """All but about a fifth of the samples, and that fifth, with near-copies on one side.

    What a continued run validated on is held out again, with a fifth of what is new.
    """
    from swin_mm.data import copies  # loads scipy

    barred = {id(sample) for sample in samples if record.bars(sample)}
    if len(barred) == len(samples):
        return samples, []
    ordered = sorted(samples, key=lambda sample: copies.natural_order(sample.path))
    pairs, likeness = copies.compare_candidates([sample.path for sample in ordered])
    certain = _known_copies(ordered)
    same_shot = likeness >= np.where(
        np.ptp(pairs, axis=1) == 1, copies.NEXT_FRAME, copies.SAME_SHOT
    )
    # From the widest sense of "copy" to the narrowest, and to none.
    senses = [[*pairs[alike], *certain] for alike in (same_shot, likeness >= copies.SAME_PICTURE)]
    senses += [certain, []]
    widest, *narrower = (_components(len(ordered), links) for links in senses)
    if np.bincount(widest).max() > len(ordered) / 2 >= 1:
        members = np.flatnonzero(widest == np.bincount(widest).argmax())
        say(
            f"{len(members):,} of the {len(ordered):,} images are near-copies of each other, as "
            "from one camera, so they are split into contiguous runs by name."
        )
        twins = next(x[members] for x in narrower if np.bincount(x).max() <= len(ordered) / 2)
        _, first, own = np.unique(twins, return_index=True, return_inverse=True)
        rank = first.argsort().argsort()  # of each set of twins, by its first name
        widest[members] = len(ordered) + rank[own] * _RUNS // len(first)

    groups: dict[int, list[Sample]] = defaultdict(list)
    for group, sample in zip(widest.tolist(), ordered, strict=True):
        groups[group].append(sample)
    free = [group for group in groups.values() if barred.isdisjoint(map(id, group))]
    earlier = [any(record.holds(UNSEEN, sample.path) for sample in group) for group in free]
    held = {id(sample) for group in compress(free, earlier) for sample in group}
    new = list(compress(free, map(not_, earlier)))
    if pool := [sample for group in new for sample in group]:
        wanted = _wanted(pool)
        new.sort(key=lambda group: (max(len(group), wanted), _rank(source_name(group[0]))))
        train, val = _choose(pool, new, lambda held, size: not held or held + size / 2 < wanted)
        if train is val and len(pool) == len(samples):
            return samples, samples
        if train is not val or not held:  # too few to divide: others train, so these validate
            held.update(map(id, val))
    return [s for s in samples if id(s) not in held], [s for s in samples if id(s) in held]


@lru_cache(maxsize=1)
def near_copies(first: tuple[Path, ...], second: tuple[Path, ...], _version: int) -> set[Path]:
    """Those of `first` that have a near-copy in `second`."""
    from swin_mm.data import copies

    paths, own = sorted({*first, *second}, key=copies.natural_order), set(first)
    pairs, likeness = copies.compare_candidates(paths)
    alike = ({paths[i], paths[j]} for i, j in pairs[likeness >= copies.SAME_SHOT])
    return {path for pair in alike if not pair <= own for path in pair & own}


def hold_out_region(data: DatasetInfo) -> Halves | None:
    """Cut the one labelled image across its longer side, if both parts then have labels."""
    labelled = [sample for sample in data.splits["train"] if sample.labels]
    if len(labelled) != 1:
        return None
    whole, axis = labelled[0], int(labelled[0].height > labelled[0].width)
    window = [0, 0, whole.width, whole.height]
    length, centres = window[axis + 2], [sum(one.box[axis::2]) / 2 for one in whole.objects]
    at = round(np.quantile(centres or [0, length], 1 - HELD_OUT_SHARE))
    if not _SMALLEST_REGION <= at <= length - _SMALLEST_REGION:
        return None
    first, second = window.copy(), window.copy()
    first[axis + 2] = second[axis] = at
    parts = [whole.cut(tuple(part)) for part in (first, second)]  # type: ignore[arg-type]
    for part in parts:
        part.pixels = data.count_pixels(part) if part.mask_path else {}
    others = [sample for sample in data.splits["train"] if sample is not whole]
    return ([parts[0], *others], parts[1:]) if all(part.labels for part in parts) else None


def hold_out_by_name(samples: list[Sample]) -> Halves:
    """The split of a run whose checkpoint holds no `SplitRecord`."""
    groups: dict[str, list[Sample]] = defaultdict(list)
    first_copy: dict[int, str] = {}
    for sample in sorted(samples, key=source_name):
        groups[first_copy.setdefault(sample.fingerprint, source_name(sample))].append(sample)
    ranked = [groups[name] for name in sorted(groups, key=_rank)]
    if len(ranked) < 2:
        ranked = [[sample] for sample in samples]
    return _choose(samples, ranked, lambda held, _: held < _wanted(samples))


def _known_copies(samples: list[Sample]) -> list[tuple[int, int]]:
    """Pairs of equal files, and of Roboflow's augmented copies."""
    fingerprints, pairs = Counter(sample.fingerprint for sample in samples), []
    first: dict[tuple[str, str], int] = {}
    for i, sample in enumerate(samples):
        keys = [("source", source_name(sample))] * (".rf." in sample.path.name)
        if fingerprints[sample.fingerprint] > 1:
            keys.append(("content", file_digest(sample.path)))
        pairs += [(first.setdefault(key, i), i) for key in keys]
    return pairs


def _components(count: int, links: list) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    ends = np.array(links, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def _wanted(samples: list[Sample]) -> int:
    return min(max(round(len(samples) * HELD_OUT_SHARE), 1), MOST_HELD_OUT)


def _rank(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(name)).digest()


def _choose(samples: list[Sample], ranked: Groups, has_room: Callable[[int, int], bool]) -> Halves:
    """Hold out whole groups, in order, while every class keeps a training image if it can.

    With a single labelled group, both halves are all of the samples.
    """
    labels = [set().union(*(sample.labels for sample in group)) for group in ranked]
    left = Counter(label for group in labels for label in group)
    # Something to score comes first: a small split could otherwise hold only empty images.
    first = next((i for i, own in enumerate(labels) if own and min(left[x] for x in own) > 1), None)
    if first is None:  # every labelled image is the only example of some class
        labelled = [i for i, own in enumerate(labels) if own]
        if len(labelled) < 2:
            return samples, samples
        first = labelled[0]
        left.update(labels[first])
    held: set[int] = set()
    for i in dict.fromkeys([first, *range(len(ranked))]):
        fits = has_room(len(held), len(ranked[i])) and len(held) + len(ranked[i]) < len(samples)
        if fits and all(left[label] > 1 for label in labels[i]):
            left.subtract(labels[i])
            held.update(map(id, ranked[i]))
    return [s for s in samples if id(s) not in held], [s for s in samples if id(s) in held]
