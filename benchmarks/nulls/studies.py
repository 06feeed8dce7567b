"""Simulated studies with a known truth, for `nulls/run.py`."""

from dataclasses import dataclass, replace

import numpy as np

from capprov.analysis.contrasts import INTERPERSONAL, PRESCRIPTIVE
from capprov.analysis.maps import Array, Bins
from capprov.analysis.noise import Blocks, Evidence
from capprov.schemas import Row

DESIGN = {"a": ("x", "p"), "b": ("x", "q"), "c": ("y", "p"), "d": ("y", "q")}
"""Four benchmarks, with their domain and capability. Where they are unequal, `a` is the noisiest."""
SIGNAL = 1.5
"""The spread of a true map, which gives a reliability of about 0.75 at the usual noise."""
_GROUPS = 8


@dataclass(frozen=True)
class Scenario:
    together: float = 0.8
    """The share of the noise of queries and projections that moves whole topics and formats."""
    scales: tuple[float, ...] = (1, 1, 1, 1)
    queries: tuple[int, ...] = (24, 24, 24, 24)
    wrong_scale: float = 1
    """How much noisier the wrongly answered queries are. They are a quarter of all."""
    heavy: bool = False
    """Skewed, heavy-tailed documents, 1 to 24 in a bin, with a spread of their own in each bin."""
    shared: float = 0
    """The share of the noise of documents and projections that `b`, `c` and `d` have in common."""
    rest: float = 1
    """The size of all noise but the projections' own."""
    projections: int = 4
    docs: int = 6


SCENARIOS = {
    "independent": Scenario(together=0),
    "together": Scenario(),
    "unequal": Scenario(scales=(2, 1, 1, 0.5), queries=(12, 24, 24, 48), wrong_scale=2),
    "heavy": Scenario(heavy=True),
    "shared": Scenario(shared=0.7),
    "projections": Scenario(rest=0.2, scales=(1.5, 1.5, 1.5, 1.5)),
}


def scenario_of(name: str, projections: int) -> Scenario:
    return replace(SCENARIOS[name], projections=projections)


def grid(topics: int, formats: int) -> Bins:
    """Its first formats are those of the register loading, from both sides in turn."""
    named = [name for pair in zip(PRESCRIPTIVE, INTERPERSONAL, strict=False) for name in pair]
    named += [f"format{at}" for at in range(len(named), formats)]
    pairs = np.array([(f"topic{at}", name) for at in range(topics) for name in named[:formats]], dtype=object)
    return Bins(pairs[:, 0], pairs[:, 1], np.arange(1, len(pairs) + 1))


def field(rng: np.random.Generator, shape: tuple[int, int], together: float, *units: int) -> Array:
    """Noise [*units, bins] of variance 1, of which the share `together` moves whole topics and formats."""
    labels = rng.normal(size=(*units, shape[0], 1)) + rng.normal(size=(*units, 1, shape[1]))
    values = np.sqrt(together / 2) * labels + np.sqrt(1 - together) * rng.normal(size=(*units, *shape))
    return values.reshape(*units, -1)


def unrelated_maps(rng: np.random.Generator, shape: tuple[int, int], count: int) -> Array:
    """Maps [count, bins] of variance 1, with r exactly 0 on the grid and on both marginals."""

    def orthogonal(rows: Array) -> Array:
        columns = rows.reshape(count, -1).T
        return np.linalg.qr(columns)[0].T.reshape(rows.shape) * np.sqrt(len(columns))

    raw = rng.normal(size=(count, *shape))
    raw -= raw.mean((1, 2), keepdims=True)
    topics, formats = raw.mean(2, keepdims=True), raw.mean(1, keepdims=True)
    return sum(map(orthogonal, (topics, formats, raw - topics - formats))).reshape(count, -1) / np.sqrt(3)


def is_right(queries: int) -> Array:
    return np.arange(queries) >= queries // 4


