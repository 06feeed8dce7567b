"""The stage that turns scores into maps, and how later stages read them."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from safetensors.numpy import load_file

from capprov.analysis.maps import Array, Bins, aggregate_scores, map_columns
from capprov.analysis.noise import Blocks, Evidence, read_blocks
from capprov.analysis.pooling import pooled_columns
from capprov.graph import STUDY, Facts, Input, Inputs, Reader, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import tracked
from capprov.schemas import Row, grouped, known
from capprov.schemas.analysis import BIN_MATRICES
from capprov.schemas.attribution import KEPT_BIN_ARRAYS, QUERY_BIN_ARRAYS
from capprov.stages.attribution.documents import REPEATS_FILE, DocumentScores
from capprov.stages.attribution.left_out import LeftOut
from capprov.stages.attribution.probes import IndexScores, QueryBinScores
from capprov.stages.corpus.statistics import CorpusStatistics
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.evaluation.results import BenchmarkGate

SYNTHETIC = "Synthetic study: the corpus, model and benchmarks are generated. It says nothing about any real model."


class Captions(Inputs):
    """The warnings that are printed beside every picture of a map.

    A stage whose output is drawn declares this group, so that its pictures are renewed when a warning changes.
    """

    taxonomy = Setting(STUDY.taxonomy)
    gate = Input(BenchmarkGate)
    scores = Input(DocumentScores)
    example = Setting(STUDY.example)

    @stands_for(gate, scores, example)
    def _cautions(self) -> Recipe:
        return {"warnings": self.warnings, "notices": self.notices}

    @property
    def warnings(self) -> dict[str, str]:
        """The accuracy gate's warning for each benchmark that has one."""
        return {row["benchmark"]: row["warning"] for row in self.gate.rows("benchmark_gate") if row["warning"]}

    @property
    def partial(self) -> bool:
        return self.scores.output.facts["partial"]

    @property
    def notices(self) -> list[str]:
        """The warnings that hold for all maps: that the study is synthetic, or only partly scored."""
        waves = "Partial map: only {waves} of {waves_planned} waves of documents are scored."
        return [SYNTHETIC] * bool(self.example) + [waves.format(**self.scores.output.facts)] * self.partial


def repeats_array(rows: list[Row], bins: int) -> Array:
    """Turns the rows of `ScoredShards.repeats` into an array over the bins, with 1 for a bin that repeats nothing."""
    repeats = np.ones(bins)
    repeats[[row["bin_id"] - 1 for row in rows]] = [row["repeats"] for row in rows]
    return repeats


def corpus_counts(statistics: Reader) -> Array:
    """How many documents the whole corpus has in each bin."""
    return statistics.table("corpus_bins")["doc_count"].to_numpy().astype(float)


def topic_marginals(maps: Reader, benchmark: str) -> dict[str, float]:
    """The mean z of each topic that has a scored bin, in the taxonomy's order."""
    bins = maps.cached("topic z", lambda: maps.rows("bin_matrices", ["benchmark", "topic", "zscore"]))
    filled = grouped((row for row in bins if row["benchmark"] == benchmark and row["zscore"] is not None), "topic")
    return {topic: fmean(known(rows, "zscore")) for (topic,), rows in filled.items()}


class Scores(Inputs):
    """Each document's score for the benchmarks, and for the probes too if the study keeps an index."""

    for_benchmarks = Input(DocumentScores)
    for_probes = Input(IndexScores, optional=True)

    @property
    def files(self) -> list[Path]:
        return [*self.for_benchmarks.table_files("document_scores"), *self.for_probes.table_files("probe_scores")]


