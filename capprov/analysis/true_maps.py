"""Comparisons of the true maps behind noisy ones.

z divides by a spread that includes the noise. So a noisier map has a flatter z and lower correlations, and differs
from a quieter one even where their true maps are the same. These tests take that out. All maps hold z, over the same
bins and from one seed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from capprov.analysis.intervals import adjusted, intervals
from capprov.analysis.maps import Array, Row
from capprov.analysis.noise import SOURCES, NoisyMap, combine
from capprov.analysis.reliability import STRICT, noise_p_value


def _true_covariances(maps: Sequence[NoisyMap]) -> Array:
    """[maps, maps] over bins, less those of their noise. Two maps share documents and projections, not queries."""

    def products(arrays: list[Array], shared: bool) -> Array:
        if not shared:
            return np.diag([np.vdot(rows, rows) for rows in arrays])
        stacked = np.array([rows.ravel() for rows in arrays])
        return stacked @ stacked.T

    total = products([z.values for z in maps], shared=True)
    for name, source in maps[0].sources.items():
        total -= products([z.sources[name].draws for z in maps], name != "queries") / len(source.draws)
    for key in (key for key in maps[0].crossings if all(key in z.crossings for z in maps)):
        total += (-1) ** len(key) * products([z.crossings[key] for z in maps], "queries" not in key)
    return total / (len(maps[0].values) - 1)


def true_deltas(maps: Sequence[NoisyMap]) -> list[Row]:
    """Each map's Delta from correlations that are corrected for noise, with a one-sided test.

    Empty if that is unknown: a source of noise is unmeasured, or a map may hold nothing else.
    """
    if any(len(z.sources) < len(SOURCES) or not z.values.std() > 0 for z in maps):
        return []
    maps = [z.standardized() for z in maps]
    covariance = _true_covariances(maps)
    if covariance.diagonal().min() <= 0 or max(map(noise_p_value, maps)) >= STRICT:
        return []
    count, spread, values = len(maps), np.sqrt(covariance.diagonal()), np.array([z.values for z in maps])
    r, deltas, terms = covariance / np.outer(spread, spread), np.zeros(count), []
    for at, z in enumerate(maps):
        # The weight of this map's correlation with each map (columns) in each map's Delta (rows).
        weights = np.full((count, count), 1 / ((count - 1) * (count - 2)))
        weights[at] = weights[np.diag_indices(count)] = -1 / (2 * (count - 1))
        weights[:, at] = 0
        deltas += (parts := weights @ r[at])
        weights[:, at] = -parts
        # Each Delta's slope in each bin of this map. Taken at the noisy maps, it also covers the correction's noise.
        slopes = weights / (spread[at] * spread) @ values * 2 / (values.shape[1] - 1)
        terms.append((1, z.weighted(slopes.T)))
    errors = replace(combine(terms), values=deltas, crossings={})
    tails = np.array([intervals(errors.without(np.arange(count) != own)).p_value[0] / 2 for own in range(count)])
    tests = zip(deltas.tolist(), np.where(deltas > 0, tails, 1 - tails).tolist(), strict=True)
    return [{"true_delta": delta, "p_value": p_value} for delta, p_value in tests]


def true_terms(weights: Mapping[str, float], maps: Mapping[str, NoisyMap]) -> list[tuple[float, NoisyMap]]:
    """The terms of a weighted sum of the maps that is zero wherever their true maps agree, however unequal their noise.

    Each z is its true map times the root of its reliability. The weights are shifted alike until those roots cancel.
    Dividing by the roots would do the same, but one map of pure noise would then drown the others.
    """
    (roots, used), given = reliability_roots([maps[name] for name in weights]), np.array(list(weights.values()))
    return list(zip(given - given @ roots / (roots.sum() or 1), used, strict=True))


def reliability_roots(maps: Sequence[NoisyMap]) -> tuple[Array, list[NoisyMap]]:
    """The root of each map's reliability, and the maps with that root's error added to their noise."""
    reliabilities = np.array([max(_true_covariances([z]).item(), 0) for z in maps])
    # A reliability within its own error of zero would make the slope of its root endless.
    floored = np.sqrt(np.maximum(reliabilities, np.sqrt(2 / len(maps[0].values))))
    common = np.sum([z.values for z in maps], axis=0) / floored.sum()
    return np.sqrt(reliabilities), list(map(_with_error_of_root, maps, common / floored[:, None]))


def _with_error_of_root(z: NoisyMap, effect: Array) -> NoisyMap:
    """Noise that lies along a map is taken for signal, which moves each bin by its share of the common map."""
    moved = z.changed(lambda rows: rows - np.multiply.outer(rows @ z.values / (len(z.values) - 1), effect))
    return replace(moved, values=z.values)


def difference_q_values(observed: Array, true: NoisyMap) -> Array:
    """The tests of a sum of `true_terms`, for a table that shows the `observed` one. Opposite signs confirm nothing."""
    found = intervals(true).p_value
    return adjusted(np.where(observed * true.values > 0, found, np.maximum(found, 1)))
