"""Which stages a study has, what each waits for, and their order."""

from collections.abc import Hashable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any

from capprov.graph.declarations import Declaration, Setting
from capprov.graph.stage import Input, Stage
from capprov.messages import CapprovError, WiringError, suggest
from capprov.study import Study


class Lineage:
    def __init__(self, study: Study, stages: Sequence[type[Stage]]) -> None:
        """The stages keep their given order, as far as their dependencies allow."""
        self.study, self.known_stages = study, stages
        tables = [table for stage in stages for table in stage.tables if table not in stage.refines]
        for kind, names in (("stages", [stage.name for stage in stages]), ("tables", tables)):
            if repeated := [name for name in names if names.count(name) > 1]:
                raise WiringError(f"two {kind} are named {repeated[0]!r}")
        self._limiters = [stage for stage in stages if stage.limits and stage.enabled(study)]
        waits = {stage: list(dict.fromkeys(self._waits_for(stage))) for stage in stages}
        self._deps: dict[str, list[str]] = {}
        self._ancestors: dict[str, set[str]] = {}
        self._made_from: dict[Hashable, set[Hashable]] = {}
        places: dict[type[Stage], int] = {}
        for stage in TopologicalSorter(waits).static_order():
            if stage not in waits:
                raise WiringError(f"{stage.name} is an input, but not among the stages")
            parts = list(stage.all_declarations(study))
            required = [part.stage for part in parts if isinstance(part, Input) and not part.optional]
            if stage.enabled(study) and all(earlier in places for earlier in required):
                earlier = [dep for dep in waits[stage] if dep in places]
                places[stage] = max([stages.index(stage), *(places[dep] for dep in earlier)])
                self._deps[stage.name] = [dep.name for dep in earlier]
                self._ancestors[stage.name] = {stage.name}.union(*(self._ancestors[dep.name] for dep in earlier))
                for declared in [*stage.declarations(), *parts]:
                    self._check_through(stage, declared)
            self._made_from[stage] = set().union(*map(self._sources, stage.declarations()))
        self.stages = {stage.name: stage for stage in sorted(places, key=places.__getitem__)}
        """The stages that are on in this study, each after its dependencies."""

    def stage(self, name: str) -> type[Stage]:
        if name not in self.stages:
            is_off = self.study.model is None and any(stage.name == name for stage in self.known_stages)
            hint = "It has no `model`, so it only forecasts and mixes." if is_off else suggest(name, self.stages)
            raise CapprovError(f"this study has no asset {name!r}. {hint}")
        return self.stages[name]

    def deps(self, name: str) -> list[str]:
        return self._deps[name]

    def ancestors(self, name: str) -> set[str]:
        """The names of this stage and of every stage that it waits for, directly or not."""
        return self._ancestors[self.stage(name).name]

    def loops(self, names: Sequence[str]) -> dict[str, list[str]]:
        """The groups of these stages that are built round after round, each under the name of its last stage."""
        limits = [stage.limits for stage in map(self.stage, names) if stage.limits]
        loops = [[name for name in names if self.stage(name).partitions in own] for own in limits]
        return {loop[-1]: loop for loop in loops}

    def order(self, until: str | None = None) -> list[str]:
        """The stages' names in the order of building. With `until`, only that stage or asset and what it needs."""
        if until and until not in self.stages:
            until = next((name for name, stage in self.stages.items() if stage.asset == until), until)
        wanted = self.stages if until is None else self.ancestors(until)
        # A stage's partitions are all there only once the stage that limits them has had its say.
        limiting = [name for name, stage in self.stages.items() if stage.limits and set(self.deps(name)) <= set(wanted)]
        return [name for name in self.stages if name in wanted or name in limiting]

    def _waits_for(self, stage: type[Stage]) -> Iterator[type[Stage]]:
        yield from (inputs := [part.stage for part in stage.all_declarations(self.study) if isinstance(part, Input)])
        for limiter in self._limiters:
            if stage.partitions not in limiter.limits and any(one.partitions in limiter.limits for one in inputs):
                yield limiter
        yield from stage.waits_for(self.study)
        if stage.partitions and stage.partitions.found_by:
            yield stage.partitions.found_by

    def _sources(self, declared: Declaration[Any]) -> set[Hashable]:
        """The study keys and stages that a declaration reads, and everything that those stages were made from."""
        sources = {part.source for part in declared.parts(self.study) if part.changes_result}
        return sources.union(*(self._made_from.get(source, ()) for source in sources))

    def _check_through(self, stage: type[Stage], declared: Declaration[Any]) -> None:
        if declared.through:
            covered = self._sources(declared.through)
            for part in declared.parts(self.study):
                keys = part.source if isinstance(part, Setting) else ()
                within = {part.source, *(keys[:depth] for depth in range(len(keys)))}
                if part.source and part.changes_result and covered.isdisjoint(within):
                    raise WiringError(
                        f"{stage.name}: {declared.through.name} is not made from {part.name}, so remove `through`"
                    )
