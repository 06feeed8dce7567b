"""A map with its three sources of noise: the sample of documents, the sample of queries and the random projections."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import sparse

from capprov.analysis.maps import Array
from capprov.files.database import connect

# A draw picks n - 1 of n units (Rao and Wu 1988). The usual n of n gives half the true variance at two documents a bin.
# Draws are stored as differences from the estimate, so their memory depends on the bins and not on the sample.
BLOCKS = 100
"""A larger bin is resampled as this many blocks. Priority ranks are a hash order, so the blocks are random."""
SOURCES = ("documents", "queries", "projections")
_CHUNK_CELLS = 2_000_000


@dataclass(frozen=True)
class Blocks:
    """A map's documents, in disjoint random blocks. Block g holds the ranks that leave remainder g."""

    counts: Array  # [blocks, bins]
    sums: Array  # [blocks, bins]
    repeats: Array | float = 1
    """For each bin: how often a document's text was read, on average."""

    @property
    def pieces(self) -> Array:
        """How many pieces of evidence each bin holds. Texts that were read alike count as one."""
        return self.counts.sum(0) / self.repeats

    @property
    def freedom(self) -> Array:
        """The degrees of freedom of each bin's variance."""
        return (np.minimum((self.counts > 0).sum(0), self.pieces.round()) - 1).clip(0).astype(int)

    def of_bins(self, kept: Array) -> "Blocks":
        return Blocks(self.counts[:, kept], self.sums[:, kept], np.broadcast_to(self.repeats, kept.shape)[kept])

    def halves(self) -> Array:
        """The maps [2, bins] of the even and of the odd ranks."""
        with np.errstate(invalid="ignore"):
            return np.array([self.sums[half::2].sum(0) / self.counts[half::2].sum(0) for half in (0, 1)])


def read_blocks(files: Sequence[Path], bins: int, left_out: Sequence[str] = ()) -> dict[str, Blocks]:
    """Each benchmark's blocks, from Parquet files with doc_id, benchmark, bin_id, rank and score."""
    with connect({"scores": files}) as db:
        db.register("left_out", pa.table({"doc_id": pa.array(left_out, pa.string())}))
        found = db.sql(
            f"SELECT benchmark, rank % {BLOCKS} AS block, bin_id, count(*) AS count, sum(score) AS total "
            "FROM scores ANTI JOIN left_out USING (doc_id) GROUP BY ALL"
        ).df()
    blocks = {}
    for name, own in found.groupby("benchmark"):
        counts, sums = np.zeros((2, BLOCKS, bins))
        counts[own["block"], own["bin_id"] - 1] = own["count"]
        sums[own["block"], own["bin_id"] - 1] = own["total"]
        blocks[name] = Blocks(counts, sums)
    return blocks


