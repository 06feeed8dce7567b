"""How often to write each record, so that a part of the corpus gives the tokens that a mixture wants of it.

A part's records come in a seeded order, as an array of their sizes. All are written once before any is written twice.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SPARE_RECORDS = 16
"""How many to have beyond a part's tokens, so that some are likely to fit what is left of them."""
_COARSE_SHARE, _COARSE_RATIO = 0.01, 10


def sure_to_fit(sizes: NDArray, wanted: float) -> int:
    """A part's tokens, less those of a few records that are far longer than the rest, and may not fit."""
    return int(sizes[sizes <= _longest_usual(sizes, wanted)].sum())


def _longest_usual(sizes: NDArray, tokens: float) -> float:
    return max(_COARSE_SHARE * tokens, _COARSE_RATIO * np.median(sizes)) if len(sizes) else 0


def cut_to_fit(sizes: NDArray, tokens: int) -> tuple[NDArray, NDArray]:
    """Positions of records, and the tokens to take of each. Only the last is cut."""
    if not (tokens and len(sizes)):
        return np.zeros(0, int), np.zeros(0, int)
    positions = np.tile(np.arange(len(sizes)), -(-tokens // sizes.sum()))
    taken = np.minimum(sizes[positions], tokens - (sizes[positions].cumsum() - sizes[positions]))
    return positions[taken > 0], taken[taken > 0]


def reachable(parts: Sequence[NDArray], wanted: NDArray, most: NDArray) -> NDArray:
    """Tokens that whole records can give. What a part of huge records must miss, the others make up in proportion."""
    targets, coarse = wanted.astype(float), np.zeros(len(parts), bool)
    huge = _longest_usual(np.concatenate(parts), wanted.sum())
    for at, sizes in enumerate(parts):
        copies, gap, next_size = _fitted(sizes, wanted[at])
        if len(sizes) and next_size > huge:
            is_nearer = 2 * gap > next_size and copies @ sizes + next_size <= min(most[at], wanted.sum())
            coarse[at], targets[at] = True, copies @ sizes + is_nearer * next_size
    while (free := ~coarse & (targets > 0)).any():
        targets[free] *= max(wanted.sum() - targets[~free].sum(), 0) / targets[free].sum()
        if not (over := free & (targets > most + 0.5)).any():
            break
        targets[over], coarse[over] = most[over], True
    return targets


def whole_records(parts: Sequence[NDArray], targets: NDArray, most: NDArray) -> list[NDArray]:
    """For each part, positions of records. It comes within one record of its target, and never passes `most`.

    What one part falls short by is owed to the next, so that many small parts still add up to their share.
    """
    chosen, owed = [], 0.0
    for sizes, target, limit in zip(parts, targets, most, strict=True):
        copies, gap, next_size = _fitted(sizes, target)
        owed += gap
        if len(sizes) and gap >= 1 and 2 * owed > next_size and copies @ sizes + next_size <= limit + 0.5:
            copies[np.flatnonzero((copies == copies.min()) & (sizes == next_size))[0]] += 1
            owed -= next_size
        chosen.append(np.repeat(np.arange(len(sizes)), copies))
    return chosen


def _fitted(sizes: NDArray, tokens: float) -> tuple[NDArray, float, int]:
    """Copies of each record that do not pass `tokens`, what they leave, and the smallest size that is due next."""
    if not len(sizes):
        return np.zeros(0, int), 0, 0
    passes, gap = divmod(round(tokens), sizes.sum())
    is_due = np.ones(len(sizes), bool)
    while len(fitting := np.flatnonzero(is_due & (sizes <= gap))):  # a record that does not fit is passed over
        taken = fitting[sizes[fitting].cumsum() <= gap]
        is_due[taken], gap = False, gap - sizes[taken].sum()
    return passes + ~is_due, gap, sizes[is_due].min()
