"""The first answers of a run: each benchmark's leading and trailing regions, by word counts and by gradients."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from capprov.graph.graph import Graph
from capprov.report.wording import bin_name, text_table
from capprov.schemas.rows import grouped
from capprov.stages.analysis.matrices import BinMatrices
from capprov.stages.corpus.census import StoredCounts, WordCounts

_SHOWN_REGIONS = 3
_Ranking = tuple[str, list[str]]
"""A benchmark's name, and those of its regions, the most helpful first."""


def ranking_after(stage: str, graph: Graph) -> str:
    """What the stage `word_counts` or `bin_matrices` has found. It is empty if there is nothing to rank."""
    if stage == WordCounts.name:
        title, rankings = "By word counts alone, the regions that help", _by_words(graph)
    else:
        title, rankings = "By gradients, before any test for noise, the regions that help", _by_gradients(graph)
    rows = [
        [name, "; ".join(regions[:shown]), "; ".join(regions[::-1][:shown])]
        for name, regions in rankings
        if (shown := min(len(regions) // 2, _SHOWN_REGIONS))
    ]
    return text_table(title, ["", "most", "least"], rows) if rows else ""


def _by_words(graph: Graph) -> Iterator[_Ranking]:
    """Along the first axis, by the forecast loss of a model that is trained on one region alone."""
    counts, taxonomy = StoredCounts(graph.output(WordCounts.name)), graph.study.taxonomy
    bins, axis = np.arange(taxonomy.size), taxonomy.topics if len(taxonomy.topics) > 1 else taxonomy.formats
    words = sparse.csr_array((counts.words.astype(float), (bins, bins // (taxonomy.size // len(axis)))))
    counted = np.flatnonzero(words.sum(0))
    for name in (name for name in counts.names if len(counted) > 1 and counts.occurrences[name].any()):
        order = counted[np.argsort(counts.model(name, words[:, counted]).losses_alone(), kind="stable")]
        yield name, [axis.labels[place].name for place in order]


def _by_gradients(graph: Graph) -> Iterator[_Ranking]:
    """Bins, by their pooled scores. Where too few documents allow no pooling, by their mean scores."""
    bins = grouped(graph.output(BinMatrices.name).table("bin_matrices").to_pylist(), "benchmark")
    for name in graph.study.benchmarks:
        own = [row for row in bins[name,] if row["doc_count"] > row["left_out"]]
        own.sort(key=lambda row: (row["pooled_score"] or 0, row["mean_score"]), reverse=True)
        yield name, [bin_name(graph.study.taxonomy, row) for row in own]
