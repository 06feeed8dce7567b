import math
from statistics import fmean, stdev

import numpy as np
import pytest

from benchmarks.nulls.studies import paired_outcomes, subtask_outcomes
from capprov.unlearning.inference import agreement, paired_tests, pooled_subtasks
from capprov.unlearning.outcomes import curves, final_outcomes, means_over_seeds, topic_damage


def outcomes(finals, baseline, function=final_outcomes):
    """`finals` maps (experiment, target, seed) to each benchmark's last accuracy, or to None for a failed run."""
    runs, accuracies = [], {}
    for (experiment, target, seed), last in finals.items():
        key = f"{target}{seed}"
        labels = {"experiment": experiment, "target": target, "seed": seed, "condition": "random"}
        labels["topics"] = [] if target == "all" else target.split()
        runs.append({"run": key, "steps": 20, "stop_reason": "max_steps" if last else "diverged", **labels})
        accuracies[key] = [
            {"step": step, "benchmark": name, "subset": None, "accuracy": accuracy, "loss": 1.0}
            for step, values in ((10, dict.fromkeys(baseline, 0.99)), (20, last or {}))
            for name, accuracy in values.items()
        ]
    before = [{"benchmark": name, "subset": None, "accuracy": a, "loss": 0.5} for name, a in baseline.items()]
    return function(runs, accuracies, before)


FINALS = {
    ("null_control", "all", 0): {"x": 0.72, "y": 0.5},
    ("null_control", "all", 1): {"x": 0.8, "y": 0.45},
    ("single_topic", "games", 0): {"x": 0.4, "y": 0.5},
    ("single_topic", "games", 1): {"x": 0.32, "y": 0.4},
    ("single_topic", "health", 0): None,
}


def test_gamma_is_relative_and_net_of_the_same_seeds_control():
    rows = {(r["run"], r["benchmark"]): (r["gamma"], r["gamma_net"]) for r in outcomes(FINALS, {"x": 0.8, "y": 0.5})}
    assert rows["games0", "x"] == pytest.approx((-0.5, -0.4))
    assert rows["games1", "x"] == pytest.approx((-0.6, -0.6))
    assert rows["games1", "y"] == pytest.approx((-0.2, -0.1))
    assert rows["all0", "x"] == pytest.approx((-0.1, 0))
    assert rows["health0", "x"] == (None, None)


def test_each_run_is_net_of_the_control_that_holds_none_of_its_topics():
    controls = {("null_control", "a c", 0): {"x": 0.4}, ("null_control", "b c", 0): {"x": 0.76}}
    rows = outcomes(controls | {("single_topic", name, 0): {"x": 0.2} for name in "abc"}, {"x": 0.8})
    assert [row["gamma_net"] for row in rows] == pytest.approx([0, 0, -0.7, -0.25, None])


def test_a_zero_baseline_or_a_failed_control_gives_null_and_never_zero():
    finals = {("null_control", "all", 0): None, ("single_topic", "games", 0): {"x": 0.4, "y": 0.1}}
    rows = outcomes(finals, {"x": 0.8, "y": 0.0})[2:]
    assert [(row["gamma"], row["gamma_net"]) for row in rows] == [(-0.5, None), (None, None)]


@pytest.mark.parametrize("reason", ["diverged", "zero_gradient"])
def test_a_run_that_fails_just_after_an_evaluation_has_no_gamma(reason):
    run = {"run": "r", "experiment": "null_control", "topics": [], "seed": 4, "steps": 250, "stop_reason": reason}
    row = {"benchmark": "x", "subset": None, "accuracy": 0.5, "loss": 1.0}
    (outcome,) = final_outcomes([run], {"r": [row | {"step": 250, "accuracy": 0.1}]}, [row])
    assert (outcome["unlearned"], outcome["gamma"], outcome["gamma_net"]) == (None, None, None)


def test_means_selectivity_damage_and_curves():
    rows = outcomes(FINALS, {"x": 0.8, "y": 0.5})
    means = {(row["target"], row["benchmark"]): row for row in means_over_seeds(rows)}
    found = [means["games", "x"][key] for key in ("seeds", "gamma_net", "gamma_net_sd", "selectivity")]
    assert found == pytest.approx([2, -0.5, math.sqrt(0.02), 0.45])
    assert (means["health", "x"]["seeds"], means["health", "x"]["selectivity"]) == (0, None)
    assert topic_damage(rows, "x") == {"games": pytest.approx(0.55)}
    curve = [r for r in outcomes(FINALS, {"x": 0.8, "y": 0.5}, curves) if (r["run"], r["benchmark"]) == ("games0", "x")]
    assert [(row["step"], row["accuracy"]) for row in curve] == [(0, 0.8), (10, 0.99), (20, 0.4)]


def arms(benchmark, extra_damage):
    """Keyed by target, with one value in points for each seed."""
    shared = {"experiment": "within_topic", "benchmark": benchmark, "guide": benchmark}
    return [
        {**shared, "target": target, "seed": seed, "condition": condition, "unlearned": accuracy}
        for target, values in extra_damage.items()
        for seed, points in enumerate(values)
        for condition, accuracy in (("random", 0.6), ("top", None if points is None else 0.6 - points / 100))
    ]


