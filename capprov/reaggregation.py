"""What can be brought up to date from the stored scores, without a GPU."""

from capprov.errors import CapprovError
from capprov.pipeline import Pipeline

_SCORES = "shard_scores"


def left_alone(run: Pipeline) -> set[str]:
    """GPU stages, the stages that scoring needs, and those that look at the inputs.

    A new look at a changed corpus would put every score out of date, with no way to renew them.
    """
    fixed = {name for name, stage in run.stages.items() if stage.observes or stage.uses_gpu(run.study)}
    return fixed | set(run.order(_SCORES) if _SCORES in run.stages else ())


def reason_to_skip(run: Pipeline) -> str | None:
    """None if re-aggregating would build something."""
    leave = left_alone(run)
    usable: set[str] = set()
    obstacles = []
    for name in run.order():
        try:
            present = [_exists(run, name, key) for key in run.keys(name)]
        except CapprovError:
            present = [False]
        if all(present) or (any(present) and run.may_be_incomplete(name)):
            usable.add(name)
        elif name in leave:
            obstacles.append(f"{name} is not complete, and run_study builds it.")
        elif usable.issuperset(run.deps(name)) and (_SCORES in usable or _SCORES not in run.stages):
            try:  # what would fail a run at every tick, such as scores with no complete wave
                for dep in run.deps(name):
                    run.require_checks(dep)
                run.outputs(name)
            except CapprovError as error:
                obstacles.append(str(error))
            else:
                return None
    if obstacles:
        return f"No input changed that can be used yet: {obstacles[0]}"
    return "No input changed since the matrices and the report were built."


def _exists(run: Pipeline, name: str, key: str) -> bool:
    try:
        return run.output(name, key).exists
    except CapprovError:
        return False
