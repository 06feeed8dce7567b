"""The one rule for which regions of a map are clear of its noise. Verdicts, figures and mixtures follow it."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats

from capprov.analysis.intervals import intervals, p_values
from capprov.analysis.maps import Array, Bins
from capprov.analysis.noise import Evidence, NoisyMap, noisy_map
from capprov.analysis.pooling import POOLING_DRAWS
from capprov.analysis.reliability import STRICT, noise_p_value

AXES = ("topic", "format")


@dataclass(frozen=True)
class Support:
    """Each by level: `bin`, `topic` or `format`."""

    named: dict[str, Array]
    """For each filled bin or label, whether it is clearly above or below the average."""
    usable: dict[str, bool]
    """Whether the map differs from noise there, in one region or as a whole."""


def find_support(evidence: Evidence, bins: Bins) -> Support:
    """It makes its own draws, so that no setting moves a verdict. With one document a bin, nothing is named."""
    noisy, bins = noisy_map(evidence, POOLING_DRAWS), bins[evidence.filled]
    members = {axis: bins.members(axis)[1] for axis in AXES}
    named = {"bin": np.zeros(len(bins), bool)} | {axis: np.zeros(own.shape[1], bool) for axis, own in members.items()}
    usable = dict.fromkeys(named, False)
    if "documents" not in noisy.sources or not _varies(noisy):
        return Support(named, usable)
    z = noisy.standardized()
    named["bin"] = (intervals(z).q_value < STRICT) | _leading_bins(evidence, noisy)
    of_bins = bool(named["bin"].any() or noise_p_value(z) < STRICT)
    for axis, own in members.items():
        if own.shape[1] == len(bins):  # its labels are the bins
            named[axis], usable[axis] = named["bin"] @ own > 0, of_bins
        elif _varies(marginal := z.averaged(own)):
            clear = intervals(centred := marginal.standardized()).q_value < STRICT
            usable[axis] = bool(clear.any() or noise_p_value(centred) < STRICT)
            named[axis] = clear & _hold_without_a_bin(z, own, named["bin"], np.sign(centred.values))
    usable["bin"] = of_bins or any(usable.values())
    return Support(named, usable)


def _varies(noisy: NoisyMap) -> bool:
    return len(noisy.values) > 1 and bool(noisy.values.std() > 0)


def _leading_bins(evidence: Evidence, noisy: NoisyMap) -> Array:
    """A strong bin's few documents spread widely, which hides it from a test by its own noise among many.

    So that test is not corrected here. Instead the bin must lead by more than the usual noise could make any bin
    lead, even without its strongest documents, since one wild document proves nothing.
    """
    centred = noisy.rescaled(1)
    counts, sums = evidence.blocks.counts[:, evidence.filled], evidence.blocks.sums[:, evidence.filled]
    others = counts.sum(0) - counts  # [blocks, bins]
    leads = ((sums.sum(0) - sums) / others.clip(1) - noisy.values.mean()) * np.sign(centred.values) * (others > 0)
    usual = sum(
        centred.unique_shares[name] * (one.variance / one.relative_variance).mean() * one.relative_variance
        for name, one in centred.sources.items()
    )
    far = leads.min(0) > stats.norm.isf(STRICT / 2 / len(noisy.values)) * np.sqrt(usual)
    return far & (p_values(centred) < STRICT)


def _hold_without_a_bin(z: NoisyMap, members: sparse.csr_array, named: Array, signs: Array) -> Array:
    """One strong bin lifts its whole topic and format. Those are named too only if their other bins bear it out."""
    labels = members.indices  # each bin's row has one entry
    strength, has_others = named * z.values * signs[labels], members.sum(0) > 1
    order = np.lexsort((-strength, labels))
    strongest = order[np.searchsorted(labels[order], np.arange(len(signs)))]
    lifted, rest = strength[strongest] > 0, members.copy()
    rest.data[strongest[lifted & has_others]] = 0
    without = z.averaged(rest)
    return (np.sign(without.values) == signs) & (~lifted | (has_others & (p_values(without) < STRICT)))