def test_paired_tests_against_closed_forms():
    rows = arms("x", {"a": [1, 3, None], "b": [2, 6], "c": [5, 7]}) + arms("y", {"a": [-1, -2]})
    strong, reversed_ = paired_tests(rows)
    assert (strong["pairs"], strong["targets"], strong["median"]) == (6, 3, 4)
    assert strong["wilcoxon_p"] == pytest.approx(1 / 2**6)
    assert strong["wilcoxon_q"] == pytest.approx(2 / 2**6)
    t = 4 / (2 / math.sqrt(3))  # the targets' means are 2, 4 and 6
    assert strong["t_p"] == pytest.approx(0.5 - t / (2 * math.sqrt(2 + t**2)))
    assert (strong["mean"], strong["p_value"]) == pytest.approx((4, strong["t_p"]))
    assert strong["d_z"] == pytest.approx(4 / stdev([1, 3, 2, 6, 5, 7]))
    assert 1 <= strong["low"] < 4 < strong["high"] <= 7
    assert (reversed_["median"], reversed_["wilcoxon_p"], reversed_["t_p"]) == (-1.5, 1, None)


@pytest.mark.parametrize(("points", "median", "p_value"), [([0, 0], 0, 1), ([5], 5, 0.5), ([None], None, None)])
def test_paired_tests_without_spread_give_no_interval(points, median, p_value):
    (test,) = paired_tests(arms("x", {"a": points}))
    assert (test["median"], test["wilcoxon_p"], test["low"], test["d_z"]) == (median, p_value, None, None)
    assert (test["mean_low"], test["q_value"]) == (None, None)


@pytest.mark.parametrize("experiment", ["within_topic", "within_group", "global_top"])
def test_a_top_set_that_is_lucky_for_every_seed_is_no_discovery(experiment, monkeypatch):
    monkeypatch.setattr("capprov.unlearning.inference._RESAMPLES", 10)
    rng = np.random.default_rng(0)

    def tests(effect, studies):
        return [test for _ in range(studies) for test in paired_tests(paired_outcomes(rng, experiment, 2, 6, effect))]

    null = tests(0, 50)
    assert fmean(test["wilcoxon_p"] < 0.05 for test in null) > 0.12
    assert fmean(test["p_value"] < 0.05 for test in null) <= 0.1  # 5% and the error of 100 tests
    assert fmean(test["q_value"] < 0.05 for test in tests(12, 5)) >= 0.8


def test_subtasks_that_move_with_their_run_are_no_discovery():
    rng = np.random.default_rng(0)
    null = [row for _ in range(40) for row in pooled_subtasks(subtask_outcomes(rng, 1, 3, 0))]
    assert fmean(row["sign_p"] < 0.05 for row in null) > 0.12
    assert fmean(row["p_value"] < 0.05 for row in null) <= 0.07
    assert all(row["q_value"] < 0.05 for row in pooled_subtasks(subtask_outcomes(rng, 1, 3, 12)))


def test_pooled_subtasks_give_the_papers_sign_test():
    values = {"hinting": [-0.3, -0.4, -0.2], "faux_pas": [-0.1, 0.1, -0.3], "story": [-0.5, -0.2, -0.2]}
    shared = {"experiment": "single_topic", "benchmark": "tom", "target": "social_life"}
    rows = [{**shared, "subset": s, "seed": i, "gamma_net": v} for s in values for i, v in enumerate(values[s])]
    (row,) = pooled_subtasks(rows)
    flat = [value for seeds in values.values() for value in seeds]
    assert (row["subtasks"], row["replicates"], row["harmed"], row["helped"]) == (3, 9, 8, 1)
    assert row["sign_p"] == pytest.approx(0.039, abs=1e-3)
    margin = 2.306 * stdev(flat) / 3
    assert (row["low"], row["high"]) == pytest.approx((fmean(flat) - margin, fmean(flat) + margin), abs=1e-4)
    assert (row["jackknife_low"], row["jackknife_high"]) == pytest.approx((-0.3, -0.2))
    error = math.sqrt((stdev([-0.3, -0.5 / 3, -0.7 / 3]) ** 2 + stdev([-0.3, -0.1, -0.3]) ** 2) / 3)
    assert row["noise_high"] == pytest.approx(fmean(flat) + 4.303 * error, abs=1e-4)
    (one_seed,) = pooled_subtasks(rows[::3])
    assert (one_seed["noise_low"], one_seed["p_value"], one_seed["q_value"]) == (None, None, None)


def test_agreement_is_reported_whatever_its_sign():
    support = {"a": 3.0, "b": 2.0, "c": -5.0, "unforgotten": 0.0}
    assert agreement(support, {"a": 0.1, "b": 0.2, "c": 0.9}) == pytest.approx(
        {"topics": 3, "spearman": -1, "p_value": 1 / 3}
    )
    assert agreement(support, {"a": 0.1, "b": 0.1, "c": 0.1})["spearman"] is None
    assert agreement(support, {"a": 0.1, "b": 0.2})["spearman"] is None
