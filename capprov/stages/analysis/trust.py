"""The stages that say how far to trust each map, and how the maps differ."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.progress import progress
from capprov.report.sections import Row
from capprov.schemas import analysis as schemas
from capprov.stages.analysis import inputs
from capprov.stages.analysis.evidence import read_evidence
from capprov.store.recipes import Recipe


class Stability(Stage):
    """One row for each map and marginal: how much of it is noise, from documents, queries and projections."""

    name = "stability"
    deps = ("bin_matrices",)
    tables = {
        "map_reliability": schemas.MAP_RELIABILITY,
        "map_agreement": schemas.MAP_AGREEMENT,
        "bin_intervals": schemas.BIN_INTERVALS,
        "marginals": schemas.MARGINALS,
    }

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        settings = pipeline.study.analysis.model_dump(include={"draws", "seed", "top_bins"})
        return {"maps": pipeline.output("bin_matrices"), **settings}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.analysis.maps import Bins
        from capprov.analysis.stability import stability_tables
        from capprov.report.trust import reliability_figure, trust_sentence

        settings, names, bins = (
            pipeline.study.analysis,
            list(pipeline.study.query_sets),
            Bins.of(pipeline.study.taxonomy),
        )
        tables: dict[str, list[Row]] = defaultdict(list)
        with progress("Resampling", len(names), "maps") as advance:
            for name, evidence in read_evidence(pipeline, names):
                found = stability_tables(name, evidence, bins, settings.draws, settings.seed, settings.top_bins)
                for table, rows in found.items():
                    tables[table] += rows
                advance(1)
        inputs.write_tables(self, out, tables)
        report = inputs.report_inputs(pipeline, tables)
        maps = report.rows("map_reliability", level="grid")
        inputs.write_summary(out, [*report.notices, *(trust_sentence(report, row) for row in maps)])
        inputs.write_preview(out, report, reliability_figure(report))
        verdicts = [row["verdict"] for row in maps]
        return {f"{verdict}_maps": verdicts.count(verdict) for verdict in dict.fromkeys(verdicts)}


class Contrasts(Stage):
    """One row for each two benchmarks or probes: how their maps correlate. Also Delta, gaps and design differences."""

    name = "contrasts"
    deps = ("bin_matrices",)
    tables = {
        "correlations": schemas.CORRELATIONS,
        "deltas": schemas.DELTAS,
        "gaps": schemas.GAPS,
        "register_loadings": schemas.REGISTER_LOADINGS,
        "leverage": schemas.LEVERAGE,
        "bin_patterns": schemas.BIN_PATTERNS,
        "design_contrasts": schemas.DESIGN_CONTRASTS,
        "design_differences": schemas.DESIGN_DIFFERENCES,
    }

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        settings = pipeline.study.analysis.model_dump(include={"draws", "seed"})
        return {"maps": pipeline.output("bin_matrices"), "design": list(_design(pipeline).items()), **settings}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.analysis import contrasts
        from capprov.analysis.design import bin_patterns, design_tables
        from capprov.analysis.maps import Bins
        from capprov.analysis.noise import noisy_map
        from capprov.report.contrasts import correlation_figure

        draws, seed, bins = (
            pipeline.study.analysis.draws,
            pipeline.study.analysis.seed,
            Bins.of(pipeline.study.taxonomy),
        )
        maps = inputs.bin_columns(pipeline, "zscore")
        benchmarks = {name: maps[name] for name in pipeline.study.benchmarks}
        design = {
            name: place for name, place in _design(pipeline).items() if any(place) and np.isfinite(maps[name]).any()
        }
        halves, noisy, registers = {}, {}, {}
        with progress("Contrasting", len(maps), "maps") as advance:
            for name, evidence in read_evidence(pipeline, maps):
                halves[name], filled = evidence.blocks.halves(), bins[evidence.filled]
                if np.isfinite(maps[name]).any():
                    z = noisy_map(evidence, draws, seed, name).standardized()
                    registers[name] = contrasts.register_noise(z, filled)
                    if name in benchmarks:
                        noisy[name] = z
                advance(1)
        gap_noise = contrasts.gap_noise(noisy, filled)
        tables = {
            "correlations": contrasts.correlations(maps, draws, seed, halves),
            "deltas": contrasts.deltas(benchmarks, bins, draws, seed),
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
        inputs.write_tables(self, out, tables)
        if len(maps) > 1:
            report = inputs.report_inputs(pipeline, tables)
            inputs.write_preview(out, report, correlation_figure(report, list(maps)))
        return {"maps": len(maps), "design_contrasts": len(tables["design_contrasts"])}


def _design(pipeline: Pipeline) -> dict[str, tuple[str | None, str | None]]:
    return {name: (settings.domain, settings.capability) for name, settings in pipeline.study.benchmarks.items()}


class Correctness(Stage):
    """One row for each benchmark or probe: whether the queries answered rightly and wrongly give different maps."""

    name = "correctness"
    deps = ("bin_matrices", "benchmark_results")
    tables = {
        "correctness_tests": schemas.CORRECTNESS_TESTS,
        "correctness_differentials": schemas.CORRECTNESS_DIFFERENTIALS,
    }

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        settings = pipeline.study.analysis.model_dump(include={"draws", "seed"})
        return {"maps": pipeline.output("bin_matrices"), "results": pipeline.outputs("benchmark_results"), **settings}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.analysis.correctness import correctness_tables
        from capprov.analysis.maps import Bins

        draws, seed, bins = (
            pipeline.study.analysis.draws,
            pipeline.study.analysis.seed,
            Bins.of(pipeline.study.taxonomy),
        )
        results, scores = (
            inputs.query_set_outputs(pipeline, stage) for stage in ("benchmark_results", "query_bin_scores")
        )
        tables: dict[str, list[Row]] = defaultdict(list)
        with progress("Splitting by correctness", len(scores), "maps") as advance:
            for name, evidence in read_evidence(pipeline, scores):
                answers = results[name].table("benchmark_queries", ["query_id", "correct"]).to_pylist()
                by_id = {row["query_id"]: row["correct"] for row in answers}
                correct = [by_id[query] for query in scores[name].table("query_bin_rows")["query_id"].to_pylist()]
                queries, filled = evidence.queries[:, evidence.filled], bins[evidence.filled]
                for table, rows in correctness_tables(name, queries, correct, filled, draws, seed).items():
                    tables[table] += rows
                advance(1)
        inputs.write_tables(self, out, tables)
        return {"maps_split": len({row["benchmark"] for row in tables["correctness_differentials"]})}
