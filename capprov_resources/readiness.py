"""The check that ends a deployment. It sizes the GPU pool, and starts a trial pod of each kind.

`deploy.sh` runs this module in the code location's pod.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import dagster as dg
from filelock import FileLock
from kubernetes import client

from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, console
from capprov.study.operations import PodSettings
from capprov_resources.cluster import causes_of_death, delete_job, last_lines, pods_of
from capprov_resources.internals import job_like_a_step
from capprov_resources.pods import pod_config
from capprov_resources.scheduling import Outlook, Wait, why_waiting
from capprov_resources.study import deployed_study
from capprov_resources.trial import FINDINGS

SHARED = Path("/shared")
_PATIENCE_SECONDS = 60
"""An autoscaler looks at waiting pods every 10 seconds."""
_LONGEST_SECONDS = 20 * 60
"""A node may have to start and pull the image."""
_ANOTHER_NODE = {  # than this pod's, since one node shares its locks on any volume
    "preferred_during_scheduling_ignored_during_execution": [
        {
            "weight": 100,
            "pod_affinity_term": {
                "topology_key": "kubernetes.io/hostname",
                "label_selector": {"match_labels": {"app": "capprov-code"}},
            },
        }
    ]
}


@dataclass
class Trial:
    key: str
    """The section of the study that describes the pod."""
    settings: PodSettings
    parts: set[str] = field(default_factory=lambda: {"volume", "store"})
    job: str = field(default_factory=lambda: f"capprov-trial-{uuid.uuid4().hex[:8]}")
    wait: Wait | None = None
    stuck_since: float = field(default_factory=time.monotonic)

    @property
    def has_node(self) -> bool:
        return self.wait is None or self.wait.outlook is Outlook.STARTING


def trials(pipeline: Pipeline) -> list[Trial]:
    """Stages whose pods differ only in how long and how often they run share one."""
    compute, found = pipeline.study.compute, dict[str, Trial]()
    for name in sorted(pipeline.order(), key=lambda name: name in compute.stages):
        stage = pipeline.stage(name)
        on_gpu = stage.uses_gpu(pipeline.study)
        key = f"stages.{name}" if name in compute.stages else "gpu" if on_gpu else "cpu"
        same = {"deadline_seconds": _LONGEST_SECONDS + 60, "retries": 0, "partitions_per_pod": 1}
        settings = compute.pod(name, on_gpu).model_copy(update=same)
        trial = found.setdefault(repr(settings), Trial(f"compute.{key}", settings))
        trial.parts |= {part for part, wanted in (("gpu", on_gpu), ("inputs", stage.observes)) if wanted}
    return list(found.values())


class Check:
    def __init__(self, instance: dg.DagsterInstance) -> None:
        self.instance, self.namespace, self.errors = instance, os.environ["CAPPROV_NAMESPACE"], 0

    def run(self, waiting: list[Trial]) -> None:
        with ExitStack() as stack:
            lock = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".trial-", dir=SHARED)), "lock")
            stack.enter_context(FileLock(lock))
            for trial in waiting:
                self._start(trial, lock)
                stack.callback(delete_job, trial.job, self.namespace)
            start = told = time.monotonic()
            while waiting:
                time.sleep(2)
                now = time.monotonic()
                waiting = [trial for trial in waiting if not self._settle(trial, waiting, now - start)]
                if now - told > 30:
                    told = now
                    for trial in (trial for trial in waiting if trial.wait):
                        console.print(f"{trial.key}: waiting. {trial.wait and trial.wait.reason}")

    def _start(self, trial: Trial, lock: Path) -> None:
        config = pod_config(trial.settings)
        config["pod_spec_config"].setdefault("affinity", {})["pod_anti_affinity"] = _ANOTHER_NODE
        command = ["python", "-m", "capprov_resources.trial", str(lock), *sorted(trial.parts)]
        job = job_like_a_step(self.instance, config, trial.job, command)  # which also loads the credentials
        try:
            client.BatchV1Api().create_namespaced_job(self.namespace, job)
        except client.ApiException as error:
            raise CapprovError(
                f"{trial.key}: Kubernetes refuses the Job: {json.loads(error.body)['message']}"
            ) from None

    def _settle(self, trial: Trial, all_waiting: list[Trial], seconds: float) -> bool:
        """Gives the verdict on a trial, if it is time to."""
        status = client.BatchV1Api().read_namespaced_job_status(trial.job, self.namespace).status
        if status.succeeded or status.failed:
            self._read_findings(trial)
            return True
        wait = trial.wait = why_waiting(trial.job, self.namespace)
        outlook = wait.outlook if wait else Outlook.STARTING
        behind_another = outlook is Outlook.BUSY and any(other.has_node for other in all_waiting)
        if outlook in (Outlook.STARTING, Outlook.SCALING) or behind_another:
            trial.stuck_since = time.monotonic()
        if time.monotonic() - trial.stuck_since < _PATIENCE_SECONDS and seconds < _LONGEST_SECONDS:
            return False
        reason = wait.reason if wait else f"Its pod did not finish in {_LONGEST_SECONDS // 60} minutes."
        if outlook in (Outlook.BUSY, Outlook.SCALING):
            console.print(f"warning: {trial.key}: not checked. {reason}")
        else:
            self._fail(trial, reason)
        delete_job(trial.job, self.namespace)
        return True

    def _read_findings(self, trial: Trial) -> None:
        printed = last_lines(trial.job, self.namespace)
        line = next((line for line in printed.splitlines() if line.startswith(FINDINGS)), None)
        if line is None:
            self._fail(trial, " ".join(["Its pod failed.", *causes_of_death(trial.job, self.namespace), printed]))
            return
        findings = json.loads(line.removeprefix(FINDINGS))
        if findings["passed"]:
            nodes = ", ".join(pod.spec.node_name for pod in pods_of(trial.job, self.namespace))
            console.print(f"{trial.key}: on {nodes}: {'; '.join(findings['passed'])}.")
        for problem in findings["failed"]:
            self._fail(trial, problem)

    def _fail(self, trial: Trial, problem: str) -> None:
        self.errors += 1
        console.print(f"error: {trial.key}: {problem}")


def main() -> int:
    try:
        pipeline = deployed_study()
        compute = pipeline.study.compute
        if (size := shutil.disk_usage(SHARED).total) < 0.9 * compute.volume_bytes:  # a filesystem takes its own share
            console.print(f"warning: {SHARED} holds {size / 2**30:,.0f} GiB, and compute.volume is {compute.volume}.")
        pool = ["dagster", "instance", "concurrency", "set", compute.gpu.pool, str(compute.gpu.max_pods)]
        subprocess.run(pool, check=True)
        with dg.DagsterInstance.get() as instance:
            check = Check(instance)
            check.run([] if "--no-pods" in sys.argv else trials(pipeline))
    except (CapprovError, OSError) as error:
        console.print(f"error: {error}")
        return 1
    return 1 if check.errors else 0


if __name__ == "__main__":
    sys.exit(main())
