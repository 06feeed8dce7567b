"""What can be brought up to date from the stored scores, without a GPU."""

from capprov.graph.pipeline import Pipeline
from capprov.messages.errors import CapprovError

_SCORES = "shard_scores"


def left_alone(pipeline: Pipeline) -> set[str]:
    """GPU stages, the stages that scoring needs, and those that look at the inputs.

    A new look at a changed corpus would put every score out of date, with no way to renew them.
    """
    fixed = {name for name, stage in pipeline.stages.items() if stage.observes or stage.uses_gpu(pipeline.study)}
    return fixed | set(pipeline.order(_SCORES) if _SCORES in pipeline.stages else ())


def reason_to_skip(pipeline: Pipeline) -> str | None:
    """None if re-aggregating would build something."""
    leave = left_alone(pipeline)
    usable: set[str] = set()
    obstacles = []
    for name in pipeline.order():
        try:
            present = [_exists(pipeline, name, key) for key in pipeline.keys(name)]
        except CapprovError:
            present = [False]
        if all(present) or (any(present) and pipeline.may_be_incomplete(name)):
            usable.add(name)
        elif name in leave:
            obstacles.append(f"{name} is not complete, and run_study builds it.")
        elif usable.issuperset(pipeline.deps(name)) and (_SCORES in usable or _SCORES not in pipeline.stages):
            try:  # what would fail a run at every tick, such as scores with no complete wave
                for dep in pipeline.deps(name):
                    pipeline.require_checks(dep)
                pipeline.outputs(name)
            except CapprovError as error:
                obstacles.append(str(error))
            else:
                return None
    if obstacles:
        return f"No input changed that can be used yet: {obstacles[0]}"
    return "No input changed since the matrices and the report were built."


def _exists(pipeline: Pipeline, name: str, key: str) -> bool:
    try:
        return pipeline.output(name, key).exists
    except CapprovError:
        return False
