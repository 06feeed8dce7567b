"""Tells the Dagster instance what the store holds for the study. It adds events, and erases none."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import dagster as dg

from capprov import CapprovError
from capprov.graph.graph import Graph
from capprov.graph.stage import Check, CheckResult
from capprov.messages import console
from capprov.operations.inputs import observed, quiet_unless_slow
from capprov.operations.status import Survey
from capprov.operations.summary import bracketed, copy_pages
from capprov.store import DamagedOutput, fingerprint
from capprov_assets.layout import Asset, lay_out
from capprov_assets.metadata import asset_metadata
from capprov_resources import internals

UP_TO_DATE = "up_to_date"
UNREADABLE = "unreadable"
"""The data version of a source that could not be read."""
_MOST_CAUSES = 4
_VERSION, _INPUT_VERSION, _INPUT_EVENT = (
    f"dagster/{tag}" for tag in ("data_version", "input_data_version", "input_event_pointer")
)


def data_version(graph: Graph, asset: Asset, partitions: Collection[str] = ()) -> str:
    if asset.is_source:
        return fingerprint(list(observed(graph, asset.stages)))
    return fingerprint([graph.output(asset.main, key) for key in asset.keys(graph, asset.main, partitions)])


def _last_event(instance: dg.DagsterInstance, asset: Asset, partition: str = "") -> tuple[str, Mapping[str, str]]:
    """The id and the tags of a source's last observation, or of another asset's last materialization."""
    fetch = instance.fetch_observations if asset.is_source else instance.fetch_materializations
    wanted = dg.AssetRecordsFilter(dg.AssetKey(asset.name), asset_partitions=[partition] if partition else None)
    for record in fetch(wanted, limit=1).records:
        event: Any = record.asset_observation or record.asset_materialization
        return str(record.storage_id), event.tags or {}
    return "NULL", {}


def _provenance(graph: Graph, instance: dg.DagsterInstance, asset: Asset, partition: str) -> dict[str, str]:
    """The tags that Dagster gives a materialization of its own, from which it works out what is unsynced."""
    tags = {"dagster/code_version": asset.code_version, _VERSION: data_version(graph, asset, [partition])}
    for dep in asset.deps:
        event, its_tags = _last_event(instance, dep)
        tags |= {f"{_INPUT_EVENT}/{dep.name}": event, f"{_INPUT_VERSION}/{dep.name}": its_tags.get(_VERSION, "INITIAL")}
    return tags


def _event(graph: Graph, asset: Asset, partition: str, tags: dict[str, str]) -> dg.AssetMaterialization:
    metadata = asset_metadata(graph, asset, [partition])
    return dg.AssetMaterialization(asset.name, metadata=metadata, partition=partition or None, tags=tags)


def log_partitions(context: dg.OpExecutionContext, graph: Graph, asset: Asset, partitions: Collection[str]) -> None:
    """Records in a run those of these partitions that the store has, without waiting for the others."""
    for partition in partitions:
        if all(graph.output(asset.main, key).exists for key in asset.keys(graph, asset.main, [partition])):
            context.log_event(_event(graph, asset, partition, _provenance(graph, context.instance, asset, partition)))


def unrecorded(
    graph: Graph, instance: dg.DagsterInstance, asset: Asset, partitions: Collection[str]
) -> Iterator[dg.AssetMaterialization]:
    """Events for stored partitions that the UI would show as missing, failed or unsynced. `""` is a whole asset."""
    # Dagster compares an input with partitions by its last event, and any other by its data version.
    ignored = {f"{_INPUT_VERSION if dep.partitions else _INPUT_EVENT}/{dep.name}" for dep in asset.deps}
    failed = internals.failed_partitions(instance, asset.name, asset.partitions_def)
    for partition in partitions:
        tags, recorded = _provenance(graph, instance, asset, partition), _last_event(instance, asset, partition)[1]
        if partition in failed or any(recorded.get(tag) != tags[tag] for tag in tags.keys() - ignored):
            yield _event(graph, asset, partition, tags)


def changed_sources(graph: Graph, instance: dg.DagsterInstance) -> list[tuple[Asset, str]]:
    """The sources that were last observed to differ from what the study was built from, each with that version."""
    seen = [(one, _last_event(instance, one)[1].get(_VERSION)) for one in lay_out(graph).values() if one.is_source]
    return [(source, version) for source, version in seen if version and version != data_version(graph, source)]


def stage_checks(graph: Graph, asset: Asset) -> dict[str, tuple[str, Check]]:
    """Each check of the asset's stages with its stage, under the name that the UI shows."""
    checks = [(name, check) for name in asset.stages for check in graph.stage(name).checks]
    return {check.name if name == asset.main else f"{name}_{check.name}": (name, check) for name, check in checks}


