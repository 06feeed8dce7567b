"""The stage that turns finished runs into outcomes, summaries and tests."""

from pathlib import Path

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Check, CheckResult, Facts, Stage
from capprov.report.sections import Figure, Table
from capprov.schemas import unlearning as schemas
from capprov.stages.analysis.inputs import labelling, report_inputs, write_preview, write_summary, write_tables
from capprov.stages.unlearning.inputs import ROUNDS, file_rows, finished_runs, outcome_rows, topic_marginals
from capprov.store.recipes import Recipe
from capprov.study import Study
from capprov.unlearning.outcomes import Row, curves, failed_controls, grouped, means_over_seeds, scaling, topic_damage
from capprov.unlearning.stops import EXPLANATIONS, FAILURES

_SUMMARY_ROWS = 12


def _runs_gave_results(pipeline: Pipeline) -> CheckResult:
    runs = [row for row, _ in finished_runs(pipeline)]
    failed = grouped((row for row in runs if row["stop_reason"] in FAILURES), "stop_reason")
    notes = [
        f"{len(rows)} of {len(runs)} runs have no result, such as {rows[0]['run']}: {EXPLANATIONS[reason]}."
        for (reason,), rows in failed.items()
    ]
    if consequence := failed_controls(runs):
        notes.append(consequence)
    return CheckResult(not failed, " ".join(notes) or f"All {len(runs)} runs have a result.")


class UnlearningOutcomes(Stage):
    """One row for each unlearning run and benchmark: accuracy before and after, and gamma net of the null control."""

    name = "unlearning_outcomes"
    version = 2
    deps = ("unlearning_runs", "followup_runs", "unlearning_baseline", "bin_matrices")
    tables = {
        "unlearning_outcomes": schemas.OUTCOMES,
        "unlearning_matrix": schemas.MATRIX,
        "unlearning_curves": schemas.CURVES,
        "unlearning_perplexities": schemas.PERPLEXITIES,
        "unlearning_selectivity": schemas.SELECTIVITY,
        "unlearning_scaling": schemas.SCALING,
        "unlearning_paired_tests": schemas.PAIRED_TESTS,
        "unlearning_subtasks": schemas.SUBTASKS,
        "unlearning_pooled": schemas.POOLED,
        "unlearning_agreement": schemas.AGREEMENT,
    }
    checks = (Check("runs_gave_results", "Every run ended by a stopping rule.", _runs_gave_results, blocking=False),)

    def enabled(self, study: Study) -> bool:
        return study.unlearning is not None

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        rounds = [pipeline.outputs(stage) for names in ROUNDS.items() for stage in names if stage in pipeline.stages]
        baseline, maps = pipeline.output("unlearning_baseline"), pipeline.output("bin_matrices")
        return {"rounds": rounds, "baseline": baseline, "maps": maps, **labelling(pipeline)}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        tables = _summarise(pipeline)
        write_tables(self, out, tables)
        _write_previews(pipeline, tables, out)
        reasons = [rows[0]["stop_reason"] for rows in grouped(tables["unlearning_outcomes"], "run").values()]
        return {"runs": len(reasons), "without_result": sum(reason in FAILURES for reason in reasons)}


def _summarise(pipeline: Pipeline) -> dict[str, list[Row]]:
    from capprov.unlearning.inference import agreement, paired_tests, pooled_subtasks

    finished, rows = list(finished_runs(pipeline)), outcome_rows(pipeline)
    outcomes = [row for row in rows if row["subset"] is None]
    subtasks = [row for row in rows if row["subset"] is not None]
    accuracies = {row["run"]: file_rows(output, schemas.ACCURACIES_FILE) for row, output in finished}
    means = means_over_seeds(row for row in outcomes if row["experiment"] != "null_control")
    return {
        "unlearning_outcomes": outcomes,
        "unlearning_matrix": [row for row in means if row["experiment"] == "single_topic"],
        "unlearning_curves": curves(
            [row for row, _ in finished], accuracies, pipeline.table("unlearning_baseline").to_pylist()
        ),
        "unlearning_perplexities": [
            row | check for row, output in finished for check in file_rows(output, schemas.CHECKS_FILE)
        ],
        "unlearning_selectivity": means,
        "unlearning_scaling": scaling(means),
        "unlearning_paired_tests": paired_tests(outcomes),
        "unlearning_subtasks": subtasks,
        "unlearning_pooled": pooled_subtasks(subtasks),
        "unlearning_agreement": [
            {"benchmark": name, **agreement(topic_marginals(pipeline, name), topic_damage(outcomes, name))}
            for (name,) in grouped(outcomes, "benchmark")
        ],
    }


def _write_previews(pipeline: Pipeline, tables: dict[str, list[Row]], out: Path) -> None:
    from capprov.report.unlearning import unlearning_section

    inputs = report_inputs(pipeline, tables)
    section = unlearning_section(inputs)
    sentences = list(section.findings)
    for block in section.blocks:
        if isinstance(block, Figure):
            write_preview(out, inputs, block)
        elif isinstance(block, Table):
            cells = (zip(block.columns, row, strict=True) for row in block.rows[:_SUMMARY_ROWS])
            sentences += [f"{block.title}. {'; '.join(map(': '.join, row))}" for row in cells]
    write_summary(out, sentences)
