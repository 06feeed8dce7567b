"""Intervals and tests from bootstrap variances.

Percentiles of the draws cover far too little with a few documents or projections. So the draws give a variance, each
bin's variance is shrunk towards those of the other bins (Smyth 2004), and the interval takes Student's t.
"""

from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

from capprov.analysis.maps import Array
from capprov.analysis.noise import NoisyMap, Source

LEVEL = 0.95


@dataclass(frozen=True)
class Intervals:
    low: Array
    high: Array
    q_value: Array
    """Two-sided against zero, after Benjamini-Hochberg."""

    def ends(self, prefix: str = "") -> dict[str, Array]:
        return {f"{prefix}low": self.low, f"{prefix}high": self.high}


def intervals(noisy: NoisyMap) -> Intervals:
    """Over all the map's sources of noise; NaN if it has none."""
    parts = [(noisy.unique_shares[name], *moderated_variance(source)) for name, source in noisy.sources.items()]
    variance = np.zeros(len(noisy.values)) + sum(share * part for share, part, _ in parts)
    if not variance.all():
        return Intervals(*np.full((3, len(variance)), np.nan))
    freedom = variance**2 / sum((share * part) ** 2 / degrees for share, part, degrees in parts)  # Satterthwaite
    margin = stats.t.ppf((1 + LEVEL) / 2, freedom) * np.sqrt(variance)
    # Tests never shrink a variance down. Scores have heavy tails, and one wild document would make a discovery.
    own = sum(noisy.unique_shares[name] * source.variance for name, source in noisy.sources.items())
    p_values = 2 * stats.t.sf(np.abs(noisy.values) / np.sqrt(np.maximum(variance, own)), freedom)
    return Intervals(noisy.values - margin, noisy.values + margin, stats.false_discovery_control(p_values))


def moderated_variance(source: Source) -> tuple[Array, Array]:
    """Each bin's variance and degrees of freedom, once it has borrowed from the other bins as far as they are alike."""
    own, freedom = source.variance / source.relative_variance, source.freedom.astype(float)
    measured = (freedom > 0) & (own > 0)
    if measured.sum() < 2:
        return own.max() * source.relative_variance, np.full(len(own), max(freedom.max(), 1))
    prior, prior_freedom = _fit_prior(own[measured], freedom[measured])
    prior_freedom = min(prior_freedom, max(source.total_freedom - freedom.mean(), 0))
    # A bin that shows no spread of its own needs the prior even where the others make no use of it.
    borrowed = np.where(measured, prior_freedom, max(prior_freedom, 1))
    return (borrowed * prior + freedom * own) / (borrowed + freedom) * source.relative_variance, borrowed + freedom


def _fit_prior(variances: Array, freedom: Array) -> tuple[float, float]:
    """The scale and degrees of freedom of the true variances, from the moments of the observed ones' logarithms."""
    logs = np.log(variances) - special.digamma(freedom / 2) + np.log(freedom / 2)
    # Weighted by precision, so that bins with one degree of freedom do not drown those with many.
    sampling = special.polygamma(1, freedom / 2)
    weights = 1 / (sampling + np.median(sampling))
    centre = np.average(logs, weights=weights)
    excess = np.average((logs - centre) ** 2 * len(logs) / (len(logs) - 1) - sampling, weights=weights)
    if excess < 1e-6:
        return float(np.average(variances, weights=freedom)), np.inf
    half = optimize.brentq(lambda x: special.polygamma(1, x) - excess, 1e-6, 1e7)
    return float(np.exp(centre + special.digamma(half) - np.log(half))), 2 * half
