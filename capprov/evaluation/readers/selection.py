"""Choosing which of a benchmark's items a study uses."""

import random
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from capprov.evaluation.items import Item
from capprov.files.records.fields import spelling
from capprov.messages import CapprovError, suggest


def mask(items: Sequence[Item], include: Sequence[str], exclude: Sequence[str]) -> tuple[Item, ...]:
    """A pattern that matches no subset is taken for a typing mistake."""
    subsets = sorted({item.subset for item in items})

    def matches(patterns: Sequence[str], key: str) -> set[str]:
        found: set[str] = set()
        for pattern in patterns:
            own = {s for s in subsets if s == pattern or fnmatchcase(spelling(s), spelling(pattern))}
            if not own:
                hint = (
                    suggest(pattern, subsets) if any(subsets) else "It has none: name their column in columns.subset."
                )
                raise CapprovError(f"{key}: no subset matches {pattern!r}. {hint}")
            found |= own
        return found

    kept = (matches(include, "include") if include else set(subsets)) - matches(exclude, "exclude")
    if not kept:
        raise CapprovError("include and exclude leave no subset")
    return tuple(item for item in items if item.subset in kept)


def draw(items: Sequence[Item], limit: int | None, seed: int, macro: bool) -> tuple[Item, ...]:
    """A stratified draw. With one subset it picks the same items as OLMES does under the same seed.

    Each subset gets one item before any gets two. After that they get equal shares if they count equally in the
    accuracy (`macro`), and otherwise shares in proportion to their size.
    """
    if limit is None or limit >= len(items):
        return tuple(items)
    positions: dict[str, list[int]] = {}
    for position, item in enumerate(items):
        positions.setdefault(item.subset, []).append(position)
    order = random.Random(seed).sample(sorted(positions), len(positions))
    turns = [
        (taken / (1 if macro else len(positions[subset])), rank, subset)
        for rank, subset in enumerate(order)
        for taken in range(len(positions[subset]))
    ]
    quotas = Counter(subset for _, _, subset in sorted(turns)[:limit])
    rng = random.Random(seed)
    return tuple(items[i] for i in sorted(i for subset in order for i in rng.sample(positions[subset], quotas[subset])))
