"""Simulated scores with a known truth, split as the attribution stages split them."""

import numpy as np

from capprov.analysis.maps import Bins
from capprov.analysis.noise import BLOCKS, Blocks, Evidence
from capprov.study.taxonomy import Axis, Label, Taxonomy


def grid(topics, formats):
    def axis(name, size):
        return Axis(name, tuple(Label(f"{name}{i}", f"{name.title()} {i}") for i in range(size)))

    return Bins.of(Taxonomy(axis("topic", topics), axis("format", formats)))


def simulate(rng, truth, docs=4, queries=24, projections=4, doc=1.0, query=1.0, projection=1.0, crossed=0.0):
    """Scores [queries, projections, docs, bins] whose expectation is `truth`.

    Documents have heavy tails and a spread of their own in each bin. Queries and projections move the bins together,
    through five hidden factors. `crossed` is noise that belongs to one document under one query or projection.
    """
    bins = len(truth)

    def together(units):
        return (
            rng.normal(size=(units, 5)) @ rng.normal(size=(5, bins)) / 5**0.5 + rng.normal(size=(units, bins))
        ) / 2**0.5

    spread = np.exp(0.25 * rng.normal(size=bins))
    scores = truth + doc * spread * rng.standard_t(6, (docs, bins))
    scores = scores + query * together(queries)[:, None, None] + projection * together(projections)[None, :, None]
    if crossed:
        scores = scores + crossed * rng.normal(size=(projections, docs, bins))
        scores = scores + crossed * 2 * rng.normal(size=(queries, 1, docs, bins))
        scores = scores + crossed * 4 * rng.normal(size=scores.shape)
    return scores


def evidence_of(scores, as_probe=False):
    queries, _, docs, bins = scores.shape
    by_document, groups = scores.mean((0, 1)), min(queries, 8)
    width = 2 if as_probe else BLOCKS
    counts, sums = np.zeros((2, width, bins))
    np.add.at(counts, np.arange(docs) % width, 1)
    np.add.at(sums, np.arange(docs) % width, by_document)
    cells = np.zeros((groups, scores.shape[1], 2, bins))
    for group in range(groups):
        for half in range(min(docs, 2)):
            cells[group, :, half] = scores[group::groups, :, half::2].mean((0, 2))
    return Evidence(Blocks(counts, sums), scores.mean((1, 2)), scores.mean((0, 2)), cells)
