"""The stages that plan the second round of runs, and turn the finished runs into outcomes and tests."""

from pathlib import Path

import numpy as np

from capprov.graph import (
    STUDY,
    CheckResult,
    Facts,
    Input,
    Inputs,
    Partitions,
    Reader,
    Recipe,
    Stage,
    Uses,
    check,
    stands_for,
    when_on,
)
from capprov.schemas import Row, grouped
from capprov.schemas import unlearning as schemas
from capprov.schemas.unlearning import ACCURACIES_FILE, PLAN, RUNS, SETS
from capprov.stages.analysis.matrices import BinMatrices, Captions, topic_marginals
from capprov.stages.unlearning.baseline import UnlearningBaseline
from capprov.stages.unlearning.plans import UnlearningPlan
from capprov.stages.unlearning.runs import UnlearningRuns, planned_runs
from capprov.store import Output
from capprov.unlearning.outcomes import (
    EXPLANATIONS,
    FAILURES,
    curves,
    failed_controls,
    final_outcomes,
    means_over_seeds,
    scaling,
    topic_damage,
)
from capprov.unlearning.plan import leading


# With `rank_topics_by: damage`, runs take their topics from the single-topic outcomes, so they are planned after those.
def file_rows(output: Output, name: str) -> list[Row]:
    return output.table(name.removesuffix(".parquet")).to_pylist()


class FirstRound(Inputs):
    plan = Input(UnlearningPlan)
    runs = Input(UnlearningRuns)
    baseline = Input(UnlearningBaseline)

    @stands_for(plan, runs)
    def _outputs(self) -> Recipe:
        return {"rounds": [reader.outputs for readers in self.rounds() for reader in readers]}

    def rounds(self) -> list[tuple[Reader, Reader]]:
        return [(self.plan, self.runs)]

    def finished(self) -> list[tuple[Row, Output]]:
        """Each run's row of its plan joined with its summary, and its output."""
        return [
            (planned | file_rows(runs[key], runs.stage.name)[0], runs[key])
            for plan, runs in self.rounds()
            for key, planned in planned_runs(plan).items()
        ]

    def accuracies(self) -> tuple[list[Row], dict[str, list[Row]], list[Row]]:
        """The runs, each one's accuracies, and the baseline's."""
        finished = self.finished()
        by_run = {row["run"]: file_rows(output, ACCURACIES_FILE) for row, output in finished}
        return [row for row, _ in finished], by_run, self.baseline.rows("unlearning_baseline")


class FollowupPlan(UnlearningPlan):
    """Further runs on the topics that mattered most.

    One row for each unlearning run whose topics are those that did the most damage when forgotten singly.
    """

    name = "followup_plan"
    tables = {name: PLAN, "followup_sets": SETS}
    only_if = when_on(STUDY.unlearning).followup_experiments  # type: ignore[assignment]

    first = Uses(FirstRound)

    @stands_for(first)
    def _ranking(self) -> Recipe:
        """Only the order of the topics and the null controls count, and the recipe already has those."""
        return {}

    def _experiments(self) -> list[str]:
        return self.settings.followup_experiments

    @property
    def _earlier_controls(self) -> list[list[str]]:
        runs = planned_runs(self.first.plan).values()
        return list({row["target"]: row["topics"] for row in runs if row["experiment"] == "null_control"}.values())

    def _ranked_topics(self, guide: str) -> list[str]:
        """Attribution breaks ties, and orders the topics that have no outcome, which come last."""
        damage = topic_damage(self.first.runs.cached("rows", lambda: final_outcomes(*self.first.accuracies())), guide)
        return leading({topic: damage.get(topic, -np.inf) for topic in super()._ranked_topics(guide)})


class FollowupRuns(UnlearningRuns):
    """The models that forgot the leading topics.

    One row for each unlearning run whose topics came from the single-topic outcomes.
    """

    name = "followup_runs"
    tables = {name: RUNS}
    partitions = Partitions(name, lambda plan: list(planned_runs(plan)), FollowupPlan)

    plan = Input(FollowupPlan)


class AllRounds(FirstRound):
    followup_plan = Input(FollowupPlan, optional=True)
    followup_runs = Input(FollowupRuns, optional=True)

    @stands_for(FirstRound.plan, FirstRound.runs, followup_plan, followup_runs)
    def _outputs(self) -> Recipe:
        return super()._outputs

    def rounds(self) -> list[tuple[Reader, Reader]]:
        return super().rounds() + [(self.followup_plan, self.followup_runs)] * self.followup_plan.on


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
