"""Whether two sides computed the same thing. Each check returns its verdict and the evidence."""

import numpy as np

Output = dict[str, np.ndarray]


def values(ours: Output, theirs: Output, tolerance: float) -> tuple[bool, str]:
    """The worst difference in any array, relative to that array's largest value."""
    error = np.max([abs(ours[key] - theirs[key]).max() / abs(theirs[key]).max() for key in theirs])
    return bool(error <= tolerance), f"{', '.join(theirs)} within {error:.0e}"


def identical(ours: Output, theirs: Output, _: float) -> tuple[bool, str]:
    same, evidence = values(ours, theirs, 0)
    return same, "identical" if same else evidence


def detections(ours: Output, theirs: Output, tolerance: float) -> tuple[bool, str]:
    """Rounding can tip a near tie in NMS or at the cut-off, so one in twenty may have no twin."""
    count, matched = max(len(ours["boxes"]), len(theirs["boxes"])), 0
    for i, box in enumerate(theirs["boxes"]):
        twins = ours["labels"] == theirs["labels"][i]
        twins &= abs(ours["boxes"] - box).max(1) <= tolerance * theirs["boxes"].max()
        twins &= abs(ours["scores"] - theirs["scores"][i]) <= tolerance * theirs["scores"].max()
        mask = theirs["masks"][i]
        allowed = 1 + 10 * tolerance * mask.sum()
        matched += any((twin != mask).sum() <= allowed for twin in ours["masks"][twins])
    return matched >= 0.95 * count > 0, f"{matched} of {count} detections within {tolerance:.0e}"
