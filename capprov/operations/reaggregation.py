"""What can be brought up to date from the stored scores, without a GPU."""

from capprov.graph.graph import Graph
from capprov.graph.planner import Planner
from capprov.messages import NotBuilt
from capprov.stages.attribution.documents import ShardScores

_UP_TO_DATE = "No input changed since the matrices and the report were built."


def frozen_stages(graph: Graph) -> set[str]:
    """GPU stages, the stages that scoring needs, and those that look at the inputs.

    A new look at a changed corpus would put every score out of date, with no way to renew them.
    """
    fixed = {name for name, stage in graph.stages.items() if stage.observes or stage.uses_gpu(graph.study)}
    scoring = graph.order(ShardScores.name) if graph.study.model else graph.order()
    return fixed | {name for name in scoring if ShardScores.partitions not in graph.stage(name).limits}


def reason_to_skip(graph: Graph) -> str | None:
    """None if re-aggregating would build something."""
    frozen, planner, obstacles = frozen_stages(graph), Planner(graph), []
    for name in graph.order():
        if obstacle := planner.obstacle(name) or (planner.unusable(name) if name in frozen else None):
            planner.block(name, obstacle)
            obstacles.append(obstacle)
        elif name not in frozen and planner.step(name).todo and not planner.unusable(ShardScores.name):
            return None
    for obstacle in obstacles:
        if isinstance(obstacle, NotBuilt):
            return f"No input changed that can be used yet: {obstacle.stage} is not complete, and run_study builds it."
        return f"No input changed that can be used yet: {obstacle}"
    return _UP_TO_DATE


def reason_not_to_run(graph: Graph) -> str | None:
    """None if a run of the whole study would build something. What has failed would only fail at every tick."""
    planner, problems = Planner(graph), list[str]()
    for name in graph.order():
        if obstacle := (step := planner.step(name)).obstacle:
            planner.block(name, obstacle)
            problems.append(str(obstacle))
        for key in (key for key in step.todo if key not in step.stored):
            if graph.stage(name).observes or not (cause := graph.failure(name, key)):
                return None
            problems.append(f"{name} failed, and run_study tries it again: {cause}")
    return f"Nothing new can be built: {problems[0]}" if problems else _UP_TO_DATE
