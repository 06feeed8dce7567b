"""Where steps run. The instance decides: pods if it launches runs on Kubernetes, and otherwise the run's process."""

from collections.abc import Iterator
from typing import Any

import dagster as dg
from dagster._core.execution.retries import RetryMode
from dagster._core.executor.in_process import InProcessExecutor

from capprov.study.operations import GpuPodSettings
from capprov_resources.instance import process_tags


def on_kubernetes(instance: dg.DagsterInstance) -> bool:
    # By name, since making the launcher needs API credentials, which step pods are not given.
    launcher = instance.get_ref().run_launcher_data if instance.is_persistent else None
    return launcher is not None and launcher.class_name == "K8sRunLauncher"


class ComputeResource(dg.ConfigurableResource):
    """This machine or a Kubernetes cluster, whichever the Dagster instance launches runs on."""

    def is_cluster(self, instance: dg.DagsterInstance) -> bool:
        return on_kubernetes(instance)

    def size_gpu_pool(self, instance: dg.DagsterInstance, gpu: GpuPodSettings) -> None:
        """Local pools have no limit, so that a killed process cannot keep a slot."""
        slots = instance.event_log_storage
        if on_kubernetes(instance) and slots.get_concurrency_info(gpu.pool).slot_count != gpu.max_pods:
            slots.set_concurrency_slots(gpu.pool, gpu.max_pods)


class _TaggedProcessExecutor(InProcessExecutor):
    """Names its process on the run, so that the run can be failed if that process dies."""

    def __init__(self) -> None:
        super().__init__(RetryMode.DISABLED)

    def execute(self, plan_context: Any, execution_plan: Any) -> Iterator[dg.DagsterEvent]:
        if not on_kubernetes(plan_context.instance):
            plan_context.instance.add_run_tags(plan_context.run_id, process_tags(plan_context.run_id))
        yield from super().execute(plan_context, execution_plan)


@dg.executor(name="this_process")
def process_executor(context: dg.InitExecutorContext) -> dg.Executor:
    """Runs every step in the run's own process."""
    return _TaggedProcessExecutor()


@dg.executor(name="pods_or_this_process")
def step_executor(context: dg.InitExecutorContext) -> dg.Executor:
    """Gives each step a pod on Kubernetes. Locally the steps share the run's process, and so its loaded model."""
    if not on_kubernetes(context.instance):
        return _TaggedProcessExecutor()
    from capprov_resources.cluster import pod_executor

    return pod_executor(context.instance)
