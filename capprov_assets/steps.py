"""Stages as ops. One with partitions or a GPU fans out over what the store lacks, so no pod starts in vain."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dagster as dg

from capprov import CapprovError
from capprov.graph.pipeline import Pipeline, WalkResult
from capprov.graph.planner import Failure, Planner
from capprov.messages import NotBuilt
from capprov.operations.summary import problems
from capprov_assets.layout import Asset, lay_out, nearest
from capprov_assets.records import log_partitions
from capprov_resources import ComputeResource, StudyResource, internals
from capprov_resources.pods import op_options

UPSTREAM = "upstream"
"""The input through which an op waits for earlier assets, or for the round before its own."""


class Steps:
    """The ops of a study. The assets and the job `run_study` are wired from the same ones."""

    def __init__(self, pipeline: Pipeline, on_cluster: bool) -> None:
        self.pipeline, self.assets, self._on_cluster = pipeline, lay_out(pipeline), on_cluster
        ancestors = {name: pipeline.ancestors(name) for name in pipeline.stages}
        self._deps = {name: nearest(pipeline.deps(name), ancestors) for name in pipeline.stages}
        self._finders = {name: self._finder(name) for name in pipeline.stages if self._fans_out(name)}
        self._builders = {name: self._builder(name) for name in pipeline.stages}

    def options(self, stage: str = "", on_gpu: bool = False) -> dict[str, Any]:
        """An op's pod, pool and retries. A local op has no retries, under which it would survive being terminated."""
        options = op_options(self.pipeline.study.compute, stage, on_gpu)
        return options if self._on_cluster else options | {"retry_policy": None}

    def wire(self, names: Sequence[str], upstream: list[Any]) -> dict[str, Any]:
        """Inside a graph or a job, calls the ops of these stages. It gives what to wait for to follow each stage."""
        pipeline, ends = self.pipeline, dict[str, Any]()
        loops = pipeline.loops(names)
        for name in names:
            if name in loops:
                rounds, before = max(pipeline.stage(one).most_rounds(pipeline.study) for one in loops[name]), upstream
                for suffix in [*(f"_round_{number}" for number in range(1, rounds)), ""]:
                    for stage in loops[name]:
                        ends[stage] = self._call(stage, suffix, ends, before)
                    before = ends[name]
            elif not any(name in loop for loop in loops.values()):
                ends[name] = self._call(name, "", ends, upstream)
        return ends

    def _call(self, name: str, suffix: str, ends: Mapping[str, Any], upstream: Any) -> Any:
        inputs = {dep: ends[dep] for dep in self._deps[name] if dep in ends}
        inputs |= {UPSTREAM: upstream} if upstream and (suffix or not inputs or name in ends) else {}
        build = self._builders[name].alias(name + suffix)
        if name not in self._finders:
            return build(**inputs)
        return self._finders[name].alias(f"find_{name}{suffix}")(**inputs).map(build).collect()

    def _fans_out(self, name: str) -> bool:
        return bool(self.pipeline.stage(name).partitions) or self.pipeline.stage(name).uses_gpu(self.pipeline.study)

    def _waits(self, name: str) -> dict[str, dg.In]:
        return {dep: dg.In(dg.Nothing) for dep in [*self._deps[name], UPSTREAM]}

    def _partitioned(self, name: str) -> Asset | None:
        return next((asset for asset in self.assets.values() if asset.main == name and asset.partitions), None)

    def _finder(self, name: str) -> dg.OpDefinition:
        stage, compute = self.pipeline.stage(name), self.pipeline.study.compute
        most = compute.pod(name, stage.uses_gpu(self.pipeline.study)).partitions_per_pod

        @dg.op(name=f"find_{name}", ins=self._waits(name), out=dg.DynamicOut(list[str]), **self.options())
        def find(context: dg.OpExecutionContext, study: StudyResource) -> Iterator[dg.DynamicOutput[list[str]]]:
            """Lists the partitions that the store lacks, and splits them among pods."""
            internals.retry_from_the_start(context)
            pipeline, planner = study.pipeline, self._planner_if_ready(study.pipeline, name)
            keys = pipeline.keys(name)
            if context.has_assets_def and context.assets_def.partitions_def:
                keys = self.assets[context.asset_key.path[0]].keys(pipeline, name, context.partition_keys)
            if obstacle := next(filter(None, (planner.obstacle(name, key) for key in keys)), None):
                raise self._refusal(obstacle)
            todo = [key for key in keys if stage.observes or not pipeline.find(name, key)]
            if context.has_assets_def and (asset := self._partitioned(name)):
                log_partitions(context, pipeline, asset, context.partition_keys)
            for number, start in enumerate(range(0, len(todo), most), 1):
                label = re.sub(r"\W", "_", f"{number}_{todo[start]}").rstrip("_")
                yield dg.DynamicOutput(todo[start : start + most], label)

        return find

    def _builder(self, name: str) -> dg.OpDefinition:
        stage, settings = self.pipeline.stage(name), self.pipeline.study
        on_gpu, options = stage.uses_gpu(settings), self.options(name, stage.uses_gpu(settings))
        ins = {"keys": dg.In(list[str])} if self._fans_out(name) else self._waits(name)

        @dg.op(name=f"build_{name}", description=inspect.getdoc(stage), ins=ins, out=dg.Out(dg.Nothing), **options)
        def build(context: dg.OpExecutionContext, study: StudyResource, compute: ComputeResource, **given: Any) -> None:
            pipeline, failures = study.pipeline, []
            planner = Planner(pipeline) if given else self._planner_if_ready(pipeline, name)

            def build_partition(key: str) -> None:
                compute.require_device(on_gpu and not settings.compute.gpu.allow_cpu)
                pipeline.build(name, key)
                if asset := self._partitioned(name):
                    log_partitions(context, pipeline, asset, [asset.partition_of(key)])

            for failure in planner.build_each(name, given.get("keys", [""]), build_partition):
                if isinstance(failure, Failure):
                    failures.append(failure)
                    context.log.error(failure.trace or str(failure))
            will_retry = compute.on_cluster and context.retry_number < options["retry_policy"].max_retries
            will_retry &= any(failure.transient for failure in failures)
            goes_on = stage.partial and settings.attribution.allow_partial and not will_retry
            if failures and not goes_on:  # otherwise the asset's last step fails, and later stages still run
                raise dg.Failure(problems(WalkResult(failures=failures)), allow_retries=will_retry)
            if stage.checks and (problem := Planner(pipeline).unusable(name)):
                raise self._refusal(problem)

        return build

    def _planner_if_ready(self, pipeline: Pipeline, name: str) -> Planner:
        pipeline.refresh()
        if obstacle := (planner := Planner(pipeline)).obstacle(name):
            raise self._refusal(obstacle)
        return planner

    def _refusal(self, problem: CapprovError) -> dg.Failure:
        needed = problem.stage if isinstance(problem, NotBuilt) else None
        owner = next((one.name for one in self.assets.values() if needed in one.stages and not one.is_source), None)
        advice = f" It is part of the asset {owner}. Materialize all, or run_study, builds only what is missing."
        return dg.Failure(f"{problem}{advice if owner else ''}", allow_retries=False)
