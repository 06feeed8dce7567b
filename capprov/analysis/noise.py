"""A map with its three sources of noise: the sample of documents, the sample of queries and the random projections."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from capprov.analysis.maps import Array
from capprov.analysis.resampling import Blocks, resample_documents, resample_rows

SOURCES = ("documents", "queries", "projections")
_CROSSINGS = (
    ("documents", "queries"),
    ("documents", "projections"),
    ("queries", "projections"),
    ("documents", "queries", "projections"),
)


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

    def only(self, source: str) -> "NoisyMap":
        return NoisyMap(self.values, {name: kept for name, kept in self.sources.items() if name == source}, {})

    def without(self, left_out: Array) -> "NoisyMap":
        kept = ~left_out
        sources = {
            name: Source(one.draws[:, kept], one.freedom[kept], one.relative_variance[kept], one.shared)
            for name, one in self.sources.items()
        }
        return NoisyMap(self.values[kept], sources, {key: rows[:, kept] for key, rows in self.crossings.items()})

    def rescaled(self, unit: float) -> "NoisyMap":
        """Differences from the average bin, in the given unit."""

        def change(values: Array) -> Array:
            return (values - values.mean(-1, keepdims=True)) / unit

        sources = {name: replace(source, draws=change(source.draws)) for name, source in self.sources.items()}
        return NoisyMap(change(self.values), sources, {key: change(rows) for key, rows in self.crossings.items()})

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
    bins = rows.shape[1]
    return Source(resample_rows(rows, draws, rng), np.full(bins, len(rows) - 1), np.ones(bins), shared=True)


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
        for key in _CROSSINGS:
            if set(key) <= set(sources):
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
