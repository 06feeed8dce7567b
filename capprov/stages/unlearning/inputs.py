"""What several unlearning stages read from the study and the store."""

from collections.abc import Iterator
from statistics import fmean

from capprov.graph.pipeline import Pipeline
from capprov.schemas.unlearning import ACCURACIES_FILE
from capprov.store import Output
from capprov.study import Study
from capprov.study.attribution import Precision
from capprov.study.unlearning import RANKED_EXPERIMENTS, UnlearningSettings
from capprov.unlearning.outcomes import Row, final_outcomes, grouped, known

ROUNDS = {"unlearning_plan": "unlearning_runs", "followup_plan": "followup_runs"}


def section(study: Study) -> UnlearningSettings:
    assert study.unlearning is not None
    return study.unlearning


def guides(study: Study) -> list[str]:
    return section(study).guides or list(study.benchmarks)


def precision(study: Study) -> Precision:
    return section(study).trainer.precision or study.attribution.precision


def followup_experiments(study: Study) -> list[str]:
    """Those that wait for the single-topic outcomes."""
    if study.unlearning is None or study.unlearning.rank_topics_by != "damage":
        return []
    return [name for name in study.unlearning.experiments if name in RANKED_EXPERIMENTS]


def topic_marginals(pipeline: Pipeline, benchmark: str) -> dict[str, float]:
    """The mean z of each topic that has a scored bin, in the taxonomy's order."""
    bins = pipeline.cached(
        "topic z", lambda: pipeline.table("bin_matrices", ["benchmark", "topic", "zscore"]).to_pylist()
    )
    filled = grouped((row for row in bins if row["benchmark"] == benchmark and row["zscore"] is not None), "topic")
    return {topic: fmean(known(rows, "zscore")) for (topic,), rows in filled.items()}


def finished_runs(pipeline: Pipeline, *plans: str) -> Iterator[tuple[Row, Output]]:
    """Each run's row of its plan joined with its summary, and its output. By default, of every round."""
    for plan in plans or [name for name in ROUNDS if name in pipeline.stages]:
        for planned in pipeline.table(plan).to_pylist():
            output = pipeline.output(ROUNDS[plan], planned["run"])
            yield planned | output.table(ROUNDS[plan]).to_pylist()[0], output


def file_rows(output: Output, name: str) -> list[Row]:
    return output.table(name.removesuffix(".parquet")).to_pylist()


def outcome_rows(pipeline: Pipeline, *plans: str) -> list[Row]:
    finished = list(finished_runs(pipeline, *plans))
    accuracies = {row["run"]: file_rows(output, ACCURACIES_FILE) for row, output in finished}
    return final_outcomes([row for row, _ in finished], accuracies, pipeline.table("unlearning_baseline").to_pylist())
