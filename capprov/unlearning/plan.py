"""Expands the `unlearning` section into runs."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from capprov.store import fingerprint
from capprov.study.unlearning import Experiment, Region, UnlearningSettings
from capprov.unlearning.selection import Pool, by_score

_RETAIN_EPOCHS = 4
"""A stored retain set is this many times `retain_docs`, so that each epoch can draw other documents from it."""
_ARMS = 3


@dataclass(frozen=True, eq=False)
class PlannedRun:
    experiment: Experiment
    target: str
    condition: str
    seed: int
    guide: str | None
    topics: list[str]
    """Those that the forget set is confined to and the retain set avoids. Empty for the whole working set."""
    forget: np.ndarray
    retain: np.ndarray

    @property
    def key(self) -> str:
        """The partition key, which is different for every run."""
        target = re.sub(r"[:/]", ".", self.target)
        if not re.fullmatch(r"[\w-]{1,100}([:/][\w-]{1,50})?", self.target, re.ASCII):
            target = re.sub(r"[^\w-]", "_", target, flags=re.ASCII)[:60] + "-" + fingerprint(self.target)[:8]
        return f"{self.experiment}.{target}.{self.condition}.seed{self.seed}"


@dataclass(frozen=True)
class Guide:
    name: str
    scores: np.ndarray
    """One for each document of the pool."""
    topics: list[str]
    """Leading first."""


@dataclass(frozen=True)
class _Planner:
    pool: Pool
    settings: UnlearningSettings
    seed: int

    def forgetting(
        self, experiment: Experiment, target: str, arm: str, guide: str | None, topics: list[str], forget: np.ndarray
    ) -> PlannedRun:
        retain = self.pool.retain(_RETAIN_EPOCHS * self.settings.retain_docs, self.seed, topics, forget)
        return PlannedRun(experiment, target, arm, self.seed, guide, topics, forget, retain)

    def topic_draw(self, topic: str, format: str | None = None) -> np.ndarray:
        return self.pool.within([topic], self.seed, format)[: self.settings.forget_docs]

    def null_control(self) -> PlannedRun:
        """As large as the mean topic's forget set, whichever topics the study forgets."""
        size = round(np.minimum(self.pool.topic_sizes(), self.settings.forget_docs).mean())
        return self.forgetting("null_control", "all", "random", None, [], self.pool.shuffled(self.seed)[:size])

    def single_topic(self, topic: str, format: str | None) -> PlannedRun:
        target = topic if format is None else f"{topic}/{format}"
        return self.forgetting("single_topic", target, "random", None, [topic], self.topic_draw(topic, format))

    def topic_group(self, guide: Guide, size: int) -> PlannedRun:
        topics = guide.topics[:size]
        forget = np.concatenate([np.zeros(0, int), *map(self.topic_draw, topics)])
        return self.forgetting("topic_group", f"{guide.name}:top{size}", "random", guide.name, topics, forget)

    def arms(self, experiment: Experiment, target: str, guide: Guide, topics: list[str] | None) -> Iterator[PlannedRun]:
        candidates = self.pool.shuffled(self.seed) if topics is None else self.pool.within(topics, self.seed)
        k = min(self.settings.top_k, len(candidates) // _ARMS)
        ranked = by_score(candidates, guide.scores)
        arms = {"top": ranked[:k], "random": self.pool.matched(ranked[:k], candidates)}
        if experiment == "within_topic":
            arms["bottom"] = ranked[::-1][:k]
        for condition, forget in arms.items():
            yield self.forgetting(experiment, target, condition, guide.name, topics or [], forget)

    def guided(self, experiments: Collection[str], guide: Guide) -> Iterator[PlannedRun]:
        sizes = sorted(self.settings.group_sizes)
        if "topic_group" in experiments:
            yield from (self.topic_group(guide, size) for size in sizes)
        if "within_topic" in experiments:
            for topic in guide.topics[: self.settings.guided_topics]:
                yield from self.arms("within_topic", f"{guide.name}:{topic}", guide, [topic])
        if "within_group" in experiments:
            for size in sizes:
                yield from self.arms("within_group", f"{guide.name}:top{size}", guide, guide.topics[:size])
        if "global_top" in experiments:
            yield from self.arms("global_top", f"{guide.name}:all", guide, None)


def plan_runs(
    pool: Pool, settings: UnlearningSettings, experiments: Collection[str], regions: list[Region], guides: list[Guide]
) -> list[PlannedRun]:
    """`regions` are those of `single_topic`."""
    runs = []
    for seed in settings.seeds:
        planner = _Planner(pool, settings, seed)
        if "null_control" in experiments:
            runs.append(planner.null_control())
        if "single_topic" in experiments:
            runs += [planner.single_topic(topic, format) for topic, format in dict.fromkeys(regions)]
        runs += [run for guide in guides for run in planner.guided(experiments, guide)]
    return runs


def leading(values: Mapping[str, float]) -> list[str]:
    """Topics from the highest value down. Ties keep the mapping's order."""
    return sorted(values, key=lambda topic: -values[topic])
