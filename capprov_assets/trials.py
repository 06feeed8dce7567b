"""The job that tries one pod of each kind that a study asks for."""

from dataclasses import dataclass, field
from pathlib import Path

import dagster as dg

from capprov.graph.pipeline import Pipeline
from capprov.operations.machine_checks import findings
from capprov.study.operations import PodSettings
from capprov_resources import StudyResource
from capprov_resources.pods import pod_config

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
    """Stages whose pods differ only in how long and how often they run share one."""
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
