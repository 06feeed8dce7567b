"""Bin means, masses and z scores, and the correlations between maps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats

from capprov.files.database import connect
from capprov.messages import CapprovError
from capprov.schemas import Row
from capprov.study.taxonomy import Taxonomy

Array = NDArray[Any]
AXES = ("topic", "format")
FEWEST_BINS = 3
"""A correlation needs this many, since two points always correlate perfectly."""


def nullable(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def standardize(values: Array) -> Array:
    """z along the last axis, unweighted and with ddof 1. NaN stays NaN, and a map with no variation is all NaN."""
    filled = np.isfinite(values)
    count = filled.sum(-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.where(filled, values, 0).sum(-1, keepdims=True) / count
        spread = np.sqrt((np.where(filled, values - mean, 0) ** 2).sum(-1, keepdims=True) / (count - 1))
        # Equal values leave rounding error as their spread, which must not be blown up to unit size.
        return np.where(spread > 1e-12 * np.abs(mean), (values - mean) / spread, np.nan)


@dataclass(frozen=True)
class Bins:
    """The topic, format and id of each position of a map."""

    topics: Array
    formats: Array
    ids: Array

    @classmethod
    def of(cls, taxonomy: Taxonomy) -> "Bins":
        topics, formats = np.array(taxonomy.bins, dtype=object).T
        return cls(topics, formats, np.arange(1, taxonomy.size + 1))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, chosen: Array) -> "Bins":
        return Bins(self.topics[chosen], self.formats[chosen], self.ids[chosen])

    def row(self, position: int) -> Row:
        return {"topic": self.topics[position], "format": self.formats[position], "bin_id": int(self.ids[position])}

    def rows(self, columns: Mapping[str, Array], **constants: Any) -> list[Row]:
        """One row of a table for each bin, with its labels and its value in each column."""
        return [{**constants, **self.row(at), **values_at(columns, at)} for at in range(len(self))]

    def members(self, axis: str) -> tuple[list[str], sparse.csr_array]:
        """The labels of an axis that occur, and which bins [bins, labels] each has."""
        labels = self.topics if axis == "topic" else self.formats
        positions = {label: at for at, label in enumerate(dict.fromkeys(labels))}
        return list(positions), membership(np.array([positions[label] for label in labels], int))

    def marginals(self, fewest: int = 2) -> Iterator[tuple[str, list[str], sparse.csr_array]]:
        """Each axis that has at least `fewest` labels, with what `members` gives for it."""
        return ((axis, *found) for axis in AXES if len((found := self.members(axis))[0]) >= fewest)


def membership(groups: Array) -> sparse.csr_array:
    """[bins, groups] of 0 and 1, from each bin's group. It is sparse, since there can be as many groups as bins."""
    count = len(groups)
    return sparse.csr_array((np.ones(count), (np.arange(count), groups)), (count, groups.max(initial=-1) + 1))


def aggregate_scores(files: Sequence[Path], bins: int) -> dict[str, Array]:
    """Each benchmark's totals [3, bins]: the count, the sum and the absolute sum of each bin's scores."""
    with connect({"scores": files}) as db:
        query = "SELECT benchmark, bin_id, count(*), sum(score), sum(abs(score)) FROM scores GROUP BY ALL"
        groups = db.sql(query).fetchall()
    totals = {name: np.zeros((3, bins)) for name in {group[0] for group in groups}}
    for name, bin_id, *sums in groups:
        totals[name][:, bin_id - 1] = sums
    return totals


def map_columns(name: str, totals: Array, bins: Bins, corpus_counts: Array) -> dict[str, Array]:
    """The paper's columns of `bin_matrices`. `corpus_counts` holds the corpus's documents in each bin."""
    counts, (signed, absolute) = totals[0], np.where(totals[0] > 0, totals[1:], np.nan)
    if broken := bins[(counts > 0) & ~np.isfinite(signed)]:
        raise CapprovError(f"{name} has a score that is not finite in {broken.topics[0]} x {broken.formats[0]}")
    means = signed / counts.clip(1)
    return {
        "doc_count": counts.astype(int),
        "mean_score": means,
        "zscore": standardize(means),
        "signed_mass": signed,
        "absolute_mass": absolute,
        "natural_mass": means * corpus_counts / corpus_counts.sum(),
    }


def values_at(columns: Mapping[str, Array], position: int) -> Row:
    """Each column's value at one position, as a Python number, or as None if it is not finite."""
    found = {name: values[position].item() for name, values in columns.items()}
    return {name: value if math.isfinite(value) else None for name, value in found.items()}


def pearson(first: Array, second: Array) -> Array:
    """Pearson's r along the last axis, over the bins that both fill. It is NaN where it is undefined."""
    both = np.isfinite(first) & np.isfinite(second)
    count = both.sum(-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        x, y = (np.where(both, values, 0) for values in (first, second))
        x, y = (both * (values - values.sum(-1, keepdims=True) / count) for values in (x, y))
        r = (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
    return np.where(count[..., 0] >= FEWEST_BINS, np.clip(r, -1, 1), np.nan)


def spearman(first: Array, second: Array) -> Array:
    """Spearman's rank correlation, with the conventions of `pearson`."""
    both = np.isfinite(first) & np.isfinite(second)
    return pearson(
        *(stats.rankdata(np.where(both, side, np.nan), axis=-1, nan_policy="omit") for side in (first, second))
    )
