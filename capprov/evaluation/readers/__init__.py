"""Reads a benchmark's items from its files, from the Hub, or from another harness's logs."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from capprov.evaluation.items import Item, ItemSet
from capprov.evaluation.readers.catalog import read_catalogued
from capprov.evaluation.readers.harnesses import read_lm_eval, read_olmes
from capprov.evaluation.readers.sources import MOST_ROWS
from capprov.files.records.fields import spelling
from capprov.messages import CapprovError, suggest
from capprov.study.benchmarks import BenchmarkSettings


def mask(items: Sequence[Item], include: Sequence[str], exclude: Sequence[str]) -> tuple[Item, ...]:
    """The items of the chosen subsets. A pattern that matches no subset is taken for a typing mistake."""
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


def read_items(settings: BenchmarkSettings) -> ItemSet:
    """The items that pass the subset masks and the `limit`, in the order of their files."""
    if settings.kind == "olmes":
        data = read_olmes(settings.path or "")
    elif settings.kind == "lm_eval":
        data = read_lm_eval(settings.path or "")
    else:
        data = read_catalogued(settings)
    source = settings.path or settings.dataset or settings.kind
    if not data.items:
        raise CapprovError(f"{source}: it holds no items")
    if len(data.items) > MOST_ROWS:  # a row can give several, and an import can have many files
        raise CapprovError(f"{source}: it has {len(data.items):,} items, and the most is {MOST_ROWS:,}")
    items = mask(data.items, settings.include, settings.exclude)
    return replace(data, items=draw(items, settings.limit, settings.seed, data.protocol.macro))
