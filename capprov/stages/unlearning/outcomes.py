"""The stage that turns finished runs into outcomes, summaries and tests."""

from pathlib import Path

from capprov.graph import CheckResult, Facts, Input, Stage, Uses, check
from capprov.schemas import unlearning as schemas
from capprov.schemas.rows import grouped
from capprov.stages.analysis.matrices import BinMatrices, Captions, topic_marginals
from capprov.stages.unlearning.rounds import AllRounds, file_rows
from capprov.unlearning.outcomes import curves, failed_controls, final_outcomes, means_over_seeds, scaling, topic_damage
from capprov.unlearning.stops import EXPLANATIONS, FAILURES


class UnlearningOutcomes(Stage):
    """What forgetting did to each benchmark.

    One row for each unlearning run and benchmark: accuracy before and after, and gamma net of the null control.
    """

    name = asset = "unlearning_outcomes"
    version = 4
    tables = schemas.OUTCOMES

    rounds = Uses(AllRounds)
    maps = Input(BinMatrices)
    captions = Uses(Captions)

    def build(self, out: Path) -> Facts:
        from capprov.unlearning.inference import agreement, paired_tests, pooled_subtasks, with_outlier_z

        rows = final_outcomes(*(accuracies := self.rounds.accuracies()))
        outcomes = [row for row in rows if row["subset"] is None]
        subtasks = [row for row in rows if row["subset"] is not None]
        means = means_over_seeds(row for row in outcomes if row["experiment"] != "null_control")
        self.write_tables(
            out,
            unlearning_outcomes=outcomes,
            unlearning_matrix=with_outlier_z([row for row in means if row["experiment"] == "single_topic"]),
            unlearning_curves=curves(*accuracies),
            unlearning_perplexities=[
                row | step for row, output in self.rounds.finished() for step in file_rows(output, schemas.CHECKS_FILE)
            ],
            unlearning_selectivity=means,
            unlearning_scaling=scaling(means),
            unlearning_paired_tests=paired_tests(outcomes),
            unlearning_subtasks=subtasks,
            unlearning_pooled=pooled_subtasks(subtasks),
            unlearning_agreement=[
                {"benchmark": name, **agreement(topic_marginals(self.maps, name), topic_damage(outcomes, name))}
                for (name,) in grouped(outcomes, "benchmark")
            ],
        )
        reasons = [own[0]["stop_reason"] for own in grouped(outcomes, "run").values()]
        return {"runs": len(reasons), "without_result": sum(reason in FAILURES for reason in reasons)}

    @check("Every run ended by a stopping rule.", blocking=False)
    def runs_gave_results(self) -> CheckResult:
        runs = [row for row, _ in self.rounds.finished()]
        failed = grouped((row for row in runs if row["stop_reason"] in FAILURES), "stop_reason")
        notes = [
            f"{len(rows)} of {len(runs)} runs have no result, such as {rows[0]['run']}: {EXPLANATIONS[reason]}."
            for (reason,), rows in failed.items()
        ]
        if consequence := failed_controls(runs):
            notes.append(consequence)
        return CheckResult(not failed, " ".join(notes) or f"All {len(runs)} runs have a result.")
