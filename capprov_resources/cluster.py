"""Jobs on Kubernetes: their pods, what those printed, and why one died."""

from contextlib import suppress

from kubernetes import client

_LAST_LINES = 40


def pods_of(job: str, namespace: str) -> list[client.V1Pod]:
    return client.CoreV1Api().list_namespaced_pod(namespace, label_selector=f"job-name={job}").items


def delete_job(job: str, namespace: str) -> None:
    try:
        client.BatchV1Api().delete_namespaced_job(job, namespace, propagation_policy="Background")
    except client.ApiException as error:
        if error.status != 404:
            raise


def last_lines(job: str, namespace: str) -> str:
    """Of what its pod printed, if the pod and its node are still there."""
    with suppress(client.ApiException):
        for pod in pods_of(job, namespace):
            read = client.CoreV1Api().read_namespaced_pod_log
            answer = read(pod.metadata.name, namespace, tail_lines=_LAST_LINES, _preload_content=False)
            return answer.data.decode(errors="replace").strip()
    return ""


def causes_of_death(job: str, namespace: str) -> list[str]:
    """Out of memory, evicted, or past its deadline."""
    try:
        conditions = client.BatchV1Api().read_namespaced_job_status(job, namespace).status.conditions or []
        pods = pods_of(job, namespace)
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
