"""Correlations of maps, over the bins that both fill."""

import numpy as np
from scipy import stats

from capprov.analysis.maps import Array

FEWEST_BINS = 3
"""Two points always correlate perfectly."""


def pearson(first: Array, second: Array) -> Array:
    """Along the last axis, with broadcasting. NaN where it is undefined."""
    both = np.isfinite(first) & np.isfinite(second)
    copies = both.astype(float)
    with np.errstate(invalid="ignore", divide="ignore"):
        x, y = (_residuals(np.where(both, values, 0), copies) for values in (first, second))
        r = (copies * x * y).sum(-1) / np.sqrt((copies * x * x).sum(-1) * (copies * y * y).sum(-1))
    return np.where((copies > 0).sum(-1) >= FEWEST_BINS, np.clip(r, -1, 1), np.nan)


def _residuals(values: Array, copies: Array) -> Array:
    return values - (copies * values).sum(-1, keepdims=True) / copies.sum(-1, keepdims=True)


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
