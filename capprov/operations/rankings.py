"""The first answers of a run: each benchmark's regions along the first axis, by word counts and by gradients."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from capprov.graph.graph import Graph
from capprov.report.wording import text_table
from capprov.stages.analysis.matrices import BinMatrices
from capprov.stages.corpus.census import StoredCounts, WordCounts

_SHOWN_REGIONS = 3
_Ranking = tuple[str, np.ndarray]
"""A benchmark's name, and its regions' places on the axis, the most helpful first."""


def ranking_after(stage: str, graph: Graph) -> str:
    """What the stage `word_counts` or `bin_matrices` has found. It is empty if there is nothing to rank."""
    taxonomy = graph.study.taxonomy
    axis = taxonomy.topics if len(taxonomy.topics) > 1 else taxonomy.formats
    region_of_bin = np.arange(taxonomy.size) // (taxonomy.size // len(axis))
    if stage == WordCounts.name:
        title, rankings = "By word counts alone, the regions that help most", _by_words(graph, region_of_bin)
    else:
        title, rankings = "By gradients, before any test for noise", _by_gradients(graph, region_of_bin)
    rows = [
        [name, ", ".join(axis.labels[place].name for place in order[:_SHOWN_REGIONS])]
        for name, order in rankings
        if len(order) > 1
    ]
    return text_table(title, ["", "best first"], rows) if rows else ""


def _by_words(graph: Graph, region_of_bin: np.ndarray) -> Iterator[_Ranking]:
    """By the forecast loss of a model that is trained on one region alone."""
    counts = StoredCounts(graph.output(WordCounts.name))
    words = sparse.csr_array((counts.words.astype(float), (np.arange(len(region_of_bin)), region_of_bin)))
    counted = np.flatnonzero(words.sum(0))
    for name in (name for name in counts.names if len(counted) and counts.occurrences[name].any()):
        yield name, counted[np.argsort(counts.model(name, words[:, counted]).losses_alone(), kind="stable")]


def _by_gradients(graph: Graph, region_of_bin: np.ndarray) -> Iterator[_Ranking]:
    """By the mean score of a region's documents."""
    bins = graph.output(BinMatrices.name).table("bin_matrices").to_pandas().query("doc_count > 0")
    for name in graph.study.benchmarks:
        own = bins[bins.benchmark == name]
        sums = own[["signed_mass", "doc_count"]].groupby(region_of_bin[own.bin_id - 1]).sum()
        yield name, (sums.signed_mass / sums.doc_count).sort_values(ascending=False, kind="stable").index.to_numpy()
