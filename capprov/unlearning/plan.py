"""Expands the `unlearning` section into runs, and draws their sets. A set is an array of positions in the pool."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capprov.schemas import Row
from capprov.store import fingerprint
from capprov.study.draws import priorities, proportional_quotas
from capprov.study.unlearning import Experiment, Region, UnlearningSettings

_LENGTH_TOLERANCE = 0.1


class Pool:
    """The documents that may be forgotten or retained: a table of doc_id, topic, format and token_count."""

    def __init__(self, documents: pa.Table, max_tokens: int) -> None:
        self.documents = documents
        self.lengths = np.minimum(documents["token_count"].to_numpy(), max_tokens)
        self.topics: list[str] = sorted(pc.unique(documents["topic"]).to_pylist())
        self._topic_codes = pc.index_in(documents["topic"], pa.array(self.topics, pa.string())).to_numpy()
        self.topic_sizes = dict(zip(self.topics, np.bincount(self._topic_codes).tolist(), strict=True))
        self.shuffled = cache(self._shuffled)

    def _shuffled(self, seed: int) -> np.ndarray:
        """All positions, ordered by a hash of the id, so that a draw changes little when the pool does."""
        return np.argsort(priorities(self.documents["doc_id"], f"unlearning/{seed}"[:64]), kind="stable")

    def within(self, topics: Collection[str], seed: int, format: str | None = None) -> np.ndarray:
        """The documents of these topics, in the seed's order."""
        chosen = np.isin(self._topic_codes, [code for code, topic in enumerate(self.topics) if topic in topics])
        if format is not None:
            chosen &= pc.equal(self.documents["format"], format).to_numpy()
        order = self.shuffled(seed)
        return order[chosen[order]]

    def retain(self, count: int, seed: int, without_topics: Collection[str], forget: np.ndarray) -> np.ndarray:
        """Up to `count` documents of the other topics, in proportion to their sizes, and none that is forgotten."""
        others = self.within(set(self.topics) - set(without_topics), seed)
        others = others[~np.isin(others, forget)]
        codes = self._topic_codes[others]
        shares = proportional_quotas(np.bincount(codes).tolist(), min(count, len(others)))
        return np.concatenate([others[:0], *(others[codes == code][:share] for code, share in enumerate(shares))])

    def matched(self, targets: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """For each of the `targets`, the first free candidate within 10% of its length, or else the nearest."""
        free = ~np.isin(candidates, targets)
        lengths = self.lengths[candidates]
        picks = []
        for length in np.sort(self.lengths[targets]):
            excess = np.maximum(np.abs(lengths - length) - _LENGTH_TOLERANCE * length, 0)
            picks.append(int(np.argmin(np.where(free, excess, np.inf))))
            free[picks[-1]] = False
        return candidates[picks]


_SEED_OFFSET = 1_000_003


def control_topics(
    sizes: Mapping[str, int], documents: int, tested: Iterable[Collection[str]], leaders: Collection[str]
) -> list[list[str]]:
    """The topics of a few controls, such that each of the `tested` sets of topics has one that holds none of it.

    Sets share a control as long as that keeps a third of the topics, two at least, and enough `documents`. Within
    that limit, a control also leaves out the `leaders`, the topics that the maps point to.
    """

    def is_broad(topics: set[str]) -> bool:
        return len(topics) >= max(2, len(sizes) / 3) and sum(sizes[topic] for topic in topics) >= documents

    controls: list[set[str]] = []
    for topics in map(set, tested):
        others = sizes.keys() - topics
        if not others or any(control <= others for control in controls):
            continue
        if shared := next((control for control in controls if is_broad(control - topics)), None):
            shared -= topics
        else:
            controls.append(others.difference(leaders) if is_broad(others.difference(leaders)) else others)
    return [sorted(control) for control in controls]


def control_of(run: Row, controls: Sequence[Row]) -> Row | None:
    """The first of its seed's null controls that lists none of the run's topics. The paper's lists none at all."""
    if run["experiment"] == "null_control":
        return run
    return next(
        (one for one in controls if one["seed"] == run["seed"] and set(run["topics"]).isdisjoint(one["topics"])), None
    )


def training_seed(run: Row) -> int:
    """A control from a single topic can have the sets of that topic's own run, and must not be a copy of it."""
    return run["seed"] + _SEED_OFFSET * (run["experiment"] == "null_control" and len(run["topics"]) == 1)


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
    """Those that the forget set is confined to, or empty for all. Only a null control retains documents of them."""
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
    """The benchmark's score for each document of the pool."""
    topics: list[str]
    """Its topics, with the leading one first."""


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

    def null_controls(
        self, runs: Sequence[PlannedRun], leaders: Collection[str], earlier: Sequence[list[str]]
    ) -> Iterator[PlannedRun]:
        """Controls for the `runs` that no `earlier` control serves. Each is as large as the mean topic's forget set."""
        sizes = self.pool.topic_sizes
        size = round(np.minimum(list(sizes.values()), self.settings.forget_docs).mean())
        if self.settings.null_control == "all_topics":
            if not earlier:
                yield self.forgetting("null_control", "all", "random", None, [], self.pool.shuffled(self.seed)[:size])
            return
        tested = [run.topics for run in runs if not any(set(run.topics).isdisjoint(other) for other in earlier)]
        # The top documents of the whole working set are a region under test that has no topic.
        top = [at for run in runs if (run.experiment, run.condition) == ("global_top", "top") for at in run.forget]
        for number, topics in enumerate(
            control_topics(sizes, size, tested if earlier else [*tested, []], leaders), len(earlier) + 1
        ):
            drawn = self.pool.within(topics, self.seed)
            target = "all" if number == 1 else f"all:{number}"
            run = self.forgetting("null_control", target, "random", None, [], drawn[~np.isin(drawn, top)][:size])
            yield replace(run, topics=topics)

    def arms(self, experiment: Experiment, target: str, guide: Guide, topics: list[str] | None) -> Iterator[PlannedRun]:
        candidates = self.pool.shuffled(self.seed) if topics is None else self.pool.within(topics, self.seed)
        k = min(self.settings.top_k, len(candidates) // _ARMS)
        ranked = candidates[np.lexsort((candidates, -guide.scores[candidates]))]  # the seed decides no tie
        arms = {"top": ranked[:k], "random": self.pool.matched(ranked[:k], candidates)}
        if experiment == "within_topic":
            arms["bottom"] = ranked[::-1][:k]
        for condition, forget in arms.items():
            yield self.forgetting(experiment, target, condition, guide.name, topics or [], forget)

    def guided(self, experiments: Collection[str], guide: Guide) -> Iterator[PlannedRun]:
        sizes = sorted(self.settings.group_sizes)
        if "topic_group" in experiments:
            for size in sizes:
                topics = guide.topics[:size]
                forget = np.concatenate([np.zeros(0, int), *map(self.topic_draw, topics)])
                yield self.forgetting("topic_group", f"{guide.name}:top{size}", "random", guide.name, topics, forget)
        if "within_topic" in experiments:
            for topic in guide.topics[: self.settings.guided_topics]:
                yield from self.arms("within_topic", f"{guide.name}:{topic}", guide, [topic])
        if "within_group" in experiments:
            for size in sizes:
                yield from self.arms("within_group", f"{guide.name}:top{size}", guide, guide.topics[:size])
        if "global_top" in experiments:
            yield from self.arms("global_top", f"{guide.name}:all", guide, None)


def plan_runs(
    pool: Pool,
    settings: UnlearningSettings,
    experiments: Collection[str],
    regions: list[Region],
    guides: list[Guide],
    earlier_controls: Sequence[list[str]] = (),
) -> list[PlannedRun]:
    """`regions` are those of `single_topic`. `earlier_controls` has the topics of an earlier round's null controls."""
    runs, leaders = [], {topic for guide in guides for topic in guide.topics[:1]}
    for seed in settings.seeds:
        planner, own = _Planner(pool, settings, seed), []
        for topic, format in dict.fromkeys(regions) if "single_topic" in experiments else ():
            target, forget = topic if format is None else f"{topic}/{format}", planner.topic_draw(topic, format)
            own.append(planner.forgetting("single_topic", target, "random", None, [topic], forget))
        own += [run for guide in guides for run in planner.guided(experiments, guide)]
        runs += [*planner.null_controls(own, leaders, earlier_controls), *own]
    return runs


def expected_controls(settings: UnlearningSettings, topics: int, singly: int, guides: int) -> tuple[int, int]:
    """A seed's null controls in each round, before there are maps, if `singly` of the `topics` are forgotten alone.

    It takes the topics to be equal in size, and the guides to lead with different ones.
    """
    if settings.null_control == "all_topics":
        return 1, 0
    names = list(map(str, range(topics)))
    orders = [np.roll(names, -(at * topics // guides)).tolist() for at in range(guides)]
    groups = [order[:size] for order in orders for size in sorted(settings.group_sizes)]
    tested = {
        "single_topic": [[name] for name in list(dict.fromkeys(np.transpose(orders).flat))[:singly]],
        "topic_group": groups,
        "within_topic": [[name] for order in orders for name in order[: settings.guided_topics]],
        "within_group": groups,
    }
    sizes, leaders, later = dict.fromkeys(names, 1), [order[0] for order in orders], settings.followup_experiments
    now = [own for name in tested if name in settings.experiments and name not in later for own in tested[name]]
    first = control_topics(sizes, 1, [*now, []], leaders)
    unserved = [own for name in later for own in tested[name] if not any(set(own).isdisjoint(one) for one in first)]
    return len(first), len(control_topics(sizes, 1, unserved, leaders))


def leading(values: Mapping[str, float]) -> list[str]:
    """Topics from the highest value down. Ties keep the mapping's order."""
    return sorted(values, key=lambda topic: -values[topic])
