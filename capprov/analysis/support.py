"""The one rule for which regions of a map are clear of its noise, and the tables and decisions that follow from it."""

from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy import sparse, stats

from capprov.analysis.intervals import intervals
from capprov.analysis.maps import AXES, Array, Bins, Row, standardize, values_at
from capprov.analysis.noise import Evidence, NoisyMap, noisy_map
from capprov.analysis.pooling import NORMAL_MARGIN, POOLING_DRAWS, BinNoise, pool
from capprov.analysis.reliability import STRICT, Reliability, agreement, assess, is_top, noise_p_value, top_count


@dataclass(frozen=True)
class Support:
    """What a map shows at each level: `bin`, `topic` and `format`."""

    named: dict[str, Array]
    """For each filled bin or label, whether it is clearly above or below the average."""
    usable: dict[str, bool]
    """Whether the map differs from noise there, in one region or as a whole."""


def find_support(evidence: Evidence, bins: Bins) -> Support:
    """Applies the rule, with draws of its own so that no setting moves it. With one document a bin it names nothing."""
    noisy, bins = noisy_map(evidence, POOLING_DRAWS), bins[evidence.filled]
    members = {axis: bins.members(axis)[1] for axis in AXES}
    named = {"bin": np.zeros(len(bins), bool)} | {axis: np.zeros(own.shape[1], bool) for axis, own in members.items()}
    usable = dict.fromkeys(named, False)
    if not noisy.is_measured:
        return Support(named, usable)
    z = noisy.standardized()
    named["bin"] = (intervals(z).q_value < STRICT) | _leading_bins(evidence, noisy)
    of_bins = bool(named["bin"].any() or noise_p_value(z) < STRICT)
    for axis, own in members.items():
        if own.shape[1] == len(bins):  # its labels are the bins
            named[axis], usable[axis] = named["bin"] @ own > 0, of_bins
        elif (marginal := z.averaged(own)).is_measured:
            clear = intervals(centred := marginal.standardized()).q_value < STRICT
            usable[axis] = bool(clear.any() or noise_p_value(centred) < STRICT)
            named[axis] = clear & _hold_without_a_bin(z, own, named["bin"], np.sign(centred.values))
    usable["bin"] = of_bins or any(usable.values())
    return Support(named, usable)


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
    return far & (intervals(centred).p_value < STRICT)


def _hold_without_a_bin(z: NoisyMap, members: sparse.csr_array, named: Array, signs: Array) -> Array:
    """One strong bin lifts its whole topic and format. Those are named too only if their other bins bear it out."""
    labels = members.indices  # each bin's row has one entry
    strength, has_others = named * z.values * signs[labels], members.sum(0) > 1
    order = np.lexsort((-strength, labels))
    strongest = order[np.searchsorted(labels[order], np.arange(len(signs)))]
    lifted, rest = strength[strongest] > 0, members.copy()
    rest.data[strongest[lifted & has_others]] = 0
    without = z.averaged(rest)
    return (np.sign(without.values) == signs) & (~lifted | (has_others & (intervals(without).p_value < STRICT)))


_NEARLY_AS_FAR = 0.9


@dataclass(frozen=True)
class RegionScores:
    """What a mixture is weighted by, in standard deviations of the true map. Unscored regions have 0."""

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
    if not noisy.is_measured or not tokens.sum():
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


def stability_tables(
    name: str, evidence: Evidence, bins: Bins, draws: int = 1000, seed: int = 0, top_bins: int = 20
) -> dict[str, list[Row]]:
    """The rows of `map_reliability`, `map_agreement`, `bin_intervals` and `marginals` for one query set."""
    support = find_support(evidence, bins)
    noisy, bins = noisy_map(evidence, draws, seed, name), bins[evidence.filled]
    ranks = stats.rankdata(-noisy.values, "ordinal").astype(int)
    columns = {"mean_score": noisy.values, "rank": ranks, "named": support.named["bin"], **intervals(noisy).columns()}
    for source in ("documents", "queries"):
        columns |= intervals(noisy.only(source)).columns(f"{source}_")
    grid = {"level": "grid", "usable": False, "rest": "unknown", **asdict(Reliability())}
    tables: dict[str, list[Row]] = {"map_reliability": [grid], "map_agreement": [], "marginals": []}
    if np.isfinite(standardize(noisy.values)).all():
        z, count = noisy.standardized(), top_count(top_bins, len(bins))
        columns |= {"zscore": z.values, **intervals(z).columns("z_")}
        if shares := {key: is_top(noisy.values + one.draws, count).mean(0) for key, one in noisy.sources.items()}:
            columns["top_share"] = np.min(list(shares.values()), axis=0)
        tables["map_agreement"] += agreement(evidence, noisy, shares, count)
        whole, named = assess(z), support.named["bin"]
        rest = assess(z.without(named)) if 0 < named.sum() < len(named) - 1 else whole
        grid |= {"usable": support.usable["bin"], "rest": rest.verdict, **asdict(whole)}
        for axis, labels, members in bins.marginals():
            means = z.averaged(members)
            own = {"mean_z": means.values, "named": support.named[axis], **intervals(means).columns()}
            tables["marginals"] += [{"axis": axis, "label": one, **values_at(own, i)} for i, one in enumerate(labels)]
            tables["map_reliability"].append({"level": axis, "usable": support.usable[axis], **asdict(assess(means))})
    tables["bin_intervals"] = bins.rows(columns)
    return {table: [{"benchmark": name, **row} for row in rows] for table, rows in tables.items()}
