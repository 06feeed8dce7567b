"""Tests on the outcomes. A statistic that the data cannot give is None.

The paper's tests take every pair of runs, and every subtask of a run, as independent. They are kept under their own
names. `p_value` and `q_value` allow for what runs and subtasks have in common.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median, stdev, variance

import numpy as np
from scipy import stats

from capprov.schemas import Row, distinct, grouped, known

_RESAMPLES = 10_000
_DIGITS = 9
"""Differences are rounded to this, so that equal counts of right answers tie exactly."""


def _varies(values: Iterable[float]) -> bool:
    return len({round(value, _DIGITS) for value in values}) > 1


def _adjust(tests: Sequence[Row], p_value: str, q_value: str) -> None:
    """Benjamini-Hochberg over the tests that have a p value."""
    tested = [test for test in tests if test[p_value] is not None]
    for test, found in zip(tested, stats.false_discovery_control(known(tested, p_value)), strict=True):
        test[q_value] = float(found)


def _means(rows: Iterable[Row], key: str, value: str) -> list[float]:
    return [fmean(known(group, value)) for group in grouped(rows, key).values()]


def _student(mean: float, squared_error: float, freedom: int, prefix: str, sides: int) -> Row:
    """A 95% interval and a test. With one side, the test is of a mean above zero."""
    if freedom < 1 or round(error := squared_error**0.5, _DIGITS) == 0:
        return dict.fromkeys((f"{prefix}low", f"{prefix}high", "p_value", "q_value"))
    margin = float(stats.t.ppf(0.975, freedom)) * error
    p_value = sides * float(stats.t.sf((mean if sides == 1 else abs(mean)) / error, freedom))
    return {f"{prefix}low": mean - margin, f"{prefix}high": mean + margin, "p_value": p_value, "q_value": None}


def paired_tests(outcomes: Iterable[Row]) -> list[Row]:
    """On each guide, whether its top documents do more damage than another arm, paired by target and seed."""
    own = [row for row in outcomes if row["benchmark"] == row["guide"] and row["experiment"] != "topic_group"]
    tests = []
    for (experiment, benchmark), rows in grouped(own, "experiment", "benchmark").items():
        accuracy = {(row["condition"], row["target"], row["seed"]): row["unlearned"] for row in rows}
        for against in dict.fromkeys(row["condition"] for row in rows if row["condition"] != "top"):
            pairs = [
                {"target": target, "points": round(100 * (other - top), _DIGITS), "other": 100 * other}
                for (condition, target, seed), top in accuracy.items()
                if condition == "top" and top is not None and (other := accuracy[against, target, seed]) is not None
            ]
            labels = {"experiment": experiment, "benchmark": benchmark, "against": against}
            tests.append(labels | _paired(pairs) | _over_sets(pairs, experiment, against))
    for columns in (("wilcoxon_p", "wilcoxon_q"), ("t_p", "t_q"), ("p_value", "q_value")):
        _adjust(tests, *columns)
    return tests


def _over_sets(pairs: Sequence[Row], experiment: str, against: str) -> Row:
    """Every seed forgets the same top documents, so more seeds do not average out the luck of that one set."""
    means, squared_error, freedom = _means(pairs, "target", "points"), 0.0, 0
    if experiment == "within_topic" and len(means) > 1:
        squared_error, freedom = variance(means) / len(means), len(means) - 1
    elif against == "random":
        # Nested groups can share their top documents, so they count as one set. The random sets, which each seed
        # draws afresh, show how far one set strays by luck.
        arms = [known(rows, "other") for rows in grouped(pairs, "target").values() if len(rows) > 1]
        if arms:
            seeds = min(map(len, arms))
            squared_error, freedom = fmean(map(variance, arms)) * (1 + 1 / seeds), seeds - 1
    centre = fmean(means) if means else None
    return {"mean": centre, **_student(centre or 0, squared_error, freedom, "mean_", sides=1)}


def _paired(pairs: Sequence[Row]) -> Row:
    points = known(pairs, "points")
    topic_means = _means(pairs, "target", "points")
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
        _adjust(together, "p_value", "q_value")
        for row in together:
            row["zscore"] = _outlier_z(row, together)
    return pooled


def with_outlier_z(matrix: Sequence[Row]) -> list[Row]:
    """Each whole topic's net gamma, standardised among the topics that were forgotten singly."""
    topics = grouped((row for row in matrix if row["topics"] == [row["target"]]), "benchmark")
    found = {(row["benchmark"], row["target"]): _outlier_z(row, own) for own in topics.values() for row in own}
    return [row | {"outlier_z": found.get((row["benchmark"], row["target"]))} for row in matrix]


def _outlier_z(row: Row, peers: Sequence[Row]) -> float | None:
    values = known(peers, "gamma_net")
    if row["gamma_net"] is None or len(values) < 3 or not _varies(values):
        return None
    return (row["gamma_net"] - fmean(values)) / stdev(values)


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
        **_over_seeds_and_subtasks(rows),
    }


def _over_seeds_and_subtasks(rows: Sequence[Row]) -> Row:
    """A seed's subtasks share an adapter and a null control, and a subtask's seeds share its items."""
    values = known(rows, "gamma_net")
    seeds, subtasks = _means(rows, "seed", "gamma_net"), _means(rows, "subset", "gamma_net")
    squared_error, freedom = 0.0, min(len(seeds), len(subtasks)) - 1
    if freedom:
        # Both spreads hold the replicates' own noise. Counting it twice is cautious, and steadier than taking it out.
        squared_error = variance(seeds) / len(seeds) + variance(subtasks) / len(subtasks)
    return _student(fmean(values), squared_error, freedom, "noise_", sides=2)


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
