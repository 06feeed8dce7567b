"""Looks after the pods of steps on Kubernetes: why one waits, why one died, and removing those of finished runs.

Listing nodes needs rights over the whole cluster, so this goes by what the scheduler and the autoscaler say of a pod.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import Enum

import dagster as dg
from kubernetes import client, config

from capprov_resources.internals import tell_run

_SCALING_UP = ("TriggeredScaleUp", "Nominated")
"""The events of the cluster autoscaler and of Karpenter."""
_DISK_TAG = "k8s.io/cluster-autoscaler/node-template/resources/ephemeral-storage"
_CANNOT_START = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")
_OUR_STEPS = "app.kubernetes.io/component=step_worker,dagster/code-location=capprov"
_PATIENCE = timedelta(minutes=1)
_LAST_LINES = 40


class Outlook(Enum):
    """What can be said of a pod that has not started."""

    STARTING = "is starting"
    SCALING = "waits for a new node"
    BUSY = "waits its turn"
    HOPELESS = "cannot start"


@dataclass(frozen=True)
class Wait:
    outlook: Outlook
    reason: str


def _pods_of(job: str, namespace: str) -> list[client.V1Pod]:
    return client.CoreV1Api().list_namespaced_pod(namespace, label_selector=f"job-name={job}").items


def why_waiting(job: str, namespace: str) -> Wait | None:
    """Why a Job's pod has not started, or None once it has."""
    pods = _pods_of(job, namespace)
    if not pods:
        if client.BatchV1Api().read_namespaced_job_status(job, namespace).spec.suspend:
            return Wait(Outlook.BUSY, "A queue such as Kueue holds its Job.")
        if refusal := _events("Job", job, namespace).get("FailedCreate"):
            outlook = Outlook.BUSY if "exceeded quota" in refusal else Outlook.HOPELESS
            return Wait(outlook, f"Kubernetes refuses its pod: {refusal}")
        return Wait(Outlook.STARTING, "Its Job has no pod yet.")
    if pods[0].status.phase != "Pending":
        return None
    return pending(pods[0], _events("Pod", pods[0].metadata.name, namespace))


def pending(pod: client.V1Pod, events: dict[str, str]) -> Wait:
    """Why a pod is pending. `events` has the last message that Kubernetes gave for each reason."""
    if pod.spec.node_name:
        for container in pod.status.container_statuses or []:
            if (state := container.state.waiting) and state.reason in _CANNOT_START:
                return Wait(Outlook.HOPELESS, f"Its container cannot start: {state.message}")
        return Wait(
            Outlook.STARTING, f"It is starting on {pod.spec.node_name}. {events.get('FailedMount', '')}".strip()
        )
    if scaling := next((events[reason] for reason in _SCALING_UP if reason in events), None):
        return Wait(Outlook.SCALING, f"A node is being added: {scaling}")
    if pod.spec.scheduling_gates:
        return Wait(Outlook.BUSY, "A queue such as Kueue holds its pod.")
    verdict = next((c.message for c in pod.status.conditions or [] if c.reason == "Unschedulable"), None)
    if not verdict:
        return Wait(Outlook.STARTING, "The scheduler has not yet answered.")
    nodes, _, preemption = verdict.replace(" no new claims to deallocate,", "").partition(" preemption: ")
    said = f"It asks for {_wishes(pod.spec)}. The scheduler says: {nodes}"
    said += f" The autoscaler says: {events['NotTriggerScaleUp']}" if "NotTriggerScaleUp" in events else ""
    if "ephemeral-storage" in events.get("NotTriggerScaleUp", ""):
        said += f" On EKS, a pool with no node needs the tag {_DISK_TAG}, with the size of its disks."
    # Only a node whose labels and taints suit is measured. If preemption cannot help, even an empty one is too small.
    lacks_room = "Insufficient" in nodes or "Too many pods" in nodes
    if lacks_room and ("No preemption victims" in preemption or "not helpful" not in preemption):
        return Wait(Outlook.BUSY, f"The nodes that suit it have no room now. {said}")
    keys = "cpus, memory, scratch and resource" if lacks_room else "node_selector and tolerations"
    return Wait(Outlook.HOPELESS, f"No node can take its pod, and none is being added: check its {keys}. {said}")


