"""What can be brought up to date from the stored scores, without a GPU."""

from collections.abc import Collection

from capprov.graph.graph import Graph
from capprov.graph.planner import Planner, Step
from capprov.messages import CapprovError, NotBuilt
from capprov.stages.attribution.documents import ShardScores


def frozen_stages(graph: Graph) -> set[str]:
    """GPU stages, the stages that scoring needs, and those that look at the inputs.

    A new look at a changed corpus would put every score out of date, with no way to renew them.
    """
    fixed = {name for name, stage in graph.stages.items() if stage.observes or stage.uses_gpu(graph.study)}
    scoring = graph.order(ShardScores.name) if graph.study.model else graph.order()
    return fixed | {name for name in scoring if ShardScores.partitions not in graph.stage(name).limits}


def reason_to_skip(graph: Graph, frozen: Collection[str]) -> str | None:
    """None if a run that takes the `frozen` stages as they are would build something.

    What has failed with the same settings and inputs does not count, since it would fail at every tick.
    """
    planner, problems = Planner(graph), list[str]()
    for name in graph.order():
        step = Step(obstacle=planner.obstacle(name) or planner.unusable(name)) if name in frozen else planner.step(name)
        if obstacle := step.obstacle:
            planner.block(name, obstacle)
            problems.append(f"{obstacle.stage} is not complete." if isinstance(obstacle, NotBuilt) else str(obstacle))
        for key in (key for key in step.todo if key not in step.stored):
            if cause := graph.failure(name, key):
                problems.append(f"{name} failed: {cause}")
                if not graph.stage(name).partial:  # Dagster starts no partition of the stages after it
                    planner.block(name, CapprovError(cause))
            elif not (frozen and planner.unusable(ShardScores.name)):
                return None
    if problems:
        return f"No input changed that can be used yet. {problems[0]} The job run_study builds what is missing."
    return "No input changed since the matrices and the report were built."
