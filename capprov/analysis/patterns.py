"""Bin by bin, what the maps of query sets share, and how they differ by domain, capability and correctness."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from capprov.analysis.intervals import intervals
from capprov.analysis.maps import Array, Bins, Row, nullable, pearson, standardize
from capprov.analysis.noise import NoisyMap, chunks, combine, shared_source
from capprov.analysis.reliability import assess, noise_p_value
from capprov.analysis.true_maps import difference_q_values, true_terms
from capprov.files.database import connect

STRONG = 1.0
"""The z from which a bin counts as high, as in the paper's consensus."""

Design = Mapping[str, tuple[str | None, str | None]]
"""Each benchmark's domain and capability."""


@dataclass(frozen=True)
class Contrast:
    name: str
    kind: str
    weights: Mapping[str, float]


def design_contrasts(design: Design) -> list[Contrast]:
    """Each two levels of a factor, the interaction of a full 2 x 2, and each two benchmarks that differ in one way."""
    found = []
    for factor, kind in enumerate(("domain", "capability")):
        levels = dict.fromkeys(place[factor] for place in design.values() if place[factor])
        for first, second in combinations(levels, 2):
            weights = _mean_of(design, factor, first, 1) | _mean_of(design, factor, second, -1)
            found.append(Contrast(f"{kind}: {first} − {second}", kind, weights))
    placed = {name: place for name, place in design.items() if all(place)}
    domains, capabilities = (list(dict.fromkeys(place[factor] for place in placed.values())) for factor in (0, 1))
    if len(domains) == len(capabilities) == 2 and len(set(placed.values())) == 4:
        weights = {
            name: (1 if (place[0] == domains[0]) == (place[1] == capabilities[0]) else -1)
            / list(placed.values()).count(place)
            for name, place in placed.items()
        }
        title = f"interaction: ({domains[0]} − {domains[1]}) in {capabilities[0]} − the same in {capabilities[1]}"
        found.append(Contrast(title, "interaction", weights))
    for a, b in combinations(placed, 2):
        if (placed[a][0] == placed[b][0]) != (placed[a][1] == placed[b][1]):
            found.append(Contrast(f"{a} − {b}", "pair", {a: 1, b: -1}))
    return found


def _mean_of(design: Design, factor: int, level: str | None, sign: int) -> dict[str, float]:
    names = [name for name, place in design.items() if place[factor] == level]
    return dict.fromkeys(names, sign / len(names))


def design_tables(design: Design, maps: Mapping[str, NoisyMap], bins: Bins) -> dict[str, list[Row]]:
    """The rows of `design_contrasts` and `design_differences`, from maps of z over the filled bins."""
    summaries, differences = [], []
    for contrast in design_contrasts(design):
        difference = combine([(weight, maps[name]) for name, weight in contrast.weights.items()])
        true = combine(true_terms(contrast.weights, maps))
        trust = assess(true)
        names = {"contrast": contrast.name, "kind": contrast.kind, "benchmarks": list(contrast.weights)}
        summaries.append({**names, "verdict": trust.verdict, "reliability": trust.reliability})
        q_values = difference_q_values(difference.values, true)
        columns = {"difference": difference.values, **intervals(difference).columns(), "q_value": q_values}
        differences += bins.rows(columns, contrast=contrast.name)
    return {"design_contrasts": summaries, "design_differences": differences}


def bin_patterns(maps: Mapping[str, Array], domains: Mapping[str, str | None], bins: Bins) -> list[Row]:
    """Bins that are high for all benchmarks, low for all, or high for just one domain or benchmark. Strongest first."""
    names, z = list(maps), np.array(list(maps.values()))
    if len(names) < 2:
        return []
    groups: dict[frozenset[str], tuple[str, str | None]] = {
        frozenset(name for name in names if domains.get(name) == domain): ("domain_specific", domain)
        for domain in filter(None, domains.values())
    }
    groups |= {frozenset([name]): ("benchmark_specific", name) for name in names}
    rows: list[Row] = []
    for at in np.flatnonzero(np.isfinite(z).all(0)).tolist():
        high = z[:, at] >= STRONG
        if high.all() or (z[:, at] <= -STRONG).all():
            pattern, owner = "general_support" if high.all() else "general_opposition", None
            margin = np.abs(z[:, at]).min()
        elif group := groups.get(frozenset(np.array(names)[high])):
            (pattern, owner), margin = group, z[high, at].min() - z[~high, at].max()
        else:
            continue
        rows.append({**bins.row(at), "pattern": pattern, "specific_to": owner, "margin": float(margin)})
    return sorted(rows, key=lambda row: -row["margin"])


