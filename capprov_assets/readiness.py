"""The check that ends a deployment: a run with one trial pod of each kind that the study will ask for.

`deploy.sh` runs this module in the webserver's pod.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import dagster as dg
from filelock import FileLock

from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, console
from capprov.operations.machine_checks import findings
from capprov.study.operations import PodSettings
from capprov_assets import remote
from capprov_resources import StudyResource, deployed_study
from capprov_resources.cluster import Outlook
from capprov_resources.pods import pod_config

SHARED = Path("/shared")
_URL = "http://127.0.0.1:3000"
_VERDICTS = {
    Outlook.HOPELESS.value: "error: {key}: {reason}",
    Outlook.BUSY.value: "warning: {key}: not checked. {reason}",
}
_PATIENCE_SECONDS = 20
"""How long the check goes on once no pod that is left can start."""
LOCK_TAG = "capprov/lock"
"""Names a file on the shared volume that another pod holds a lock on."""
LONGEST_SECONDS = 20 * 60
"""A node may have to start and pull the image."""
_WEBSERVER = {
    "topology_key": "kubernetes.io/hostname",
    "label_selector": {"match_labels": {"app": "capprov-webserver"}},
}
# The webserver's pod holds the lock, and one node shares its locks on any volume.
_ANOTHER_NODE = {
    "preferred_during_scheduling_ignored_during_execution": [{"weight": 100, "pod_affinity_term": _WEBSERVER}]
}


@dataclass
class Trial:
    key: str
    """The section of the study that describes the pod."""
    settings: PodSettings
    parts: set[str] = field(default_factory=lambda: {"volume", "store"})

    @property
    def step(self) -> str:
        return f"try_{self.key.rpartition('.')[2]}"


def trials(pipeline: Pipeline) -> list[Trial]:
    """One trial for each kind of pod. Pods that differ only in how long and how often they run are of one kind."""
    compute, found = pipeline.study.compute, dict[str, Trial]()
    for name in sorted(pipeline.order(), key=lambda name: name in compute.stages):
        stage = pipeline.stage(name)
        on_gpu = stage.uses_gpu(pipeline.study)
        key = f"stages.{name}" if name in compute.stages else "gpu" if on_gpu else "cpu"
        same = {"deadline_seconds": LONGEST_SECONDS + 60, "retries": 0, "partitions_per_pod": 1}
        settings = compute.pod(name, on_gpu).model_copy(update=same)
        trial = found.setdefault(repr(settings), Trial(f"compute.{key}", settings))
        trial.parts |= {part for part, wanted in (("gpu", on_gpu), ("inputs", stage.observes)) if wanted}
    return list(found.values())


def _trial_op(trial: Trial) -> dg.OpDefinition:
    config = pod_config(trial.settings)
    config["pod_spec_config"].setdefault("affinity", {})["pod_anti_affinity"] = _ANOTHER_NODE

    @dg.op(name=trial.step, tags={"dagster-k8s/config": config}, out=dg.Out(dg.Nothing))
    def try_pod(context: dg.OpExecutionContext, study: StudyResource) -> None:
        lock = context.run.tags.get(LOCK_TAG, "")
        passed, failed = findings(study.pipeline, Path(lock), trial.parts if lock else trial.parts - {"volume"})
        if failed:
            raise dg.Failure("\n".join(failed))
        context.add_output_metadata({"findings": "; ".join(passed)})

    return try_pod


def build_trial_job(pipeline: Pipeline) -> dg.JobDefinition:
    @dg.job(tags={"dagster/max_retries": 0})
    def try_pods() -> None:
        """Tests the volume, the store, the inputs and the GPU from one pod of each kind."""
        for trial in trials(pipeline):
            _trial_op(trial)()

    return try_pods


def _verdicts(run_id: str, keys: dict[str, str]) -> Iterator[str]:
    """A line for each trial. `keys` has each step's section of the study."""
    stuck, start, last_news = dict[str, str](), time.monotonic(), time.monotonic()
    for run in remote.poll(_URL, run_id):
        for event in run["eventConnection"]["events"]:
            step, kind, last_news = event.get("stepKey"), event["__typename"], time.monotonic()
            if news := re.fullmatch(r"The pod of the step (\w+) ([\w ]+)\. (.*)", event["message"], re.DOTALL):
                console.print(f"{keys.get(news[1], news[1])}: its pod {news[2]}. {news[3]}")
                stuck[news[1]] = _VERDICTS.get(news[2], "").format(key=keys.get(news[1]), reason=news[3])
            elif kind == "ExecutionStepStartEvent":
                stuck[step] = ""
            elif kind == "ExecutionStepOutputEvent":
                yield f"{keys.pop(step)}: {remote.output_text(event)}."
            elif kind == "ExecutionStepFailureEvent":
                yield f"error: {keys.pop(step)}: {remote.failure_text(event)}"
        if run["status"] in remote.ENDS or not keys:
            break
        all_stuck = all(map(stuck.get, keys)) and time.monotonic() - last_news > _PATIENCE_SECONDS
        if all_stuck or time.monotonic() - start > LONGEST_SECONDS:
            remote.client(_URL).terminate_run(run_id)
            break
    yield from (
        stuck.get(step) or f"error: {key}: its pod did not finish in the run {run_id}." for step, key in keys.items()
    )


def main() -> bool:
    pipeline, is_sound = deployed_study(), True
    compute = pipeline.study.compute
    if (size := shutil.disk_usage(SHARED).total) < 0.9 * compute.volume_bytes:  # a filesystem takes its own share
        console.print(f"warning: {SHARED} holds {size / 2**30:,.0f} GiB, and compute.volume is {compute.volume}.")
    subprocess.run(
        ["dagster", "instance", "concurrency", "set", compute.gpu.pool, str(compute.gpu.max_pods)], check=True
    )
    remote.client(_URL).reload_repository_location("capprov")  # the webserver may have started before it
    if "--no-pods" not in sys.argv:
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=SHARED) as folder, FileLock(lock := f"{folder}/lock"):
            run_id = remote.launch(_URL, "try_pods", tags={LOCK_TAG: lock})
            for line in _verdicts(run_id, {trial.step: trial.key for trial in trials(pipeline)}):
                console.print(line)
                is_sound &= not line.startswith("error: ")
    return is_sound


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except (CapprovError, OSError) as error:
        sys.exit(f"error: {error}")
