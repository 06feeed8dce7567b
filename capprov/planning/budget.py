"""The sample that fits a number of hours, and the reliability to expect of it."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from capprov.analysis.growth import reliability_after
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, NotBuilt
from capprov.planning.costs import Plan
from capprov.planning.rates import SCORING
from capprov.schemas import Row

_LEVELS = {"grid": "bins", "topic": "topics", "format": "formats"}


@dataclass(frozen=True)
class Budget:
    hours: float
    docs_per_bin: int
    documents: int
    hours_used: float
    whole_corpus: bool
    reliability: list[Row]
    """By benchmark and level: `now`, and `expected`, which is None where it is too low to extrapolate."""

    def sentences(self) -> Iterator[str]:
        fits = "all that the corpus has" if self.whole_corpus else "the most that fit"
        yield (
            f"In {self.hours:g} h, set sample.docs_per_bin: {self.docs_per_bin}. That is about {self.documents:,} "
            f"documents, {fits}, and the whole study then takes {self.hours_used:.3g} h, with what is already done."
        )
        if not self.reliability:
            yield "Run a first wave, and plan again to see the reliability to expect."
        for name in dict.fromkeys(row["benchmark"] for row in self.reliability):
            parts = [
                f"{_LEVELS[row['level']]} {row['now']:.2f} to "
                + ("unknown (too low to tell)" if row["expected"] is None else f"{row['expected']:.2f}")
                for row in self.reliability
                if row["benchmark"] == name
            ]
            yield f"Reliability of {name}, now and expected: {'; '.join(parts)}."


def fit_budget(pipeline: Pipeline, plan: Plan, hours: float) -> Budget:
    """Only scoring grows with the sample, so every other stage counts as it stands."""
    if not 0 < hours < 1e9:
        raise CapprovError("the budget must be a positive number of hours")
    pipeline.stage(SCORING)  # a study without a model has no sample to fit
    scoring = next(cost for cost in plan.stages if cost.stage == SCORING)
    fixed, each = (plan.total.seconds or 0) - (scoring.seconds or 0), (scoring.seconds or 0) / (scoring.documents or 1)
    eligible = _eligible(pipeline, plan)

    def documents(quota: int) -> float:
        return float(np.minimum(eligible, quota).sum())

    if (least := (fixed + each * documents(2)) / 3600) > hours:
        raise CapprovError(
            f"no sample fits in {hours:g} h. Two documents a bin, the fewest that show the noise, take {least:.3g} h, "
            f"of which {fixed / 3600:.3g} h is not scoring. "
            "Lower max_tokens, the benchmarks' limits or preconditioner.docs."
        )
    quotas = range(2, max(int(np.ceil(min(eligible.max(), 1e12))), 2) + 1)
    quota = quotas[bisect_right(quotas, 3600 * hours, key=lambda one: fixed + each * documents(one)) - 1]
    whole, wave = quota == quotas[-1], pipeline.study.sample.wave_size
    if quota > wave and not whole:
        quota -= quota % wave  # so that growing again rescores nothing
    count = round(documents(quota))
    return Budget(hours, quota, count, (fixed + each * count) / 3600, whole, _reliability(pipeline, eligible, quota))


def _eligible(pipeline: Pipeline, plan: Plan) -> np.ndarray:
    with suppress(NotBuilt):
        counted = pipeline.table("corpus_bins")["eligible"].to_numpy().astype(float)
        # Under `scope: sample` they are estimates for the whole corpus, and the hunt ends at its cap.
        return counted * min(sum(plan.eligible) / counted.sum(), 1) if pipeline.study.labels.only_sample else counted
    return np.array(plan.eligible)


def _reliability(pipeline: Pipeline, eligible: np.ndarray, quota: int) -> list[Row]:
    try:
        rows, bins = pipeline.table("map_reliability").to_pylist(), pipeline.table("bin_matrices").to_pandas()
    except NotBuilt:
        return []
    now = bins[bins.benchmark == bins.benchmark[0]].sort_values("bin_id").doc_count.to_numpy()
    filled = now > 0
    growth = (1 / now[filled]).sum() / (1 / np.minimum(eligible[filled], quota).clip(1)).sum()
    return [
        {"benchmark": row["benchmark"], "level": row["level"], "now": row["reliability"]}
        | {"expected": reliability_after(row["reliability"], row["documents"], growth)}
        for row in rows
        if row["documents"] is not None
    ]
