"""Correlations of maps, over the bins that both fill."""

import numpy as np
from scipy import stats

from capprov.analysis.maps import Array

FEWEST_BINS = 3
"""Two points always correlate perfectly."""


def pearson(first: Array, second: Array) -> Array:
    """Along the last axis, with broadcasting. NaN where it is undefined."""
    both = np.isfinite(first) & np.isfinite(second)
    count = both.sum(-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        x, y = (np.where(both, values, 0) for values in (first, second))
        x, y = (both * (values - values.sum(-1, keepdims=True) / count) for values in (x, y))
        r = (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
    return np.where(count[..., 0] >= FEWEST_BINS, np.clip(r, -1, 1), np.nan)


def spearman(first: Array, second: Array) -> Array:
    """Like `pearson`."""
    both = np.isfinite(first) & np.isfinite(second)
    return pearson(
        *(stats.rankdata(np.where(both, side, np.nan), axis=-1, nan_policy="omit") for side in (first, second))
    )


def summed_correlations(maps: Array, weights: Array) -> Array:
    """Each map's Pearson r with all the others, summed: [draws, maps].

    `maps` [(draws,) maps, bins] are complete, and `weights` [draws, bins] say how often each bin counts.
    """
    shares = (weights / weights.sum(-1, keepdims=True))[:, None]
    residuals = (maps - (maps * shares).sum(-1, keepdims=True)) * np.sqrt(shares)
    with np.errstate(invalid="ignore", divide="ignore"):
        units = residuals / np.linalg.norm(residuals, axis=-1, keepdims=True)
    sums = np.einsum("dmb,db->dm", units, units.sum(1)) - 1
    return np.where(((weights > 0).sum(-1) >= FEWEST_BINS)[:, None], sums, np.nan)
