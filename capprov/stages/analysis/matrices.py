"""The stage that turns scores into maps, and how later stages read them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from safetensors.numpy import load_file

from capprov.analysis.maps import Array, Bins, BinTotals, aggregate_scores, bin_matrix_rows, values_at
from capprov.analysis.noise import Blocks, Evidence, read_blocks
from capprov.graph import STUDY, Facts, Input, Inputs, Reader, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import tracked
from capprov.schemas import Row, grouped, known
from capprov.schemas.analysis import BIN_MATRICES
from capprov.schemas.attribution import KEPT_BIN_ARRAYS, QUERY_BIN_ARRAYS
from capprov.stages.analysis.scores import Scores
from capprov.stages.attribution.documents import REPEATS_FILE, DocumentScores
from capprov.stages.attribution.left_out import LeftOut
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


class _Splits(Inputs):
    """Each query set's scores, split along the sources of noise."""

    scores = Uses(Scores)
    bin_scores = Input(QueryBinScores)
    left_out = Input(LeftOut)
    sets = Setting(STUDY.query_sets)

    @stands_for(bin_scores, sets)
    def _by_name(self) -> Recipe:
        return {"query_sets": [(name, self.bin_scores[query_set_key(name)]) for name in self.sets]}

    def of(self, name: str, keep_all: bool = False) -> Evidence:
        """Without the left-out documents, unless `keep_all` asks for the paper's definition.

        A probe without document scores has its documents in two blocks, the halves. A benchmark's noise from queries
        and projections is measured on all documents either way.
        """
        stored = self.bin_scores[query_set_key(name)]
        is_whole = keep_all or KEPT_BIN_ARRAYS not in stored.names
        arrays = load_file(stored.file(QUERY_BIN_ARRAYS if is_whole else KEPT_BIN_ARRAYS))
        counts = arrays["counts"]
        blocks, repeats = self.left_out.cached(("blocks", keep_all), lambda: self._documents(counts.shape[1], keep_all))
        own = blocks.get(name) or Blocks(counts, arrays["halves"].astype(float) * counts)
        return Evidence(replace(own, repeats=repeats), arrays["queries"], arrays["projections"], arrays.get("cells"))

    def _documents(self, bins: int, keep_all: bool) -> tuple[dict[str, Blocks], Array]:
        left_out = [] if keep_all else self.left_out.table(LeftOut.name)["doc_id"].to_pylist()
        counted = (self.scores.benchmarks if keep_all else self.left_out).output
        repeats = json.loads(counted.file(REPEATS_FILE).read_text()) if REPEATS_FILE in counted.names else []
        return read_blocks(self.scores.files, bins, left_out), repeats_array(repeats, bins)


class BinMatrices(Stage):
    """The maps of influence by topic and format.

    One row for each benchmark or probe and each bin of the taxonomy: the bin's mean score, z and mass, and its score
    once pooled with its topic and format.
    """

    name = asset = "bin_matrices"
    version = 3
    tables = {"bin_matrices": BIN_MATRICES}

    splits = Uses(_Splits)
    corpus = Input(CorpusStatistics)
    captions = Uses(Captions)

    def build(self, out: Path) -> Facts:
        from capprov.analysis.pooling import pooled_columns

        taxonomy, splits = self.captions.taxonomy, self.splits
        totals = aggregate_scores(splits.scores.files, taxonomy.size)
        for name in splits.sets.keys() - totals.keys():
            sums = splits.bin_scores[query_set_key(name)].table("bin_sum_scores").to_pylist()
            counts = np.nan_to_num(per_bin(sums, "doc_count", taxonomy.size)).astype(int)
            totals[name] = BinTotals(counts, counts * per_bin(sums, "mean_score", taxonomy.size))
        bins, rows = Bins.of(taxonomy), []
        left_out = np.bincount(splits.left_out.table(LeftOut.name)["bin_id"].to_numpy() - 1, minlength=len(bins))
        for name in tracked("Pooling", splits.sets, "maps"):
            plain = bin_matrix_rows({name: totals[name]}, bins, corpus_counts(self.corpus))
            pooled = pooled_columns(splits.of(name), bins) | {"left_out": left_out}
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
        by_name = grouped(self.maps.rows("bin_matrices", ["benchmark", "bin_id", column]), "benchmark")
        return {name: per_bin(by_name[name,], column, self.taxonomy.size) for name in self.sets}


class MapEvidence(Maps):
    """The maps, and each one's scores split along the sources of noise."""

    splits = Uses(_Splits, through=Maps.maps)

    def each(self, title: str, keep_all: bool = False) -> Iterator[tuple[str, Evidence]]:
        """One query set at a time."""
        for name in tracked(title, self.sets, "maps"):
            yield name, self.splits.of(name, keep_all)
