"""Tests on the outcomes. A statistic that the data cannot give is None."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median, stdev

import numpy as np
from scipy import stats

from capprov.schemas.rows import Row, distinct, grouped, known

_RESAMPLES = 10_000
_DIGITS = 9
"""Differences are rounded to this, so that equal counts of right answers tie exactly."""


def _varies(values: Iterable[float]) -> bool:
    return len({round(value, _DIGITS) for value in values}) > 1


def paired_tests(outcomes: Iterable[Row]) -> list[Row]:
    """On each guide, whether its top documents do more damage than another arm, paired by target and seed."""
    own = [row for row in outcomes if row["benchmark"] == row["guide"] and row["experiment"] != "topic_group"]
    tests = []
    for (experiment, benchmark), rows in grouped(own, "experiment", "benchmark").items():
        accuracy = {(row["condition"], row["target"], row["seed"]): row["unlearned"] for row in rows}
        for against in dict.fromkeys(row["condition"] for row in rows if row["condition"] != "top"):
            pairs = [
                {"target": target, "points": round(100 * (other - top), _DIGITS)}
                for (condition, target, seed), top in accuracy.items()
                if condition == "top" and top is not None and (other := accuracy[against, target, seed]) is not None
            ]
            tests.append({"experiment": experiment, "benchmark": benchmark, "against": against, **_paired(pairs)})
    for name in ("wilcoxon", "t"):
        tested = [test for test in tests if test[f"{name}_p"] is not None]
        adjusted = stats.false_discovery_control(known(tested, f"{name}_p")) if tested else []
        for test, q_value in zip(tested, adjusted, strict=True):
            test[f"{name}_q"] = float(q_value)
    return tests


def _paired(pairs: Sequence[Row]) -> Row:
    points = known(pairs, "points")
    topic_means = [fmean(known(rows, "points")) for rows in grouped(pairs, "target").values()]
    test: Row = dict.fromkeys(("median", "low", "high", "d_z", "wilcoxon_p", "wilcoxon_q", "t_p", "t_q"))
    if points:
        test["median"] = median(points)
        test["wilcoxon_p"] = float(stats.wilcoxon(points, alternative="greater").pvalue) if any(points) else 1.0
    if _varies(points):
        rng = np.random.default_rng(0)
        interval = stats.bootstrap((points,), np.median, n_resamples=_RESAMPLES, method="percentile", rng=rng)
        test["low"], test["high"] = map(float, interval.confidence_interval)
        test["d_z"] = fmean(points) / stdev(points)
    if _varies(topic_means):
        test["t_p"] = float(stats.ttest_1samp(topic_means, 0, alternative="greater").pvalue)
    return {"pairs": len(points), "targets": len(topic_means), **test}


def pooled_subtasks(subtasks: Iterable[Row]) -> list[Row]:
    """For each forgotten topic and query set, gamma_net pooled over subtasks and seeds."""
    usable = [row for row in subtasks if row["experiment"] == "single_topic" and row["gamma_net"] is not None]
    pooled = [
        {"benchmark": benchmark, "target": target, **_pool(rows)}
        for (benchmark, target), rows in grouped(usable, "benchmark", "target").items()
        if len(distinct(rows, "subset")) > 1
    ]
    for together in grouped(pooled, "benchmark").values():
        values = known(together, "gamma_net")
        for row in together:
            spread = len(values) > 2 and _varies(values)
            row["zscore"] = (row["gamma_net"] - fmean(values)) / stdev(values) if spread else None
    return pooled


def _pool(rows: Sequence[Row]) -> Row:
    values = [round(value, _DIGITS) for value in known(rows, "gamma_net")]
    harmed, helped = sum(value < 0 for value in values), sum(value > 0 for value in values)
    low, high = stats.ttest_1samp(values, 0).confidence_interval() if _varies(values) else (None, None)
    subsets = {row["subset"] for row in rows}
    jackknife = [fmean(row["gamma_net"] for row in rows if row["subset"] != left_out) for left_out in subsets]
    return {
        "subtasks": len(subsets),
        "replicates": len(values),
        "gamma_net": fmean(values),
        "low": low,
        "high": high,
        "harmed": harmed,
        "helped": helped,
        "sign_p": float(stats.binomtest(harmed, harmed + helped).pvalue) if harmed + helped else 1.0,
        "jackknife_low": min(jackknife),
        "jackknife_high": max(jackknife),
    }


def agreement(attribution: Mapping[str, float], damage: Mapping[str, float]) -> Row:
    """Spearman's rank correlation over the topics that have both, with a two-sided permutation test."""
    topics = [topic for topic in damage if topic in attribution]
    support, harm = [attribution[topic] for topic in topics], [round(damage[topic], _DIGITS) for topic in topics]
    if len(topics) < 3 or not _varies(support) or not _varies(harm):
        return {"topics": len(topics), "spearman": None, "p_value": None}
    # The usual t approximation gives p = 0 for three topics in the same order.
    permutations = stats.PermutationMethod(rng=np.random.default_rng(0))
    result = stats.pearsonr(stats.rankdata(support), stats.rankdata(harm), method=permutations)
    return {"topics": len(topics), "spearman": float(result.statistic), "p_value": float(result.pvalue)}
