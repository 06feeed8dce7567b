"""The stages that say how far to trust each map, and how the maps differ."""

from pathlib import Path

import numpy as np

from capprov.analysis import contrasts
from capprov.analysis.noise import noisy_map
from capprov.analysis.patterns import bin_patterns, correctness_tables, design_tables
from capprov.analysis.support import stability_tables
from capprov.graph import STUDY, CheckResult, Facts, Input, Recipe, Setting, Stage, Uses, check, stands_for
from capprov.schemas import Row
from capprov.schemas import analysis as schemas
from capprov.schemas.corpus import PLANTED_RANKS
from capprov.stages.analysis.matrices import BinMatrices, MapEvidence
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.evaluation.results import BenchmarkResults
from capprov.stages.example import ExampleInputs


class _Resampling(Stage):
    """The base of the stages that measure noise by drawing documents, queries and projections again."""

    evidence = Uses(MapEvidence)
    draws = Setting(STUDY.analysis.draws)
    seed = Setting(STUDY.analysis.seed)

    def _joined(self, parts: list[dict[str, list[Row]]]) -> dict[str, list[Row]]:
        return {table: [row for part in parts for row in part.get(table, ())] for table in self.tables}


class Stability(_Resampling):
    """How far each map can be trusted.

    One row for each map, and for its means by topic and by format: how much of it is noise from the choice of
    documents, queries and projections. Other tables give each region an interval, and say whether it stands out.
    """

    name = "stability"
    asset = "bin_matrices"
    version = 3
    tables = schemas.STABILITY

    top_bins = Setting(STUDY.analysis.top_bins)

    def build(self, out: Path) -> Facts:
        bins, maps = self.evidence.bins, self.evidence.each("Resampling")
        tables = self._joined([stability_tables(*one, bins, self.draws, self.seed, self.top_bins) for one in maps])
        self.write_tables(out, **tables)
        verdicts = [row["verdict"] for row in tables["map_reliability"] if row["level"] == "grid"]
        return {f"{verdict}_maps": verdicts.count(verdict) for verdict in dict.fromkeys(verdicts)}


class Contrasts(_Resampling):
    """How the benchmarks' maps differ.

    One row for each two benchmarks or probes: how their maps correlate. Other tables say whether one benchmark stands
    apart from the rest, and in which topics, formats and bins the maps differ.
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
        draws, seed, bins, maps = self.draws, self.seed, self.evidence.bins, self.evidence.column("zscore")
        benchmarks = {name: maps[name] for name in self.benchmarks}
        design = {name: place for name, place in self._places["design"] if any(place) and np.isfinite(maps[name]).any()}
        halves, noisy, registers = {}, {}, []
        for name, evidence in self.evidence.each("Contrasting", keep_all=True):
            halves[name], filled = evidence.blocks.halves(), bins[evidence.filled]
            if np.isfinite(z := maps[name][evidence.filled]).any():
                own = noisy_map(evidence, draws, seed, name).standardized()
                registers += contrasts.register_rows(name, z, own, filled, draws, seed)
                if name in benchmarks:
                    noisy[name] = own
        gap_noise, delta_noise = contrasts.gap_noise(noisy, filled), contrasts.delta_noise(noisy, filled)
        deltas, gaps = contrasts.deltas(benchmarks, bins, draws, seed), contrasts.gaps(benchmarks, bins, draws, seed)
        tables = {
            "correlations": contrasts.correlations(maps, draws, seed, halves),
            "deltas": [row | delta_noise.get((row["benchmark"], row["level"]), {}) for row in deltas],
            "gaps": [row | gap_noise[row["benchmark"], row["axis"], row["label"]] for row in gaps],
            "register_loadings": registers,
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
        bins, parts = self.evidence.bins, []
        for name, evidence in self.evidence.each("Splitting by correctness", keep_all=True):
            answers = self.results[query_set_key(name)].table("benchmark_queries", ["query_id", "correct"]).to_pylist()
            by_id = {row["query_id"]: row["correct"] for row in answers}
            ids = self.evidence.splits.bin_scores[query_set_key(name)].table("query_bin_rows")["query_id"].to_pylist()
            queries, filled = evidence.queries[:, evidence.filled], bins[evidence.filled]
            parts.append(correctness_tables(name, queries, [by_id[id] for id in ids], filled, self.draws, self.seed))
        self.write_tables(out, **(tables := self._joined(parts)))
        return {"maps_split": len({row["benchmark"] for row in tables["correctness_differentials"]})}


class PlantedRanks(Stage):
    """Whether the planted bins were found.

    One row for each benchmark of the synthetic example: where attribution ranked the bin that taught it.
    """

    name = "planted_ranks"
    asset = "bin_matrices"
    tables = {"planted_ranks": PLANTED_RANKS}
    announces = True

    planted = Input(ExampleInputs)
    maps = Input(BinMatrices)
    sets = Setting(STUDY.query_sets, through=maps)

    def build(self, out: Path) -> Facts:
        bins = self.maps.rows("bin_matrices", ["benchmark", "topic", "format", "zscore"])
        rows = [
            _rank(planted, [row for row in bins if row["benchmark"] == planted["benchmark"]])
            for planted in self.planted.rows("planted_bins")
            if planted["benchmark"] in self.sets
        ]
        self.write_tables(out, planted_ranks=rows)
        (out / "summary.md").write_text(_summary(rows))
        return {"ranked_first": sum(row["rank"] == 1 for row in rows), "benchmarks": len(rows)}

    @check("Each planted bin ranks first.", blocking=False)
    def planted_bins_lead(self) -> CheckResult:
        rows = self.own.table("planted_ranks").to_pylist()
        places = ", ".join(f"{row['benchmark']} {row['rank'] or 'unscored'} of {row['bins']}" for row in rows)
        message = f"Ranks of the synthetic example's planted bins: {places}."
        return CheckResult(all(row["rank"] == 1 for row in rows), message)


def _rank(planted: Row, bins: list[Row]) -> Row:
    others = {(row["topic"], row["format"]): row["zscore"] for row in bins if row["zscore"] is not None}
    scored = len(others)
    own = others.pop((planted["topic"], planted["format"]), None)
    rank = None if own is None else 1 + sum(z >= own for z in others.values())
    best_other = max(others.values(), default=None)
    return {**planted, "rank": rank, "bins": scored, "zscore": own, "best_other_zscore": best_other}


def _summary(rows: list[Row]) -> str:
    lines = [
        "The corpus, the model and the benchmarks are synthetic. Each benchmark is taught in one bin.\n",
        "| Benchmark | Planted bin | Rank | z | Best other z |",
        "| --- | --- | --- | --- | --- |",
    ]
    for row in rows:
        own, other = ("none" if z is None else f"{z:.1f}" for z in (row["zscore"], row["best_other_zscore"]))
        place = f"{row['rank']} of {row['bins']}" if row["rank"] else "unscored"
        lines.append(f"| {row['benchmark']} | {row['topic']} / {row['format']} | {place} | {own} | {other} |")
    return "\n".join(lines) + "\n"
