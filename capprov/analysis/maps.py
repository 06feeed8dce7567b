"""Bin means, masses and z scores, and the correlations between maps."""

import math
from collections.abc import Mapping, Sequence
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
        """A table's row for each bin."""
        return [{**constants, **self.row(at), **values_at(columns, at)} for at in range(len(self))]

    def members(self, axis: str) -> tuple[list[str], sparse.csr_array]:
        """The labels of an axis that occur, and which bins [bins, labels] each has."""
        labels = self.topics if axis == "topic" else self.formats
        positions = {label: at for at, label in enumerate(dict.fromkeys(labels))}
        return list(positions), membership(np.array([positions[label] for label in labels], int))


def membership(groups: Array) -> sparse.csr_array:
    """[bins, groups] of 0 and 1, from each bin's group. It is sparse, since there can be as many groups as bins."""
    count = len(groups)
    return sparse.csr_array((np.ones(count), (np.arange(count), groups)), (count, groups.max(initial=-1) + 1))


@dataclass(frozen=True)
class BinTotals:
    """Sums over each bin's documents, in bin_id order."""

    counts: Array
    signed: Array
    absolute: Array | None = None

    @property
    def means(self) -> Array:
        return np.where(self.counts > 0, self.signed / np.maximum(self.counts, 1), np.nan)


def aggregate_scores(files: Sequence[Path], bins: int) -> dict[str, BinTotals]:
    """Each benchmark's totals, from Parquet files with doc_id, benchmark, bin_id and score. Works out of core."""
    if missing := [str(file) for file in files if not Path(file).is_file()]:
        raise CapprovError(f"score files are missing: {', '.join(missing)}")
    with connect({"scores": files}) as db:
        groups = db.sql(
            "SELECT benchmark, bin_id, count(*), count(score), sum(score), sum(abs(score)) FROM scores GROUP BY ALL"
        ).fetchall()
        if any(scored < rows or not math.isfinite(absolute) for _, _, rows, scored, _, absolute in groups):
            broken = db.sql(
                "SELECT doc_id, benchmark, score FROM scores WHERE isfinite(score) IS NOT TRUE ORDER BY ALL LIMIT 10"
            ).fetchall()
            named = ", ".join(f"{doc!r} on {benchmark} ({score})" for doc, benchmark, score in broken)
            raise CapprovError(f"some scores are not finite, the first of them: {named}")
    sums: dict[str, Array] = {name: np.zeros((3, bins)) for name in sorted({group[0] for group in groups})}
    for name, bin_id, rows, _, signed, absolute in groups:
        if bin_id is None or not 1 <= bin_id <= bins:
            raise CapprovError(f"{name} has scores in bin {bin_id}, but the taxonomy's bins are 1 to {bins}")
        sums[name][:, bin_id - 1] = rows, signed, absolute
    return {name: BinTotals(counts.astype(int), signed, absolute) for name, (counts, signed, absolute) in sums.items()}


def bin_matrix_rows(totals: Mapping[str, BinTotals], bins: Bins, corpus_counts: Array) -> list[Row]:
    """The paper's columns of `bin_matrices`. `corpus_counts` holds the corpus's documents in each bin."""
    rows = []
    for name, total in totals.items():
        filled, means = total.counts > 0, total.means
        if not np.isfinite(means[filled]).all():
            broken = bins[filled & ~np.isfinite(means)]
            raise CapprovError(f"{name} has a score that is not finite in {broken.topics[0]} x {broken.formats[0]}")
        columns = {
            "doc_count": total.counts,
            "mean_score": means,
            "zscore": standardize(means),
            "signed_mass": np.where(filled, total.signed, np.nan),
            "absolute_mass": np.where(filled, np.nan if total.absolute is None else total.absolute, np.nan),
            "natural_mass": means * corpus_counts / corpus_counts.sum(),
        }
        rows += bins.rows(columns, benchmark=name)
    return rows


def values_at(columns: Mapping[str, Array], position: int) -> Row:
    """Counts stay whole, and a value that is not finite becomes None."""
    found = {name: values[position].item() for name, values in columns.items()}
    return {name: value if math.isfinite(value) else None for name, value in found.items()}


FEWEST_BINS = 3
"""Two points always correlate perfectly."""


def pearson(first: Array, second: Array) -> Array:
    """Along the last axis, with broadcasting. NaN where it is undefined."""
    both = np.isfinite(first) & np.isfinite(second)
    count = both.sum(-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        x, y = (np.where(both, values, 0) for values in (first, second))
        x, y = (both * (values - values.sum(-1, keepdims=True) / count) for values in (x, y))
        r = (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
    return np.where(count[..., 0] >= FEWEST_BINS, np.clip(r, -1, 1), np.nan)


def spearman(first: Array, second: Array) -> Array:
    """Like `pearson`."""
    both = np.isfinite(first) & np.isfinite(second)
    return pearson(
        *(stats.rankdata(np.where(both, side, np.nan), axis=-1, nan_policy="omit") for side in (first, second))
    )


def summed_correlations(maps: Array, weights: Array) -> Array:
    """Each map's Pearson r with all the others, summed: [draws, maps].

    `maps` [(draws,) maps, bins] are complete, and `weights` [draws, bins] say how often each bin counts.
    """
    shares = (weights / weights.sum(-1, keepdims=True))[:, None]
    residuals = (maps - (maps * shares).sum(-1, keepdims=True)) * np.sqrt(shares)
    with np.errstate(invalid="ignore", divide="ignore"):
        units = residuals / np.linalg.norm(residuals, axis=-1, keepdims=True)
    sums = np.einsum("dmb,db->dm", units, units.sum(1)) - 1
    return np.where(((weights > 0).sum(-1) >= FEWEST_BINS)[:, None], sums, np.nan)
