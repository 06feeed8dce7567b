"""The stage that turns scores into maps, and how later stages read them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from safetensors.numpy import load_file

from capprov.analysis.maps import Array, Bins, BinTotals, aggregate_scores, bin_matrix_rows, values_at
from capprov.analysis.noise import Evidence
from capprov.analysis.resampling import Blocks, read_blocks
from capprov.graph import STUDY, Facts, Input, Inputs, Reader, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import tracked
from capprov.schemas.analysis import BIN_MATRICES
from capprov.schemas.attribution import QUERY_BIN_ARRAYS
from capprov.schemas.rows import Row, grouped, known
from capprov.stages.analysis.scores import Scores
from capprov.stages.attribution.documents import REPEATS_FILE, DocumentScores
from capprov.stages.attribution.probes import QueryBinScores
from capprov.stages.corpus.statistics import CorpusStatistics
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.evaluation.results import BenchmarkGate

SYNTHETIC = "Synthetic study: the corpus, model and benchmarks are generated. It says nothing about any real model."


class Captions(Inputs):
    """What every picture of a map says beside it. It is in recipes so that a change renews the UI's pictures."""

    taxonomy = Setting(STUDY.taxonomy)
    gate = Input(BenchmarkGate)
    scores = Input(DocumentScores)
    example = Setting(STUDY.example)

    @stands_for(gate, scores, example)
    def _cautions(self) -> Recipe:
        return {"warnings": self.warnings, "notices": self.notices}

    @property
    def warnings(self) -> dict[str, str]:
        return {row["benchmark"]: row["warning"] for row in self.gate.rows("benchmark_gate") if row["warning"]}

    @property
    def partial(self) -> bool:
        return self.scores.output.facts["partial"]

    @property
    def notices(self) -> list[str]:
        waves = "Partial map: only {waves} of {waves_planned} waves of documents are scored."
        return [SYNTHETIC] * bool(self.example) + [waves.format(**self.scores.output.facts)] * self.partial


def per_bin(rows: Iterable[Row], column: str, bins: int) -> Array:
    """One column of a table of bins, in bin_id order, with NaN for null or no row."""
    values = np.full(bins, np.nan)
    for row in rows:
        if row[column] is not None:
            values[row["bin_id"] - 1] = row[column]
    return values


def repeats_array(rows: list[Row], bins: int) -> Array:
    return np.nan_to_num(per_bin(rows, "repeats", bins), nan=1)


def corpus_counts(statistics: Reader) -> Array:
    return statistics.table("corpus_bins")["doc_count"].to_numpy().astype(float)


def topic_marginals(maps: Reader, benchmark: str) -> dict[str, float]:
    """The mean z of each topic that has a scored bin, in the taxonomy's order."""
    bins = maps.cached("topic z", lambda: maps.rows("bin_matrices", ["benchmark", "topic", "zscore"]))
    filled = grouped((row for row in bins if row["benchmark"] == benchmark and row["zscore"] is not None), "topic")
    return {topic: fmean(known(rows, "zscore")) for (topic,), rows in filled.items()}


def _evidence(scores: Scores, bin_scores: Reader, name: str, bins: int) -> Evidence:
    """A probe without document scores has its documents in two blocks, the halves."""
    blocks = scores.benchmarks.cached("blocks", lambda: read_blocks(scores.files, bins))
    arrays = load_file(bin_scores[query_set_key(name)].file(QUERY_BIN_ARRAYS))
    own = blocks.get(name) or Blocks(arrays["counts"], arrays["halves"].astype(float) * arrays["counts"])
    if REPEATS_FILE in (output := scores.benchmarks.output).names:
        own = replace(own, repeats=repeats_array(json.loads(output.file(REPEATS_FILE).read_text()), bins))
    return Evidence(own, arrays["queries"], arrays["projections"], arrays.get("cells"))


class BinMatrices(Stage):
    """The maps of influence by topic and format.

    One row for each benchmark or probe and each bin of the taxonomy: the bin's mean score, z and mass, and its score
    once pooled with its topic and format.
    """

    name = "bin_matrices"
    version = 2
    tables = {"bin_matrices": BIN_MATRICES}

    scores = Uses(Scores)
    bin_scores = Input(QueryBinScores)
    sets = Setting(STUDY.query_sets)
    corpus = Input(CorpusStatistics)
    captions = Uses(Captions)

    @stands_for(bin_scores, sets)
    def _by_name(self) -> Recipe:
        return {"query_sets": [(name, self.bin_scores[query_set_key(name)]) for name in self.sets]}

    def build(self, out: Path) -> Facts:
        from capprov.analysis.pooling import pooled_columns

        taxonomy = self.captions.taxonomy
        totals = aggregate_scores(self.scores.files, taxonomy.size)
        for name in self.sets.keys() - totals.keys():
            sums = self.bin_scores[query_set_key(name)].table("bin_sum_scores").to_pylist()
            counts = np.nan_to_num(per_bin(sums, "doc_count", taxonomy.size)).astype(int)
            totals[name] = BinTotals(counts, counts * per_bin(sums, "mean_score", taxonomy.size))
        bins, rows = Bins.of(taxonomy), []
        for name in tracked("Pooling", self.sets, "maps"):
            plain = bin_matrix_rows({name: totals[name]}, bins, corpus_counts(self.corpus))
            pooled = pooled_columns(_evidence(self.scores, self.bin_scores, name, len(bins)), bins)
            rows += [row | values_at(pooled, at) for at, row in enumerate(plain)]
        self.write_tables(out, bin_matrices=rows)
        counts, partial = next(iter(totals.values())).counts, {"partial": True} if self.captions.partial else {}
        return {"maps": len(totals), "filled_bins": int((counts > 0).sum()), "documents": int(counts.sum()), **partial}


class Maps(Inputs):
    maps = Input(BinMatrices)
    sets = Setting(STUDY.query_sets, through=maps)
    taxonomy = Setting(STUDY.taxonomy, through=maps)

    @property
    def bins(self) -> Bins:
        return Bins.of(self.taxonomy)

    def column(self, column: str) -> dict[str, Array]:
        """One column of `bin_matrices` for each query set."""
        rows, size = self.maps.rows("bin_matrices", ["benchmark", "bin_id", column]), self.taxonomy.size
        return {name: per_bin((row for row in rows if row["benchmark"] == name), column, size) for name in self.sets}


class MapEvidence(Maps):
    """The maps, and each one's scores split along the sources of noise."""

    scores = Uses(Scores, through=Maps.maps)
    bin_scores = Input(QueryBinScores, through=Maps.maps)

    def each(self, title: str) -> Iterator[tuple[str, Evidence]]:
        """One query set at a time."""
        for name in tracked(title, self.sets, "maps"):
            yield name, self.of(name)

    def of(self, name: str) -> Evidence:
        return _evidence(self.scores, self.bin_scores, name, self.taxonomy.size)
