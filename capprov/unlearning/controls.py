"""Which topics each null control is drawn from, and which control a run is compared with."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from capprov.schemas.rows import Row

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