def chunks(draws: int, width: int) -> Iterator[int]:
    """Sizes that add up to `draws`, each small enough for an array of [size, width]."""
    size = max(1, _CHUNK_CELLS // width)
    return (min(size, draws - start) for start in range(0, draws, size))


def resample_documents(blocks: Blocks, draws: int, rng: np.random.Generator) -> Array:
    """Draws [draws, bins] of the means of filled bins, each resampled alone. One bin must have two pieces."""
    sizes, pieces, measured = blocks.counts.sum(0), blocks.pieces, blocks.freedom > 0
    result = np.empty((len(sizes), draws))
    for at in np.flatnonzero(measured):
        used = blocks.counts[:, at] > 0
        shares, sums = blocks.counts[used, at] / sizes[at], blocks.sums[used, at]
        residuals, count = (sums - shares * sums.sum()) / sizes[at], len(shares)
        # Makes the variance unbiased for blocks of unequal size too.
        rescale = np.sqrt(count / (count - 1) / (1 - (shares**2).sum()))
        rescale *= np.sqrt((sizes[at] - 1) / (pieces[at] - 1))  # repeats hide spread, and add no evidence
        result[at] = rescale * residuals[rng.integers(count, size=(draws, count - 1))].sum(1)
    # A lone document shows no spread, but is as noisy as any other. Draws lent by other bins also keep how far the
    # noise of two maps is alike.
    for at in np.flatnonzero(~measured):
        lenders = rng.choice(np.flatnonzero(measured), draws)
        result[at] = result[lenders, rng.permutation(draws)] * np.sqrt(pieces[lenders] / pieces[at])
    return result.T


@dataclass(frozen=True)
class Evidence:
    """One query set's mean scores, split along each source of noise. The last axis is the bins."""

    blocks: Blocks
    queries: Array  # [queries, bins]
    projections: Array  # [projections, bins]
    cells: Array | None = None  # [query groups, projections, 2 halves of the documents, bins]

    @property
    def filled(self) -> Array:
        return self.blocks.counts.sum(0) > 0


@dataclass(frozen=True)
class Source:
    draws: Array  # [draws, bins], as differences from the map
    freedom: Array  # [bins], the degrees of freedom of each bin's variance
    relative_variance: Array  # [bins], what the sample sizes alone predict
    shared: bool
    """Whether all bins see the same units (queries, projections), so that their errors move together."""

    @cached_property
    def variance(self) -> Array:
        return (self.draws**2).mean(0)

    @cached_property
    def independent_bins(self) -> float:
        """How many independent bins of equal variance the noise is worth: trace(C)^2 / trace(C^2)."""
        total, (draws, bins) = self.variance.sum(), self.draws.shape
        squares = (self.variance**2).sum()
        if self.shared:
            # The part that moves all bins alike gives a floor, which is all that two units can show.
            squares, freedom = (bins * (self.draws.mean(1) ** 2).mean()) ** 2, self.freedom[0]
            if freedom > 1:
                gram = (self.draws.T @ self.draws if bins < draws else self.draws @ self.draws.T) / draws
                unbiased = ((gram**2).sum() - total**2 / freedom) * freedom**2 / ((freedom + 2) * (freedom - 1))
                squares = max(squares, unbiased)
        return float(np.clip(total**2 / squares, 1, bins)) if squares > 0 else bins

    @property
    def total_freedom(self) -> float:
        return float(self.freedom.mean() * self.independent_bins)


@dataclass(frozen=True)
class NoisyMap:
    """Values of filled bins, or a linear function of them. A source that could not be measured is absent."""

    values: Array
    sources: Mapping[str, Source]
    crossings: Mapping[tuple[str, ...], Array]
    """Interactions of sources, as rows [rows, bins] whose squares add up to the interaction's variance."""

    @cached_property
    def unique_shares(self) -> dict[str, float]:
        """The share of each source's variance that the sources before it do not already hold.

        How one document scores under one projection shows both when documents are resampled and when projections
        are. Inclusion and exclusion over the interactions counts it once.
        """
        shares = {}
        for name, source in self.sources.items():
            counted = sum((-1) ** len(key) * (rows**2).sum() for key, rows in self.crossings.items() if key[-1] == name)
            total = source.variance.sum()
            shares[name] = float(np.clip(1 - counted / total, 0, 1)) if total > 0 else 1.0
        return shares

    @property
    def is_measured(self) -> bool:
        """Whether its bins differ, and one of them has the two documents that it takes to see noise."""
        return "documents" in self.sources and bool(self.values.std() > 0)

    def only(self, source: str) -> "NoisyMap":
        return NoisyMap(self.values, {name: kept for name, kept in self.sources.items() if name == source}, {})

    def without(self, left_out: Array) -> "NoisyMap":
        kept = ~left_out
        sources = {
            name: Source(one.draws[:, kept], one.freedom[kept], one.relative_variance[kept], one.shared)
            for name, one in self.sources.items()
        }
        return NoisyMap(self.values[kept], sources, {key: rows[:, kept] for key, rows in self.crossings.items()})

    def changed(self, change: Callable[[Array], Array]) -> "NoisyMap":
        """The map after a linear change to its values, which its noise undergoes too."""
        sources = {name: replace(source, draws=change(source.draws)) for name, source in self.sources.items()}
        return NoisyMap(change(self.values), sources, {key: change(rows) for key, rows in self.crossings.items()})

    def rescaled(self, unit: float) -> "NoisyMap":
        """Differences from the average bin, in the given unit."""
        return self.changed(lambda values: (values - values.mean(-1, keepdims=True)) / unit)

    def standardized(self) -> "NoisyMap":
        """The map of z. The observed standard deviation is its unit, and is not itself resampled."""
        return self.rescaled(float(self.values.std(ddof=1)))

    def averaged(self, members: sparse.csr_array) -> "NoisyMap":
        """The unweighted mean over each group of bins. `members` [bins, groups] holds 0 or 1."""
        return self.weighted(members / members.sum(0))

    def weighted(self, weights: Array) -> "NoisyMap":
        """One weighted sum of the bins for each column of `weights` [bins, sums]."""
        sources = {}
        for name, source in self.sources.items():
            if source.shared:
                freedom, relative = np.full(weights.shape[1], source.freedom[0]), np.ones(weights.shape[1])
            else:
                freedom, relative = source.freedom @ (weights != 0), source.relative_variance @ weights**2
            sources[name] = Source(source.draws @ weights, freedom, relative, source.shared)
        return NoisyMap(self.values @ weights, sources, {key: rows @ weights for key, rows in self.crossings.items()})


def combine(terms: Sequence[tuple[float, NoisyMap]]) -> NoisyMap:
    """A weighted sum of maps that were drawn with one seed over the same documents and projections."""
    first = terms[0][1]
    sources = {
        name: replace(
            source,
            draws=np.sum([weight * term.sources[name].draws for weight, term in terms], axis=0),
            freedom=np.min([term.sources[name].freedom for _, term in terms], axis=0),
        )
        for name, source in first.sources.items()
        if all(name in term.sources for _, term in terms)
    }
    crossings = {}
    for key in first.crossings:
        if all(key in term.crossings for _, term in terms):
            parts = [weight * term.crossings[key] for weight, term in terms]
            # Each map has its own queries, so those variances add, and the rest can cancel.
            crossings[key] = np.concatenate(parts) if "queries" in key else np.sum(parts, axis=0)
    return NoisyMap(np.sum([weight * term.values for weight, term in terms], axis=0), sources, crossings)


def each_and_the_rest(maps: Sequence[NoisyMap]) -> Iterator[tuple[NoisyMap, NoisyMap]]:
    """Each map with the sum of the others, at a cost that grows with their number and not with its square.

    Such a sum keeps only the variance of its interactions with queries, so average its bins beforehand.
    """
    total = combine([(1, one) for one in maps])
    squares = {key: (rows**2).sum(0, keepdims=True) for key, rows in total.crossings.items() if "queries" in key}
    for own in maps:
        sources = {name: replace(one, draws=one.draws - own.sources[name].draws) for name, one in total.sources.items()}
        crossings = {key: rows - own.crossings[key] for key, rows in total.crossings.items() if key not in squares}
        crossings |= {key: np.sqrt((sums - (own.crossings[key] ** 2).sum(0)).clip(0)) for key, sums in squares.items()}
        yield own, NoisyMap(total.values - own.values, sources, crossings)


def shared_source(rows: Array, draws: int, rng: np.random.Generator) -> Source:
    """Resamples the mean of `rows` [queries or projections, bins]. All bins share each draw's picks."""
    count, bins = rows.shape
    residuals = (rows - rows.mean(0, dtype=np.float64)) / (count - 1)
    means = [rng.multinomial(count - 1, np.full(count, 1 / count), size) @ residuals for size in chunks(draws, count)]
    return Source(np.concatenate(means), np.full(bins, count - 1), np.ones(bins), shared=True)


def noisy_map(evidence: Evidence, draws: int = 1000, seed: int = 0, name: str = "") -> NoisyMap:
    """Bootstraps the filled bins. Maps with one seed share their draws of documents and projections."""
    filled = evidence.filled
    blocks, sources = evidence.blocks.of_bins(filled), {}
    if blocks.freedom.any():
        resampled = resample_documents(blocks, draws, np.random.default_rng([seed, 0]))
        sources["documents"] = Source(resampled, blocks.freedom, 1 / blocks.pieces, shared=False)
    if len(evidence.queries) > 1:
        rng = np.random.default_rng([seed, 1, zlib.crc32(name.encode())])
        sources["queries"] = shared_source(evidence.queries[:, filled], draws, rng)
    if len(evidence.projections) > 1:
        sources["projections"] = shared_source(evidence.projections[:, filled], draws, np.random.default_rng([seed, 2]))
    crossings: dict[tuple[str, ...], Array] = {}
    if evidence.cells is not None:
        halves = np.array([blocks.counts[half::2].sum(0) for half in (0, 1)])
        cells = evidence.cells[..., filled].astype(float)
        for key in (*combinations(sources, 2), *combinations(sources, 3)):
            crossings[key] = _interaction(cells, len(evidence.queries), halves, key)
    return NoisyMap(blocks.sums.sum(0) / blocks.counts.sum(0), sources, crossings)


def _interaction(cells: Array, queries: int, halves: Array, crossed: tuple[str, ...]) -> Array:
    """Residuals along the crossed axes and means along the others, as in an analysis of variance."""
    groups, projections = cells.shape[:2]
    shares = {
        "queries": np.bincount(np.arange(queries) % groups).reshape(-1, 1, 1, 1) / queries,
        "projections": np.full((1, projections, 1, 1), 1 / projections),
        "documents": (halves / halves.sum(0))[None, None],
    }
    for axis, (name, share) in enumerate(shares.items()):
        mean = (cells * share).sum(axis, keepdims=True)
        cells = (cells - mean) * np.sqrt(share / (cells.shape[axis] - 1)) if name in crossed else mean
    return cells.reshape(-1, cells.shape[-1])
