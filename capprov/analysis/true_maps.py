"""Comparisons of the true maps behind noisy ones.

z divides by a spread that includes the noise. So a noisier map has a flatter z and lower correlations, and differs
from a quieter one even where their true maps are the same. These tests take that out. All maps hold z, over the same
bins and from one seed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from capprov.analysis.intervals import adjusted, p_values
from capprov.analysis.maps import Array, Row
from capprov.analysis.noise import SOURCES, NoisyMap, combine
from capprov.analysis.reliability import STRICT, noise_p_value


def _true_covariance(first: NoisyMap, second: NoisyMap) -> float:
    """Their covariance over bins, less that of their noise. Two maps share documents and projections, not queries."""
    shared = {name for name in first.sources if name in second.sources and (first is second or name != "queries")}
    noise = sum(
        np.vdot(first.sources[name].draws, second.sources[name].draws) / len(first.sources[name].draws)
        for name in sorted(shared)
    )
    for key, rows in first.crossings.items():
        if key in second.crossings and shared.issuperset(key):
            noise -= (-1) ** len(key) * np.vdot(rows, second.crossings[key])
    return float(first.values @ second.values - noise) / (len(first.values) - 1)


def true_deltas(maps: Sequence[NoisyMap]) -> list[Row]:
    """Each map's Delta from correlations that are corrected for noise, with a one-sided test.

    Empty if that is unknown: a source of noise is unmeasured, or a map may hold nothing else.
    """
    if any(len(z.sources) < len(SOURCES) or not z.values.std() > 0 for z in maps):
        return []
    maps = [z.standardized() for z in maps]
    covariance = np.array([[_true_covariance(a, b) for b in maps] for a in maps])
    if covariance.diagonal().min() <= 0 or max(map(noise_p_value, maps)) >= STRICT:
        return []
    count, spread, values = len(maps), np.sqrt(covariance.diagonal()), np.array([z.values for z in maps])
    r, rows = covariance / np.outer(spread, spread), []
    for own in range(count):
        weights = np.full((count, count), 1 / ((count - 1) * (count - 2)))
        weights[own] = weights[:, own] = -1 / (2 * (count - 1))
        np.fill_diagonal(weights, 0)
        # Delta's slope in each bin of each map. Taken at the noisy maps, it also covers the noise of the correction.
        slopes = (weights - np.diag((weights * r).sum(1))) / np.outer(spread, spread) @ values
        slopes *= 2 / (values.shape[1] - 1)
        error = combine([(1, z.weighted(slope[:, None])) for z, slope in zip(maps, slopes, strict=True)])
        delta = float((weights * r).sum())
        tail = p_values(replace(error, values=np.array([delta])))[0] / 2
        rows.append({"true_delta": delta, "p_value": float(tail if delta > 0 else 1 - tail)})
    return rows


def true_difference(weights: Mapping[str, float], maps: Mapping[str, NoisyMap]) -> NoisyMap:
    """Like the weighted sum of the maps, but zero wherever their true maps agree, however unequal their noise."""
    return combine(true_terms(weights, maps))


def true_terms(weights: Mapping[str, float], maps: Mapping[str, NoisyMap]) -> list[tuple[float, NoisyMap]]:
    """The terms that add up to a `true_difference`.

    Each z is its true map times the root of its reliability. The weights are shifted alike until those roots cancel.
    Dividing by the roots would do the same, but one map of pure noise would then drown the others.
    """
    used = [maps[name] for name in weights]
    # A reliability within its own error of zero would make the slope of its root endless.
    floor = np.sqrt(2 / len(used[0].values))
    reliabilities = np.array([max(_true_covariance(z, z), 0) for z in used])
    roots, given = np.sqrt(reliabilities), np.array(list(weights.values()))
    shifted = given - given @ roots / roots.sum() if roots.any() else given
    common = np.sum([z.values for z in used], axis=0) / np.sqrt(np.maximum(reliabilities, floor)).sum()
    return [
        (weight, _with_error_of_root(z, common / np.sqrt(max(reliability, floor))))
        for weight, z, reliability in zip(shifted, used, reliabilities, strict=True)
    ]


def _with_error_of_root(z: NoisyMap, effect: Array) -> NoisyMap:
    """Noise that lies along a map is taken for signal, which moves each bin by its share of the common map."""

    def change(rows: Array) -> Array:
        return rows - np.outer(rows @ z.values / (len(z.values) - 1), effect)

    sources = {name: replace(source, draws=change(source.draws)) for name, source in z.sources.items()}
    return NoisyMap(z.values, sources, {key: change(rows) for key, rows in z.crossings.items()})


def difference_q_values(observed: Array, true: NoisyMap) -> Array:
    """The tests of a `true_difference`, for a table that shows the `observed` one. Opposite signs confirm nothing."""
    found = p_values(true)
    return adjusted(np.where(observed * true.values > 0, found, np.maximum(found, 1)))
