"""The stages that say how far to trust each map, and how the maps differ."""

from pathlib import Path
from typing import Any

import numpy as np

from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.schemas import analysis as schemas
from capprov.stages.analysis.matrices import MapEvidence
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.evaluation.results import BenchmarkResults


class _Resampling(Stage):
    evidence = Uses(MapEvidence)
    draws = Setting(STUDY.analysis.draws)
    seed = Setting(STUDY.analysis.seed)

    def _joined(self, parts: list[dict[str, list[Any]]]) -> dict[str, list[Any]]:
        return {table: [row for part in parts for row in part.get(table, ())] for table in self.tables}


class Stability(_Resampling):
    """How far each map can be trusted.

    One row for each map and marginal: how much of it is noise, from documents, queries and projections.
    """

    name = "stability"
    asset = "bin_matrices"
    version = 3
    tables = schemas.STABILITY

    top_bins = Setting(STUDY.analysis.top_bins)

    def build(self, out: Path) -> Facts:
        from capprov.analysis.stability import stability_tables

        bins, maps = self.evidence.bins, self.evidence.each("Resampling")
        tables = self._joined([stability_tables(*one, bins, self.draws, self.seed, self.top_bins) for one in maps])
        self.write_tables(out, **tables)
        verdicts = [row["verdict"] for row in tables["map_reliability"] if row["level"] == "grid"]
        return {f"{verdict}_maps": verdicts.count(verdict) for verdict in dict.fromkeys(verdicts)}


class Contrasts(_Resampling):
    """How the benchmarks' maps differ.

    One row for each two benchmarks or probes: how their maps correlate. Also Delta, gaps and design differences.
    """

    name = "contrasts"
    asset = "bin_matrices"
    version = 2
    tables = schemas.CONTRASTS

    benchmarks = Setting(STUDY.benchmarks)

    @stands_for(benchmarks)
    def _places(self) -> Recipe:
        return {"design": [(name, (own.domain, own.capability)) for name, own in self.benchmarks.items()]}

    def build(self, out: Path) -> Facts:
        from capprov.analysis import contrasts
        from capprov.analysis.design import bin_patterns, design_tables
        from capprov.analysis.noise import noisy_map

        draws, seed, bins, maps = self.draws, self.seed, self.evidence.bins, self.evidence.column("zscore")
        benchmarks = {name: maps[name] for name in self.benchmarks}
        design = {name: place for name, place in self._places["design"] if any(place) and np.isfinite(maps[name]).any()}
        halves, noisy, registers = {}, {}, {}
        for name, evidence in self.evidence.each("Contrasting", keep_all=True):
            halves[name], filled = evidence.blocks.halves(), bins[evidence.filled]
            if np.isfinite(maps[name]).any():
                z = noisy_map(evidence, draws, seed, name).standardized()
                registers[name] = contrasts.register_noise(z, filled)
                if name in benchmarks:
                    noisy[name] = z
        gap_noise, delta_noise = contrasts.gap_noise(noisy, filled), contrasts.delta_noise(noisy, filled)
        tables = {
            "correlations": contrasts.correlations(maps, draws, seed, halves),
            "deltas": [
                row | delta_noise.get((row["benchmark"], row["level"]), {})
                for row in contrasts.deltas(benchmarks, bins, draws, seed)
            ],
            "gaps": [
                row | gap_noise[row["benchmark"], row["axis"], row["label"]]
                for row in contrasts.gaps(benchmarks, bins, draws, seed)
            ],
            "register_loadings": [
                row | registers[row["benchmark"]] for row in contrasts.register_loadings(maps, bins, draws, seed)
            ],
            "leverage": contrasts.leverage(benchmarks, bins),
            "bin_patterns": bin_patterns(benchmarks, {name: place[0] for name, place in design.items()}, bins),
            **design_tables(design, noisy, filled),
        }
        self.write_tables(out, **tables)
        return {"maps": len(maps), "design_contrasts": len(tables["design_contrasts"])}


class Correctness(_Resampling):
    """Maps of right answers against wrong ones.

    One row for each benchmark or probe: whether the queries answered rightly and wrongly give different maps.
    """

    name = "correctness"
    version = 2
    tables = schemas.CORRECTNESS

    results = Input(BenchmarkResults)

    def build(self, out: Path) -> Facts:
        from capprov.analysis.correctness import correctness_tables

        bins, parts = self.evidence.bins, []
        for name, evidence in self.evidence.each("Splitting by correctness", keep_all=True):
            answers = self.results[query_set_key(name)].table("benchmark_queries", ["query_id", "correct"]).to_pylist()
            by_id = {row["query_id"]: row["correct"] for row in answers}
            ids = self.evidence.splits.bin_scores[query_set_key(name)].table("query_bin_rows")["query_id"].to_pylist()
            queries, filled = evidence.queries[:, evidence.filled], bins[evidence.filled]
            parts.append(correctness_tables(name, queries, [by_id[id] for id in ids], filled, self.draws, self.seed))
        self.write_tables(out, **(tables := self._joined(parts)))
        return {"maps_split": len({row["benchmark"] for row in tables["correctness_differentials"]})}
