"""Which assets a study shows, and which stages run inside each."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter

import dagster as dg

from capprov.graph import Setting
from capprov.graph.graph import Graph
from capprov.store import fingerprint


@dataclass(frozen=True)
class Asset:
    name: str
    main: str
    """The stage whose output the asset stands for."""
    description: str | None
    stages: list[str]
    """What a run of the asset builds, in order. A source has the stages that look at it."""
    deps: list["Asset"]
    is_source: bool
    partitions: list[str]
    code_version: str

    @property
    def partitions_def(self) -> dg.StaticPartitionsDefinition | None:
        return dg.StaticPartitionsDefinition(self.partitions) if self.partitions else None

    def keys(self, graph: Graph, stage: str, partitions: Collection[str]) -> list[str]:
        """The keys that one of its stages builds for these partitions."""
        if not self.partitions or graph.stage(stage).partitions is not graph.stage(self.main).partitions:
            return graph.keys(stage)
        return [key for key in graph.keys(stage) if self.partition_of(key) in partitions]

    @cached_property
    def _partition_set(self) -> frozenset[str]:
        return frozenset(self.partitions)

    def partition_of(self, key: str) -> str:
        return key if key in self._partition_set else key.rpartition("-")[0]


def lay_out(graph: Graph) -> dict[str, Asset]:
    """Each asset comes after its dependencies. A stage that no asset needs runs inside the last."""
    members = defaultdict(list)
    for name, stage in graph.stages.items():
        if stage.asset:
            members[stage.asset].append(name)
    needs = {asset: set().union(*map(graph.ancestors, own)) for asset, own in members.items()}
    last = list(members)[-1]
    needs[last].update(*map(graph.ancestors, graph.stages.keys() - set().union(*needs.values())))
    upstream = {one: {graph.stage(name).asset for name in needs[one]} - {"", one} for one in needs}
    assets = dict[str, Asset]()
    for name in TopologicalSorter(upstream).static_order():
        main = name if name in members[name] else members[name][0]
        is_source = graph.stage(main).observes
        own = needs[name].difference(*(needs[other] for other in upstream[name] if not assets[other].is_source))
        own.update(*(loop for end, loop in graph.loops(graph.order()).items() if end in own))
        assets[name] = Asset(
            name,
            main,
            description=inspect.getdoc(graph.stage(main)),
            stages=members[name] if is_source else [stage for stage in graph.stages if stage in own],
            deps=[assets[dep] for dep in nearest(upstream[name], upstream)],
            is_source=is_source,
            partitions=_partitions(graph, main),
            code_version=_settings_digest(graph, needs[name]),
        )
    return assets


def nearest(names: Collection[str], ancestors: Mapping[str, Collection[str]]) -> list[str]:
    """Leaves out each name that another of them already comes after."""
    return sorted(one for one in names if not any(one in ancestors[other] for other in names if other != one))


def _partitions(graph: Graph, name: str) -> list[str]:
    """Only GPU work is worth a backfill of its own, and only if the study file says what its partitions are."""
    stage = graph.stage(name)
    in_rounds = any(name in loop for loop in graph.loops(graph.order()).values())
    if not (stage.partitions and stage.uses_gpu(graph.study)) or in_rounds:
        return []
    planned = stage.partitions.planned if stage.partitions.found_by else stage.partitions.keys
    return planned(graph.study) if planned else []


def _settings_digest(graph: Graph, names: Collection[str]) -> str:
    declared = [part for name in names for part in graph.stage(name).all_declarations(graph.study)]
    keys = {part.source for part in declared if isinstance(part, Setting) and part.changes_result}
    return fingerprint([graph.digest_of(sorted(keys)), {name: graph.stage(name).version for name in sorted(names)}])
