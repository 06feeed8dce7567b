"""Whether the queries that the model gets right lean on other bins than those that it gets wrong."""

from collections.abc import Sequence

import numpy as np

from capprov.analysis.correlation import pearson
from capprov.analysis.intervals import intervals
from capprov.analysis.maps import Array, Bins, Row, standardize
from capprov.analysis.noise import NoisyMap, combine, shared_source
from capprov.analysis.reliability import noise_p_value
from capprov.analysis.resampling import chunks
from capprov.analysis.true_maps import true_terms


def correctness_tables(
    name: str, queries: Array, correct: Sequence[bool | None], bins: Bins, draws: int = 1000, seed: int = 0
) -> dict[str, list[Row]]:
    """`queries` [queries, bins] holds filled bins only. Each side needs two queries; unevaluated ones are left out."""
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
    columns = {"difference": difference.values, **intervals(difference).ends()}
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