def noise_evidence(rng: np.random.Generator, shape: tuple[int, int], scenario: Scenario) -> dict[str, Evidence]:
    """Benchmarks whose true maps are zero, with noise from each source and from each interaction of them."""
    bins, projections = shape[0] * shape[1], scenario.projections
    sizes = (
        np.clip(rng.lognormal(1.4, 0.9, bins).astype(int), 1, 24) if scenario.heavy else np.full(bins, scenario.docs)
    )
    docs, spread = sizes.max(), rng.lognormal(0, 0.4, bins) if scenario.heavy else 1

    def without_queries() -> Array:
        documents = rng.normal(size=(docs, bins))
        if scenario.heavy:
            documents = (rng.standard_t(3, (docs, bins)) + rng.exponential(size=(docs, bins)) - 1) / 2
        crossed = rng.normal(size=(projections, docs, bins))
        return scenario.rest * spread * (documents + crossed) + field(rng, shape, scenario.together, projections, 1)

    common, found = without_queries(), {}
    for name, scale, queries in zip(DESIGN, scenario.scales, scenario.queries, strict=True):
        own = 2 * field(rng, shape, scenario.together, queries, 1, 1)
        own = own + 2 * field(rng, shape, scenario.together, queries, projections, 1)
        own = own + 2 * rng.normal(size=(queries, 1, docs, bins))
        own += 2 * rng.standard_normal(own.shape, np.float32)
        own *= scenario.rest
        own[~is_right(queries)] *= scenario.wrong_scale
        shared = 0 if name == "a" else scenario.shared
        own += np.sqrt(shared) * common + np.sqrt(1 - shared) * without_queries()
        found[name] = _split(scale * own, sizes)
    return found


def _split(scores: Array, sizes: Array) -> Evidence:
    """As the attribution stages split scores [queries, projections, documents, bins]."""
    counts = (np.arange(scores.shape[2])[:, None] < sizes).astype(float)
    scores = scores * counts
    halves = np.stack([scores[:, :, at::2].sum(2) / np.maximum(counts[at::2].sum(0), 1) for at in (0, 1)], axis=2)
    cells = np.array([halves[group::_GROUPS].mean(0) for group in range(min(_GROUPS, len(scores)))])
    means = scores.sum(2) / sizes
    return Evidence(Blocks(counts, scores.mean((0, 1))), means.mean(1), means.mean(0), cells)


def paired_outcomes(rng: np.random.Generator, experiment: str, shared: float, seeds: int, effect: float) -> list[Row]:
    """Two guides' arms. A forget set has an effect of its own, and the top set is the same for every seed."""
    targets, rows = {"within_topic": 3, "within_group": 3, "global_top": 1}[experiment], []
    for guide in "ab":
        # Nested groups have most of their top documents in common.
        overlap = 0.8 * (experiment == "within_group")
        top = np.sqrt(overlap) * rng.normal() + np.sqrt(1 - overlap) * rng.normal(size=(targets, 1))
        sets = {"top": shared * top + effect, "random": shared * rng.normal(size=(targets, seeds))}
        of_seed = 0.5 * rng.normal(size=seeds)
        labels = {"experiment": experiment, "benchmark": guide, "guide": guide}
        for condition, damage in sets.items():
            points = damage + of_seed + rng.normal(size=(targets, seeds))
            rows += [
                {**labels, "condition": condition, "target": target, "seed": seed, "unlearned": 0.6 - lost / 100}
                for (target, seed), lost in np.ndenumerate(points)
            ]
    return rows


def subtask_outcomes(rng: np.random.Generator, shared: float, seeds: int, effect: float) -> list[Row]:
    """Four topics and five subtasks. A run moves its subtasks together, and a seed's runs share one null control."""
    runs = rng.normal(size=(5, seeds, 5)) + shared * (rng.normal(size=(5, seeds, 1)) + rng.normal(size=(5, 1, 5)) / 2)
    labels = {"experiment": "single_topic", "benchmark": "a"}
    return [
        {**labels, "target": topic, "seed": seed, "subset": subset, "gamma_net": (net - effect) / 100}
        for (topic, seed, subset), net in np.ndenumerate(runs[1:] - runs[0])
    ]
