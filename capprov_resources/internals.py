"""All uses of Dagster that it does not mark as public. They only call, and `pyproject.toml` pins their version."""

import os
from typing import Any

import dagster as dg


def failed_partitions(instance: dg.DagsterInstance, asset: str, split: dg.PartitionsDefinition | None) -> set[str]:
    """Those whose last run left them unmaterialized, with `""` for an asset that has no partitions."""
    if split:
        states = instance.get_status_by_partition(dg.AssetKey(asset), split.get_partition_keys(), split) or {}
        return {key for key, state in states.items() if state and state.name == "FAILED"}
    entries = [record.asset_entry for record in instance.get_asset_records([dg.AssetKey(asset)])]
    return {"" for one in entries if one.last_materialization and one.last_run_id != one.last_materialization.run_id}


def backfill_goes_on(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    backfill = instance.get_backfill(run.tags.get("dagster/backfill", ""))
    return backfill is not None and backfill.status.name == "REQUESTED"


def retry_from_the_start(context: dg.OpExecutionContext) -> None:
    """By default Dagster retries a lost run from its failed steps, and then misses those that had fanned out."""
    context.instance.add_run_tags(context.run_id, {"dagster/retry_strategy": "ALL_STEPS"})


def tell_run(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    instance.report_engine_event(message, run)


def fail_run(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str) -> None:
    instance.report_run_failed(run, message)


def job_like_a_step(instance: dg.DagsterInstance, config: dict[str, Any], name: str, command: list[str]) -> Any:
    """The Kubernetes Job that a step with this `pod_config` gets, with another command."""
    from dagster_k8s.container_context import K8sContainerContext
    from dagster_k8s.job import UserDefinedDagsterK8sConfig, construct_dagster_k8s_job

    launcher: Any = instance.run_launcher
    shared = K8sContainerContext.create_for_run(dg.DagsterRun(name), launcher, include_run_tags=False)
    merged = shared.merge(K8sContainerContext(run_k8s_config=UserDefinedDagsterK8sConfig.from_dict(config)))
    settings = merged.get_k8s_job_config(os.environ["DAGSTER_CURRENT_IMAGE"], launcher)
    return construct_dagster_k8s_job(settings, command, name, merged.run_k8s_config, name, "trial")
