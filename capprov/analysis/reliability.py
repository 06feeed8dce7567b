"""How much of a map is noise, from which source, how well its top bins hold, and whether more documents would help."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
from scipy import stats

from capprov.analysis.intervals import trusted_share
from capprov.analysis.maps import Array, nullable, pearson
from capprov.analysis.noise import SOURCES, Evidence, NoisyMap
from capprov.schemas import Row

RELIABLE, MOSTLY_NOISE = 0.8, 0.5
STRICT = 0.01
"""The level at which a map must differ from pure noise."""
TOO_LOW_TO_EXTRAPOLATE = 0.1

Verdict = Literal["reliable", "partly_noise", "mostly_noise", "unknown"]


@dataclass(frozen=True)
class Reliability:
    """A reliability is 1 - noise variance / observed variance: the r to expect between the map and a repeat of it."""

    verdict: Verdict = "unknown"
    reliability: float | None = None
    documents: float | None = None
    queries: float | None = None
    projections: float | None = None
    limited_by: str | None = None
    growth: float | None = None


def assess(noisy: NoisyMap) -> Reliability:
    """With a source unmeasured, the figure is only a ceiling, so it can condemn a map but not clear it."""
    unmeasured = [name for name in SOURCES if name not in noisy.sources]
    observed = noisy.values.var(ddof=1) if len(noisy.values) > 1 else 0
    if not noisy.sources or not observed > 0:
        return Reliability(limited_by=next(iter(unmeasured), None))
    centred = noisy.rescaled(np.sqrt(observed))
    noise = {name: float(source.draws.var(1, ddof=1).mean()) for name, source in centred.sources.items()}
    unique = {name: centred.unique_shares[name] * share for name, share in noise.items()}
    figures = {name: max(1 - share, 0.0) for name, share in noise.items()}
    overall = min(max(1 - sum(unique.values()), 0.0), *figures.values())
    weakest = max(noise, key=lambda name: noise[name])

    verdict: Verdict
    limited_by: str | None = weakest
    if overall < MOSTLY_NOISE or noise_p_value(centred) >= STRICT:
        verdict = "mostly_noise"
    elif unmeasured:
        verdict, limited_by = "unknown", unmeasured[0]
    elif overall < RELIABLE:
        verdict = "partly_noise"
    else:
        verdict, limited_by = "reliable", None
    own = figures.get(limited_by or "", 0)
    # Spearman and Brown's formula.
    growth = RELIABLE / (1 - RELIABLE) * (1 - own) / own if TOO_LOW_TO_EXTRAPOLATE <= own < RELIABLE else None
    return Reliability(verdict, overall, **figures, limited_by=limited_by, growth=growth)


def noise_p_value(centred: NoisyMap) -> float:
    """An F test of a standardised map. With few labels, or noise that moves bins together, luck can look reliable."""
    noise = {
        name: centred.unique_shares[name] * float(source.draws.var(1, ddof=1).mean())
        for name, source in centred.sources.items()
    }
    total = sum(noise.values())
    if total == 0:
        return 0.0
    most = len(centred.values) - 1
    bins = {name: source.independent_bins * trusted_share(source) for name, source in centred.sources.items()}
    # The sources can move the same topics and formats. Then their fluctuations add, and not their squares.
    spread = sum(noise[name] / min(bins[name], most) ** 0.5 for name in noise) ** 2
    doubt = sum(noise[name] ** 2 / (own.total_freedom * trusted_share(own)) for name, own in centred.sources.items())
    return float(stats.f.sf(1 / total, min(total**2 / spread, most), total**2 / doubt))


def top_count(wanted: int, filled: int) -> int:
    """How many bins count as the top: at most a quarter, or on a small map nearly all would."""
    return max(1, min(wanted, filled // 4))


def is_top(values: Array, count: int) -> Array:
    """Marks the `count` highest along the last axis; of equals, the first."""
    marks = np.zeros(values.shape, bool)
    np.put_along_axis(marks, np.argsort(-values, kind="stable")[..., :count], True, axis=-1)
    return marks


def agreement(evidence: Evidence, noisy: NoisyMap, shares: dict[str, Array], count: int) -> Iterator[Row]:
    """For each source: how alike maps from disjoint parts are, and how alike the map and its bootstrap draws are.

    `shares` holds, for each source, the share of draws in which each bin is among the top `count`.
    """
    for name, source in noisy.sources.items():
        if name == "documents":
            parts = evidence.blocks.halves()
        elif name == "queries":
            parts = np.array([evidence.queries[half::2].mean(0) for half in (0, 1)])
        else:
            parts = evidence.projections
        parts = parts[:, evidence.filled & np.isfinite(parts).all(0)]
        pairs = list(combinations(parts, 2))
        overlaps = [(is_top(a, count) & is_top(b, count)).sum() / count for a, b in pairs]
        yield {
            "source": name,
            "top_bins": count,
            "split_r": nullable(np.mean([pearson(a, b) for a, b in pairs])),
            "split_overlap": float(np.mean(overlaps)) if parts.shape[1] > count else None,
            "bootstrap_r": nullable(pearson(noisy.values, noisy.values + source.draws).mean()),
            "bootstrap_overlap": float(shares[name][is_top(noisy.values, count)].mean()),
        }


Decision = Literal["go_on", "reached", "cannot_help", "sample_spent", "corpus_spent"]
_DOUBT = 0.01
"""How often each estimate may err towards giving up."""


def ceiling(noisy: NoisyMap) -> float:
    """The most that the reliability could be with endless documents. Early waves show little, so it errs high."""
    if not noisy.is_measured:
        return 1.0
    z = noisy.standardized()
    blur = stats.norm.isf(_DOUBT) * np.sqrt(2 / len(z.values))  # of a variance that is measured once in each bin
    lasting = 0.0
    for name, source in z.sources.items():
        if source.shared:
            total, own = source.variance.mean(), z.unique_shares[name]
            least = source.total_freedom / stats.chi2.isf(_DOUBT, source.total_freedom)
            lasting += total * max(own * least - (1 - own) * blur, 0)
    fading = z.sources["documents"].variance.mean()
    return float(max(1 - lasting / (max(1 - fading, 0) + 2 * blur * fading), 0))


def reliability_after(overall: float, of_documents: float, growth: float) -> float | None:
    """The reliability to expect with `growth` times the documents. The noise of queries and projections stays."""
    if overall < TOO_LOW_TO_EXTRAPOLATE:
        return None
    return float(overall / (of_documents + (1 - of_documents) / growth))


def wave_rows(maps: Mapping[str, NoisyMap], target: float) -> list[Row]:
    rows = []
    for name, noisy in maps.items():
        trust = assess(noisy)
        figure = trust.reliability if trust.documents is not None else None
        lucky = trust.verdict == "mostly_noise" and target >= MOSTLY_NOISE  # it fails the F test
        reached = (figure or 0) >= target and not lucky
        rows.append({"benchmark": name, "reliability": figure, "ceiling": ceiling(noisy), "reached": reached})
    return rows


def decide(rows: list[Row], target: float, end: Decision | None) -> Decision:
    """Whether to score another wave, or else why not. `end` is the reason if the sample has no later wave."""
    short = [row for row in rows if not row["reached"]]
    if not short:
        return "reached"
    return "cannot_help" if all(row["ceiling"] < target for row in short) else end or "go_on"