class StudySurvey:
    """What `capprov status` says, in terms of assets. It looks at changed sources and at the stages in `look_at`."""

    def __init__(self, graph: Graph, instance: dg.DagsterInstance, look_at: Collection[str] = ()) -> None:
        changed = [name for source, _ in changed_sources(graph, instance) for name in source.stages]
        survey = Survey(graph, {*look_at, *changed})
        self.graph, self.view, self.instance = graph, survey.graph, instance
        with quiet_unless_slow():
            self.statuses = {name: survey.stage(name) for name in graph.order()}

    def version_of(self, source: Asset) -> str:
        has_failed = any(self.statuses[name].failed for name in source.stages)
        return UNREADABLE if has_failed else data_version(self.view, source)

    def check_results(self, asset: Asset) -> list[dict[str, Any]]:
        """The fields of each check's result."""
        undone = [status for name in asset.stages if not (status := self.statuses[name]).is_done]
        causes = [f"{one.name}{bracketed(keys)}: {note}" for one in undone for note, keys in one.notes.items()]
        said = "\n".join(causes[:_MOST_CAUSES]) or "".join(f"{one.name} is not built." for one in undone[:1])
        results = [(UP_TO_DATE, CheckResult(not undone, said or "The store has all of it."), False)]
        for label, (name, check) in stage_checks(self.view, asset).items():
            with suppress(CapprovError):  # its stage is not built, or it reads another that is not
                results.append((label, self.view.check(name, check), check.blocking))
        severities = {True: dg.AssetCheckSeverity.ERROR, False: dg.AssetCheckSeverity.WARN}
        return [
            {"check_name": name, "passed": bool(one.passed), "description": one.message, "severity": severities[stops]}
            for name, one, stops in results
        ]

    def record(self) -> None:
        """Observes the sources, records what is done, and says in a check why the rest is not."""
        report, checked = self.instance.report_runless_asset_event, {}
        for asset in lay_out(self.graph).values():
            try:
                if asset.is_source:
                    tags = {_VERSION: self.version_of(asset)}
                    if _last_event(self.instance, asset)[1].get(_VERSION) != tags[_VERSION]:
                        report(dg.AssetObservation(asset.name, tags=tags))
                    continue
                results = self.check_results(asset)
                for event in unrecorded(self.view, self.instance, asset, self._done(asset, results)):
                    report(event)
                has_news = _last_event(self.instance, asset)[1] or any(self.statuses[one].notes for one in asset.stages)
                if has_news or internals.has_checked(self.instance, asset.name, UP_TO_DATE):
                    checked[asset.name] = results
                if self.graph.stage(asset.main).pages and self.graph.find(asset.main):
                    copy_pages(self.graph, asset.main)
            except DamagedOutput as error:
                console.print(f"warning: {error}")
        for name, results in checked.items():
            internals.wait_past_materialization(self.instance, name)
            for fields in results:
                report(dg.AssetCheckEvaluation(dg.AssetKey(name), **fields))

    def _done(self, asset: Asset, results: list[dict[str, Any]]) -> list[str]:
        if not asset.partitions:
            stopped = any(not one["passed"] and one["severity"] is dg.AssetCheckSeverity.ERROR for one in results)
            return [""] if results[0]["passed"] and not stopped else []
        status = self.statuses[asset.main]
        undone = set(map(asset.partition_of, status.missing + status.failed))
        return [partition for partition in asset.partitions if partition not in undone] if status.done else []
