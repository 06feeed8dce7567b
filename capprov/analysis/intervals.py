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
_HEAVY_TAILS = 3
"""The degrees of freedom for a bin with one document, which gives no sign of being a wild one."""


@dataclass(frozen=True)
class Intervals:
    low: Array
    high: Array
    p_value: Array
    """Two-sided, against zero."""

    @property
    def q_value(self) -> Array:
        return adjusted(self.p_value)

    def columns(self, prefix: str = "") -> dict[str, Array]:
        return {f"{prefix}low": self.low, f"{prefix}high": self.high, f"{prefix}q_value": self.q_value}


def adjusted(found: Array) -> Array:
    """Benjamini and Hochberg's q values, of p values that are all known or all NaN."""
    return stats.false_discovery_control(found) if np.isfinite(found).all() else found


def intervals(noisy: NoisyMap) -> Intervals:
    """Each value's interval and test, over all the map's sources of noise. They are NaN if it has none."""
    if len(noisy.values) == 1:
        # One value measures an interaction too roughly to take it out, so it is counted twice.
        noisy = NoisyMap(noisy.values, noisy.sources, {})
    parts = [(noisy.unique_shares[name], *moderated_variance(source)) for name, source in noisy.sources.items()]
    variance = np.zeros(len(noisy.values)) + sum(share * part for share, part, _ in parts)
    if not variance.all():
        return Intervals(*np.full((3, len(variance)), np.nan))
    freedom = variance**2 / sum((share * part) ** 2 / degrees for share, part, degrees in parts)  # Satterthwaite
    if len(variance) == 1 and any(degrees[0] == 1 for _, _, degrees in parts):
        freedom = np.ones(1)  # Two units can agree by luck, and no other value is there to show it.
    margin = stats.t.ppf((1 + LEVEL) / 2, freedom) * np.sqrt(variance)
    # Tests never shrink a variance down. Scores have heavy tails, and one wild document would make a discovery.
    own = sum(noisy.unique_shares[name] * source.variance for name, source in noisy.sources.items())
    # Among many tests the far tail counts, so they allow that a share of a variance is as unsure as all of it.
    freedom = variance**2 / sum(part**2 / degrees for _, part, degrees in parts)
    freedom = np.maximum(freedom, np.min([degrees for _, _, degrees in parts], axis=0))
    for source in noisy.sources.values():
        freedom = np.where(source.freedom == 0, np.minimum(freedom, _HEAVY_TAILS), freedom)
    p_value = 2 * stats.t.sf(np.abs(noisy.values) / np.sqrt(np.maximum(variance, own)), freedom)
    return Intervals(noisy.values - margin, noisy.values + margin, p_value)


def trusted_share(source: Source) -> float:
    """How much of the source's `independent_bins` to count on. A few units can show too many by luck."""
    if not source.shared:
        return 1.0
    # The figure rests on the products of each two independent contrasts of the units.
    if products := source.freedom[0] * (source.freedom[0] - 1) / 2:
        return float(max(products / (products + 2), 1 / source.independent_bins))
    # Two units have none, so assume that they move whole rows of a square grid.
    return float(min(1, np.sqrt(len(source.freedom)) / source.independent_bins))


def moderated_variance(source: Source) -> tuple[Array, Array]:
    """Each bin's variance and degrees of freedom, once it has borrowed from the other bins as far as they are alike."""
    own, freedom = source.variance / source.relative_variance, source.freedom.astype(float)
    measured = (freedom > 0) & (own > 0)
    if measured.sum() < 2:
        return own.max() * source.relative_variance, np.full(len(own), max(freedom.max(), 1))
    prior, prior_freedom = _fit_prior(own[measured], freedom[measured])
    prior_freedom = min(prior_freedom, max(source.total_freedom * trusted_share(source) - freedom.mean(), 0))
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
    half = optimize.brentq(lambda x: special.zeta(2, x) - excess, 1e-6, 1e7)  # trigamma, without its slow wrapper
    return float(np.exp(centre + special.digamma(half) - np.log(half))), 2 * half
