"""A map at the level of bins, topics or formats, as a decision needs it: by token, and without what may be noise."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, stats

from capprov.analysis.maps import Array, Bins
from capprov.analysis.noise import Evidence, noisy_map
from capprov.analysis.pooling import NORMAL_MARGIN, POOLING_DRAWS, BinNoise, pool
from capprov.analysis.reliability import STRICT
from capprov.analysis.support import AXES, Support, find_support

_NEARLY_AS_FAR = 0.9


@dataclass(frozen=True)
class RegionScores:
    """In standard deviations of the true map. Both arrays hold 0 where nothing is scored."""

    z: Array
    """The best guess at each region's score, against the mean over all scored tokens."""
    lead: Array
    """How far it lies from the median region, as far as the evidence shows that. Most regions have 0."""

    @property
    def too_noisy(self) -> bool:
        return not np.ptp(self.lead) > 1e-9


def region_scores(evidence: Evidence, bins: Bins, tokens: sparse.csr_array, level: str) -> RegionScores | None:
    """`tokens` [bins, regions] holds each bin's corpus tokens under its region. None if the noise is unmeasured.

    A score comes from a document's mean loss over tokens, so it stands for each of them and is not divided among them.
    """
    support = find_support(evidence, bins)
    noisy, bins, tokens = noisy_map(evidence, POOLING_DRAWS), bins[evidence.filled], tokens[evidence.filled]
    if "documents" not in noisy.sources or not noisy.values.std() > 0 or not tokens.sum():
        return None
    noise = replace(BinNoise.of(noisy, bins), level_margin=0)  # what moves all bins alike changes no choice among them
    pooled, sizes = pool(noisy.values, noise, bins), tokens.sum(0)
    bin_variance = ((pooled["high"] - pooled["low"]) / 2 / NORMAL_MARGIN) ** 2
    shares, scored = tokens / sizes.clip(1), sizes > 0
    score, variance = pooled["score"] @ shares, bin_variance @ shares**2
    if level in AXES:
        variance += scored * noise.shared[AXES.index(level)] * (1 - (shares**2).sum(0))
    unit = np.sqrt(score[scored].var() + variance[scored].mean()) or 1
    z = np.where(scored, score - np.average(score, weights=sizes), 0) / unit
    return RegionScores(z, _bin_leads(pooled["score"], bin_variance, support, bins) @ shares / unit)


def _bin_leads(scores: Array, variance: Array, support: Support, bins: Bins) -> Array:
    """A bin that the verdict's rule names has its own lead. Any other has those of its topic and format, if named."""
    own, inherited = _leads(scores, variance, support.named["bin"], scores.mean()), np.zeros(len(bins))
    for axis in AXES:
        members = bins.members(axis)[1]
        others = (own == 0) @ members
        means, of_means = ((own == 0) * values @ members / others.clip(1) for values in (scores, variance))
        if (known := others > 0).any() and members.shape[1] < len(bins):
            leads, named = np.zeros(len(means)), support.named[axis][known]
            leads[known] = _leads(means[known], of_means[known] / others[known], named, scores.mean())
            inherited += members @ leads
    return np.where(own == 0, inherited, own)


def _leads(scores: Array, variance: Array, named: Array, mean: float) -> Array:
    """From the median. A region is named for its distance from the mean, and one strong region can put all others
    below that. So one that is much nearer the median must be clear of that too."""
    leads = scores - np.median(scores)
    least = np.minimum(
        _NEARLY_AS_FAR * np.abs(scores - mean), stats.norm.isf(STRICT / 2 / len(scores)) * np.sqrt(variance)
    )
    return np.where(named & (np.abs(leads) > least), leads, 0)