def correctness_tables(
    name: str, queries: Array, correct: Sequence[bool | None], bins: Bins, draws: int = 1000, seed: int = 0
) -> dict[str, list[Row]]:
    """Compares the map of the queries that were answered rightly with that of the others. Each side needs two.

    `queries` [queries, bins] holds filled bins only. Those that were not evaluated are left out.
    """
    evaluated = np.array([value is not None for value in correct])
    queries, right = queries[evaluated].astype(float), np.array(correct)[evaluated].astype(bool)
    test: Row = {"benchmark": name, "correct": int(right.sum()), "incorrect": int((~right).sum())}
    tables: dict[str, list[Row]] = {"correctness_tests": [test], "correctness_differentials": []}
    sides = [queries[right], queries[~right]]
    if any(len(side) < 2 or not np.isfinite(standardize(side.mean(0))).all() for side in sides):
        return tables
    rng = np.random.default_rng([seed, 3])
    maps = [NoisyMap(side.mean(0), {"queries": shared_source(side, draws, rng)}, {}).standardized() for side in sides]
    difference = combine([(1, maps[0]), (-1, maps[1])])
    columns = {"difference": difference.values, **intervals(difference).columns()}
    tables["correctness_differentials"] = bins.rows(columns, benchmark=name)
    observed = pearson(maps[0].values, maps[1].values)
    if np.isfinite(observed):
        as_low = 0
        for size in chunks(draws, max(queries.shape)):
            sums = rng.permuted(np.tile(right, (size, 1)), axis=1) @ queries
            as_low += (pearson(sums, queries.sum(0) - sums) <= observed + 1e-12).sum()
        shuffled = float(1 + as_low) / (1 + draws)
        # Shuffling alone fires when the smaller side is merely noisier, so the difference must exceed its noise too.
        test |= {"pearson": float(observed), "p_value": max(shuffled, _beyond_noise(*maps)), "permutation_p": shuffled}
    return tables


def _beyond_noise(right: NoisyMap, wrong: NoisyMap) -> float:
    """An F test of their difference. Each side is a source of its own, with its own degrees of freedom."""
    sides = {"right": right, "wrong": wrong}
    terms = true_terms({"right": 1, "wrong": -1}, sides)
    sources = {side: combine([term]).sources["queries"] for side, term in zip(sides, terms, strict=True)}
    difference = NoisyMap(combine(terms).values, sources, {})
    return noise_p_value(difference.standardized()) if difference.values.any() else 1.0


CLUSTER_R = 0.5
RECURRENT_Z = 2.0

_RECURRENT = f"""
WITH lists AS (SELECT * FROM top_documents WHERE side = 'top' AND score > 0 AND list_contains($voters, benchmark)),
sizes AS (SELECT benchmark, count(DISTINCT query_id) AS queries FROM top_documents GROUP BY ALL),
support AS (
    SELECT benchmark, doc_id, topic, format, bin_id, sum(1 / log2(1 + place)) / any_value(queries) AS support
    FROM lists JOIN sizes USING (benchmark) GROUP BY ALL
),
standardized AS (
    SELECT *, (support - avg(support) OVER own) / nullif(stddev_samp(support) OVER own, 0) AS z
    FROM support WINDOW own AS (PARTITION BY benchmark)
)
SELECT doc_id, topic, format, bin_id, list(benchmark ORDER BY benchmark) AS benchmarks, sum(z) AS recurrence
FROM standardized WHERE z >= {RECURRENT_Z} GROUP BY ALL HAVING count(*) >= 2
ORDER BY count(*) DESC, recurrence DESC, doc_id
"""


def consensus_bins(maps: Mapping[str, Array], bins: Bins) -> list[Row]:
    """Bins in order of the maps with positive z, then those with z of at least 1, then mean z. It takes two maps."""
    z = np.array([values for values in maps.values() if np.isfinite(values).any()])
    if len(z) < 2:
        return []
    filled = np.isfinite(z).all(0)
    z = np.ascontiguousarray(z.T[filled])  # [bins, maps]
    votes = {"positive": (z > 0).sum(1), "strong": (z >= STRONG).sum(1)}
    rows = bins[filled].rows({**votes, "mean_z": z.mean(1), "sd_z": z.std(1, ddof=1)})
    rows.sort(key=lambda row: (-row["positive"], -row["strong"], -row["mean_z"]))
    return [{"place": place, **row} for place, row in enumerate(rows, 1)]


def profile_clusters(maps: Mapping[str, Array]) -> list[Row]:
    """Average linkage on 1 - r, in the dendrogram's order. A correlation that is undefined counts as 0."""
    names, z = list(maps), np.array(list(maps.values()))
    if len(names) == 1:
        return [{"benchmark": names[0], "position": 0, "cluster": 1, "mean_r": None}]
    r = np.array([pearson(own, z) for own in z])
    tree = hierarchy.linkage(squareform(1 - np.nan_to_num(r), checks=False), "average", optimal_ordering=True)
    order, labels = hierarchy.leaves_list(tree), hierarchy.fcluster(tree, 1 - CLUSTER_R, "distance")
    clusters = list(dict.fromkeys(labels[order]))
    return [
        {
            "benchmark": names[at],
            "position": position,
            "cluster": clusters.index(labels[at]) + 1,
            "mean_r": nullable(np.delete(r[at], at).mean()),
        }
        for position, at in enumerate(order)
    ]


def recurrent_documents(files: Sequence[Path], voters: Collection[str]) -> list[Row]:
    """Documents that strongly support two or more query sets, from files of each query's top documents.

    A query gives its document at place k the weight 1 / log2(1 + k). The mean over a set's queries is standardised
    among the documents that any of them lists, and strong means a z of at least 2.
    """
    with connect({"top_documents": files}) as db:
        return db.sql(_RECURRENT, params={"voters": list(voters)}).to_arrow_table().to_pylist()
