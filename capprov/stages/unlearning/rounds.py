"""The second round of runs, and reading the finished runs of both.

With `rank_topics_by: damage`, runs take their topics from the single-topic outcomes, so they are planned after those.
"""

import numpy as np

from capprov.graph import STUDY, Input, Inputs, Partitions, Reader, Recipe, Uses, stands_for, when_on
from capprov.schemas.rows import Row
from capprov.schemas.unlearning import ACCURACIES_FILE, PLAN, RUNS, SETS
from capprov.stages.unlearning.baseline import UnlearningBaseline
from capprov.stages.unlearning.plans import UnlearningPlan
from capprov.stages.unlearning.runs import UnlearningRuns, planned_runs
from capprov.store import Output
from capprov.unlearning.outcomes import final_outcomes, topic_damage
from capprov.unlearning.plan import leading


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
