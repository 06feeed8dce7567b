"""What is done with gradients: scores, bin sums, and the products that need no pass over the corpus.

P is the number of projections, and D the length of a vector.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from capprov.attribution.index import compacted
from capprov.messages import Advance

# Gradients are [examples, projections, modules, size], and second moments [projections, modules, size, size].
_TINY = 1e-30
_ROUNDING = 1e-6
"""An eigenvalue below this share of its module's largest is fp32 rounding."""


@dataclass(frozen=True)
class Metric:
    normalization: str | None
    whitening: Tensor | None = None  # H^(-1/2)
    scales: Tensor | None = None  # [modules, 1]: each one's length under `per_module`

    def vectors(self, gradients: Tensor) -> Tensor:
        """[examples, projections, modules * size]. A zero gradient gives a zero vector."""
        if self.normalization == "per_module":
            gradients = _unit(gradients, 1 if self.scales is None else self.scales)
        if self.whitening is not None:
            gradients = (gradients.permute(1, 2, 0, 3) @ self.whitening).permute(2, 0, 1, 3)
        return _unit(gradients.flatten(2)) if self.normalization == "global" else gradients.flatten(2)

    @torch.enable_grad()
    def pulled_back(self, query: Tensor, gradient: Tensor) -> Tensor:
        """The weights under which one raw gradient sums to its vector's dot product with `query`."""
        gradient = gradient.detach().requires_grad_()
        return torch.autograd.grad(self.vectors(gradient[None])[0], gradient, query)[0]


def _unit(values: Tensor, scales: Tensor | int = 1) -> Tensor:
    """Autograd takes the length as given, so to it `vectors` is linear."""
    return values / (values.detach().norm(2, -1, keepdim=True).clamp_min(_TINY) / scales)


def add_second_moments(total: Tensor, gradients: Tensor) -> None:
    by_module = gradients.flatten(1, 2).transpose(0, 1)
    total.flatten(0, 1).baddbmm_(by_module.mT, by_module)


@dataclass(frozen=True)
class Mixture:
    whitening: Tensor  # [modules, size, size]
    query_share: float
    components: int


def mix(value: Tensor, query: Tensor, components: int, damping: float, advance: Advance) -> Mixture:
    """H^(-1/2) for one projection, where H mixes the documents' and the queries' mean second moments."""
    from capprov.attribution.library import compute_lambda, invert_psd_matrix

    spectra = [torch.linalg.eigvalsh(moments.double()) for moments in (query, value)]
    # Bergson reads the mix off the eigenvalue at `components`. Past either side's rank that is rounding noise.
    ranks = [int((values > _ROUNDING * values[:, -1:]).sum()) for values in spectra]
    components = max(min(components, *ranks), 1)
    query_eigen, value_eigen = ({"all": (values.flatten(), None)} for values in spectra)
    share = compute_lambda(query_eigen, value_eigen, components)
    whitening = torch.zeros_like(value)  # a module that never has a gradient stays out
    for module, moments in enumerate(share * query + (1 - share) * value):
        if moments.trace() > 0:
            whitening[module] = invert_psd_matrix(moments, damping_factor=damping, power=-0.5)
        advance(1)
    return Mixture(whitening, share, components)


Parts = Iterable[tuple[Tensor, Tensor]]
"""(rows, their gradients or vectors) in any order, as `passes.read_parts` gives them."""
QUERY_GROUPS = 8


def dots(left: Tensor, right: Tensor) -> Tensor:
    """[m, P, D] and [n, P, D] give the scores [m, n, P]."""
    return (left.transpose(0, 1) @ right.permute(1, 2, 0)).permute(1, 2, 0)


def query_groups(parts: Parts, metric: Metric, count: int) -> tuple[Tensor, Tensor]:
    """The query set's mean vector [P, D], and that of each group of queries [groups, P, D].

    A query's group is its row modulo the number of groups. Groups let the analysis tell its noise sources apart.
    """
    groups = min(count, QUERY_GROUPS)
    sums = None
    for rows, gradients in parts:
        vectors = metric.vectors(gradients)
        sums = vectors.new_zeros(groups, *vectors.shape[1:]) if sums is None else sums
        sums.index_add_(0, rows % groups, vectors)
    assert sums is not None
    return sums.sum(0) / count, sums / torch.bincount(torch.arange(count) % groups)[:, None, None]


