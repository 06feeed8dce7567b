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


def spearman(first: Array, second: Array) -> float:
    both = np.isfinite(first) & np.isfinite(second)
    return float(pearson(stats.rankdata(first[both]), stats.rankdata(second[both])))


def correlation_matrices(maps: Array, weights: Array) -> Array:
    """Pearson r [draws, maps, maps] of complete `maps` [(draws,) maps, bins] under bin weights [draws, bins]."""
    shares = (weights / weights.sum(-1, keepdims=True))[:, None]
    residuals = maps - (maps * shares).sum(-1, keepdims=True)
    covariance = (residuals * shares) @ residuals.swapaxes(1, 2)
    spread = np.sqrt(np.einsum("dii->di", covariance))
    with np.errstate(invalid="ignore", divide="ignore"):
        r = covariance / (spread[:, :, None] * spread[:, None, :])
    return np.where(((weights > 0).sum(-1) >= FEWEST_BINS)[:, None, None], r, np.nan)
