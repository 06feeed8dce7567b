"""Step pods on Kubernetes: starting them, saying why one died, and removing those whose run is over."""

from contextlib import suppress
from typing import Any

import dagster as dg
from dagster._core.execution.retries import RetryMode
from dagster._core.executor.step_delegating import CheckStepHealthResult, StepDelegatingExecutor
from dagster_k8s import K8sRunLauncher
from dagster_k8s.container_context import K8sContainerContext
from dagster_k8s.executor import K8sStepHandler
from kubernetes import client

_OUR_STEPS = "app.kubernetes.io/component=step_worker,dagster/code-location=capprov"


def _launcher(instance: dg.DagsterInstance) -> K8sRunLauncher:
    """Making it also loads the credentials of the Kubernetes client."""
    launcher = instance.run_launcher
    assert isinstance(launcher, K8sRunLauncher)
    return launcher


class _ExplainingStepHandler(K8sStepHandler):
    """dagster-k8s only says that a Job failed. This adds why: out of memory, evicted, or past its deadline."""

    def check_step_health(self, step_handler_context: Any) -> CheckStepHealthResult:
        health = super().check_step_health(step_handler_context)
        if health.is_healthy:
            return health
        job = self._get_k8s_step_job_name(step_handler_context)
        namespace = self._get_container_context(step_handler_context).namespace
        causes = []
        with suppress(client.ApiException):
            causes = _causes_of_death(job, namespace)
        return CheckStepHealthResult.unhealthy(" ".join([health.unhealthy_reason or "", *causes]))


def _causes_of_death(job: str, namespace: str | None) -> list[str]:
    conditions = client.BatchV1Api().read_namespaced_job_status(job, namespace).status.conditions or []
    if any(condition.reason == "DeadlineExceeded" for condition in conditions):
        return [
            "It passed the study's deadline_seconds, which also counts waiting for a node. "
            "If it never started, check node_selector, tolerations, cpus and memory."
        ]
    pods = client.CoreV1Api().list_namespaced_pod(namespace, label_selector=f"job-name={job}").items
    causes = [] if pods else ["Its pod was evicted or deleted."]
    for pod in pods:
        disruptions = [c for c in pod.status.conditions or [] if c.type == "DisruptionTarget"]
        causes += [f"{state.reason}: {state.message}." for state in [pod.status, *disruptions] if state.reason]
        for container in pod.status.container_statuses or []:
            if ended := container.state.terminated:
                hint = " Raise the pod's memory in the study's compute section." if ended.reason == "OOMKilled" else ""
                causes.append(f"Its container ended with code {ended.exit_code} ({ended.reason}).{hint}")
    return causes


def pod_executor(instance: dg.DagsterInstance) -> dg.Executor:
    """What `k8s_job_executor` makes, with the step handler above."""
    launcher = _launcher(instance)
    handler = _ExplainingStepHandler(
        None, K8sContainerContext(), launcher.load_incluster_config, launcher.kubeconfig_file
    )
    return StepDelegatingExecutor(
        handler, retries=RetryMode.ENABLED, should_verify_step=True, check_step_health_interval_seconds=10
    )


def remove_orphaned_steps(instance: dg.DagsterInstance) -> list[str]:
    """Deletes the unfinished step Jobs of finished or deleted runs, which would keep their GPUs, and names them."""
    namespace, jobs = _launcher(instance).job_namespace, client.BatchV1Api()
    removed = []
    for job in jobs.list_namespaced_job(namespace, label_selector=_OUR_STEPS).items:
        if job.status.succeeded or job.status.failed:
            continue
        run = instance.get_run_by_id(job.metadata.labels.get("dagster/run-id", ""))
        if run is None or run.is_finished:
            try:
                jobs.delete_namespaced_job(job.metadata.name, namespace, propagation_policy="Background")
            except client.ApiException as error:
                if error.status != 404:
                    raise
            removed.append(job.metadata.name)
    return removed