class ShardScorer:
    """Scores documents against every benchmark at once, and sums their vectors by bin and half."""

    def __init__(self, metric: Metric, benchmarks: Tensor, places: Sequence[tuple[int, int]], keep: bool = False):
        """`benchmarks` is [benchmarks, P, D]. `places` has each document's bin and rank. `keep` is for the index."""
        self.metric, self.benchmarks, self.keep = metric, benchmarks, keep
        bins, ranks = torch.tensor(places, dtype=torch.int64).view(-1, 2).T
        self.bin_ids, slots = bins.unique(return_inverse=True)
        self.cells = (2 * slots + ranks % 2).to(benchmarks.device)
        self.totals = {
            "scores": benchmarks.new_zeros(len(bins), *benchmarks.shape[:2]),
            "sums": benchmarks.new_zeros(len(self.bin_ids), 2, *benchmarks.shape[1:]),
            "counts": torch.zeros(len(self.bin_ids), 2, dtype=torch.int64, device=benchmarks.device),
        }

    def update(self, rows: Tensor, gradients: Tensor) -> Tensor | None:
        vectors, cells = self.metric.vectors(gradients), self.cells[rows]
        self.totals["scores"][rows] = dots(vectors, self.benchmarks)
        self.totals["sums"].flatten(0, 1).index_add_(0, cells, vectors)
        self.totals["counts"].view(-1).index_add_(0, cells, torch.ones_like(cells))
        return compacted(vectors) if self.keep else None

    def bin_sums(self) -> dict[str, Tensor]:
        return {"bin_ids": self.bin_ids, "sums": self.totals["sums"], "counts": self.totals["counts"]}


def bin_scores(
    shards: Iterable[dict[str, Tensor]], bins: int, mean: Tensor, groups: Tensor, queries: Parts
) -> dict[str, Tensor]:
    """The arrays of `schemas.attribution.QUERY_BIN_ARRAYS`, from each shard's `bin_sums` and the queries' vectors."""
    probes = torch.cat([mean[None], groups])
    sums = mean.new_zeros(bins, *mean.shape)
    counts = torch.zeros(bins, 2, dtype=torch.int64)
    totals = torch.zeros(bins, 2, len(probes), len(mean), dtype=torch.float64)
    for shard in shards:
        slots = shard["bin_ids"] - 1
        sums[slots] += shard["sums"].sum(1)
        counts[slots] += shard["counts"]
        totals[slots] += dots(shard["sums"].flatten(0, 1), probes).unflatten(0, (-1, 2))
    whole = counts.sum(1).clamp_min(1)
    cells = (totals / counts.clamp_min(1)[:, :, None, None]).permute(2, 3, 1, 0)  # [1 + groups, P, 2, bins]
    scored = [(rows, dots(vectors, sums).mean(-1) / whole) for rows, vectors in queries]
    rows, scores = (torch.cat(side) for side in zip(*scored, strict=True))
    arrays = {
        "queries": scores[rows.argsort()],
        "projections": totals[:, :, 0].sum(1).T / whole,
        "halves": cells[0].mean(0),
        "cells": cells[1:],
    }
    return {name: array.float().contiguous() for name, array in arrays.items()} | {"counts": counts.T.contiguous()}


class Extremes:
    """The k largest scores of each query over a stream of documents, times `sign`."""

    def __init__(self, queries: int, k: int, sign: int, device: torch.device) -> None:
        self.k, self.sign = k, sign
        self.scores = torch.zeros(queries, 0, device=device)  # [queries, up to k]
        self.documents = self.scores.long()

    def add(self, scores: Tensor, documents: Tensor) -> None:
        """`scores` is [queries, documents], and `documents` numbers its columns."""
        scores = torch.cat([self.scores, scores], dim=1)
        best = (self.sign * scores).topk(min(self.k, scores.shape[1])).indices
        self.documents = torch.cat([self.documents, documents.expand(len(scores), -1)], dim=1).gather(1, best)
        self.scores = scores.gather(1, best)