class _Splits(Inputs):
    """The scores of each benchmark and probe, split by document, by query and by projection to show their noise."""

    scores = Uses(Scores)
    bin_scores = Input(QueryBinScores)
    left_out = Input(LeftOut)
    sets = Setting(STUDY.query_sets)

    @stands_for(bin_scores, sets)
    def _by_name(self) -> Recipe:
        return {"query_sets": [(name, self.bin_scores[query_set_key(name)]) for name in self.sets]}

    def of(self, name: str, keep_all: bool = False) -> Evidence:
        """The split scores of one benchmark or probe.

        Copies and documents that hold a test item are left out, unless `keep_all` asks for the paper's definition.
        A benchmark's noise from queries and projections is measured on all documents either way.
        """
        stored = self.bin_scores[query_set_key(name)]
        is_whole = keep_all or KEPT_BIN_ARRAYS not in stored.names
        arrays = load_file(stored.file(QUERY_BIN_ARRAYS if is_whole else KEPT_BIN_ARRAYS))
        counts = arrays["counts"]
        blocks, repeats = self.left_out.cached(("blocks", keep_all), lambda: self._documents(counts.shape[1], keep_all))
        own = blocks.get(name) or Blocks(counts, arrays["halves"].astype(float) * counts)  # a probe has only halves
        return Evidence(replace(own, repeats=repeats), arrays["queries"], arrays["projections"], arrays.get("cells"))

    def _documents(self, bins: int, keep_all: bool) -> tuple[dict[str, Blocks], Array]:
        left_out = [] if keep_all else self.left_out.table(LeftOut.name)["doc_id"].to_pylist()
        counted = (self.scores.for_benchmarks if keep_all else self.left_out).output
        repeats = json.loads(counted.file(REPEATS_FILE).read_text()) if REPEATS_FILE in counted.names else []
        return read_blocks(self.scores.files, bins, left_out), repeats_array(repeats, bins)


class BinMatrices(Stage):
    """The maps of influence by topic and format.

    One row for each benchmark or probe and each bin: the mean and the sum of its documents' scores, and that mean as
    a z score among the bins. The pooled columns shrink a noisy mean towards what its topic and format predict.
    """

    name = asset = "bin_matrices"
    version = 3
    tables = {"bin_matrices": BIN_MATRICES}

    splits = Uses(_Splits)
    corpus = Input(CorpusStatistics)
    captions = Uses(Captions)

    def build(self, out: Path) -> Facts:
        bins, splits, rows = Bins.of(self.captions.taxonomy), self.splits, []
        totals = aggregate_scores(splits.scores.files, len(bins))
        left_out = np.bincount(splits.left_out.table(LeftOut.name)["bin_id"].to_numpy() - 1, minlength=len(bins))
        for name in tracked("Pooling", splits.sets, "maps"):
            if name not in totals:  # a probe whose documents have no scores of their own
                sums = splits.bin_scores[query_set_key(name)].table("bin_sum_scores").to_pandas()
                totals[name] = np.array([sums.doc_count, sums.doc_count * sums.mean_score, np.full(len(bins), np.nan)])
            plain = map_columns(name, totals[name], bins, corpus_counts(self.corpus))
            rows += bins.rows(plain | pooled_columns(splits.of(name), bins) | {"left_out": left_out}, benchmark=name)
        self.write_tables(out, bin_matrices=rows)
        counts, partial = plain["doc_count"], {"partial": True} if self.captions.partial else {}
        return {"maps": len(totals), "filled_bins": int((counts > 0).sum()), "documents": int(counts.sum()), **partial}


class MapEvidence(Inputs):
    """The finished maps, and the split scores from which their noise is measured."""

    maps = Input(BinMatrices)
    splits = Uses(_Splits, through=maps)
    sets = Setting(STUDY.query_sets, through=maps)
    taxonomy = Setting(STUDY.taxonomy, through=maps)

    @property
    def bins(self) -> Bins:
        return Bins.of(self.taxonomy)

    def column(self, column: str) -> dict[str, Array]:
        """One column of `bin_matrices` as an array for each benchmark and probe, with NaN for an empty bin."""
        by_name = self.maps.table("bin_matrices", ["benchmark", column]).to_pandas().groupby("benchmark")[column]
        return {name: by_name.get_group(name).to_numpy() for name in self.sets}

    def each(self, title: str, keep_all: bool = False) -> Iterator[tuple[str, Evidence]]:
        """The name and split scores of each benchmark and probe in turn, under a progress bar with this title."""
        for name in tracked(title, self.sets, "maps"):
            yield name, self.splits.of(name, keep_all)