def _wishes(pod: client.V1PodSpec) -> str:
    labels = ", ".join(f"{key}={value}" for key, value in (pod.node_selector or {}).items())
    node = "a node with H100s" if pod.affinity and pod.affinity.node_affinity else "any node"
    sizes = ", ".join(f"{name} {amount}" for name, amount in pod.containers[0].resources.requests.items())
    return f"{sizes} on {f'a node with {labels}' if labels else node}"


def _events(kind: str, name: str, namespace: str) -> dict[str, str]:
    about = f"involvedObject.kind={kind},involvedObject.name={name}"
    events = client.CoreV1Api().list_namespaced_event(namespace, field_selector=about).items
    return {event.reason: event.message for event in events}


def last_lines(job: str, namespace: str) -> str:
    """The last lines that a Job's pod printed, if the pod and its node are still there."""
    with suppress(client.ApiException):
        for pod in _pods_of(job, namespace):
            read = client.CoreV1Api().read_namespaced_pod_log
            answer = read(pod.metadata.name, namespace, tail_lines=_LAST_LINES, _preload_content=False)
            return answer.data.decode(errors="replace").strip()
    return ""


def causes_of_death(job: str, namespace: str) -> list[str]:
    """Sentences on why a Job's pod died, such as running out of memory, an eviction or its deadline."""
    try:
        conditions = client.BatchV1Api().read_namespaced_job_status(job, namespace).status.conditions or []
        pods = _pods_of(job, namespace)
    except client.ApiException:
        return []
    if any(condition.reason == "DeadlineExceeded" for condition in conditions):
        return [
            "It passed the study's deadline_seconds, which also counts waiting for a node. "
            "If it never started, check node_selector, tolerations, cpus, memory and scratch."
        ]
    causes = [] if pods else ["Its pod was evicted or deleted."]
    for pod in pods:
        disruptions = [c for c in pod.status.conditions or [] if c.type == "DisruptionTarget"]
        causes += [f"{state.reason}: {state.message}." for state in [pod.status, *disruptions] if state.reason]
        if "ephemeral" in (pod.status.message or ""):
            causes.append("Raise the pod's scratch in the study's compute section.")
        for container in pod.status.container_statuses or []:
            if ended := container.state.terminated:
                hint = " Raise the pod's memory in the study's compute section." if ended.reason == "OOMKilled" else ""
                causes.append(f"Its container ended with code {ended.exit_code} ({ended.reason}).{hint}")
    return causes


@dg.sensor(minimum_interval_seconds=15, default_status=dg.DefaultSensorStatus.RUNNING)
def housekeeping(context: dg.SensorEvaluationContext) -> dg.SkipReason:
    """Removes the pods of runs that are over, and tells each run why a pod of its own waits or has died."""
    config.load_incluster_config()
    instance, told = context.instance, json.loads(context.cursor or "{}")  # the states that the runs have heard of
    namespace, states = os.environ["CAPPROV_NAMESPACE"], dict[str, str]()
    jobs = client.BatchV1Api().list_namespaced_job(namespace, label_selector=_OUR_STEPS).items
    for job in (job for job in jobs if not job.status.succeeded):
        name, labels, news = job.metadata.name, job.metadata.labels, ""
        run = instance.get_run_by_id(labels.get("dagster/run-id", ""))
        if job.status.failed:
            states[name] = "failed"
            if told.get(name) != "failed":
                printed = last_lines(name, namespace)
                news = " ".join(["died.", *causes_of_death(name, namespace), printed and f"Its last lines:\n{printed}"])
        elif run is None or run.is_finished:  # it would keep its GPU
            try:
                client.BatchV1Api().delete_namespaced_job(name, namespace, propagation_policy="Background")
            except client.ApiException as error:
                if error.status != 404:
                    raise
        elif datetime.now(UTC) - job.metadata.creation_timestamp > _PATIENCE and (wait := why_waiting(name, namespace)):
            states[name] = wait.outlook.name
            if states[name] != told.get(name, Outlook.STARTING.name):
                news = f"{wait.outlook.value}. {wait.reason}"
        if run and news:
            tell_run(instance, run, f"The pod of the step {labels['dagster/op']} {news}")
    context.update_cursor(json.dumps(states))
    return dg.SkipReason("It launches no run.")
