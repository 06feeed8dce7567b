"""What the project needs of a Dagster instance beyond its public API. `pyproject.toml` pins the version for it."""

import time

import dagster as dg


def failed_partitions(instance: dg.DagsterInstance, asset: str, split: dg.PartitionsDefinition | None) -> set[str]:
    """Those whose last run left them unmaterialized, with `""` for an asset that has no partitions."""
    if split:
        states = instance.get_status_by_partition(dg.AssetKey(asset), split.get_partition_keys(), split) or {}
        return {key for key, state in states.items() if state and state.name == "FAILED"}
    entries = [record.asset_entry for record in instance.get_asset_records([dg.AssetKey(asset)])]
    return {"" for one in entries if one.last_materialization and one.last_run_id != one.last_materialization.run_id}


def has_checked(instance: dg.DagsterInstance, asset: str, check: str) -> bool:
    return instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(dg.AssetKey(asset), check)) is not None


def wait_past_materialization(instance: dg.DagsterInstance, asset: str) -> None:
    """SQLite stamps a check in whole seconds, so one from the second of the materialization would seem the older."""
    for record in instance.fetch_materializations(dg.AssetKey(asset), limit=1).records:
        time.sleep(min(max(int(record.timestamp) + 1.01 - time.time(), 0), 1.01))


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
