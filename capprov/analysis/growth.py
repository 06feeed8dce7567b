"""Whether to score another wave of documents."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from scipy import stats

from capprov.analysis.noise import NoisyMap
from capprov.analysis.reliability import MOSTLY_NOISE, TOO_LOW_TO_EXTRAPOLATE, assess
from capprov.schemas import Row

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
