"""Whether unlearning confirms a map, from outcomes that are written out here."""

import pytest
from scipy import stats

from benchmarks.nulls import run as nulls
from benchmarks.nulls import verdicts as null_verdicts
from capprov.report.regions import Region, weak_topics
from capprov.unlearning.inference import paired_tests, with_outlier_z
from capprov.unlearning.verdicts import Trial, unlearning_verdict


def run(target, lost, experiment="single_topic", **more):
    labels = {"run": target, "experiment": experiment, "target": target, "topics": [target.partition("/")[0]]}
    return labels | {"seed": 0, "baseline": 0.8, "unlearned": None if lost is None else 0.8 - lost / 100, **more}


def verdict(losses, regions=(("games", "faq"),), rise=5, able=True, more=(), weak=()):
    outcomes = [run("all", 1, "null_control"), *(run(*pair) for pair in losses.items()), *more]
    checks = [{"run": row["run"], "forget_perplexity": level} for row in outcomes for level in (10, 10 * rise)]
    return unlearning_verdict(Trial(outcomes, paired_tests(more), checks, 1000, able), regions, weak)


def test_the_test_is_students_of_one_value_against_the_controls():
    found = verdict({"games": 12, "art": 4, "law": -2, "food": 3})
    assert (found["verdict"], found["target"], found["controls"]) == ("confirmed", "games", 4)
    assert (found["lost"], found["controls_lost"]) == pytest.approx((12, 1.5))
    assert found["p_value"] == pytest.approx(stats.ttest_ind([12], [1, 4, -2, 3], alternative="greater").pvalue)


@pytest.mark.parametrize(
    ("losses", "options", "expected"),
    [
        ({"games": 1, "art": 2, "law": 0}, {}, ("not_confirmed", None)),
        ({"games": 30, "art": 31, "law": 0}, {}, ("cannot_tell", "noisy")),
        ({"games": 1, "art": 2, "law": 0}, {"rise": 1.1}, ("cannot_tell", "weak_run")),
        ({"games": 1, "art": 2, "law": 0}, {"able": False}, ("cannot_tell", "no_ability")),
        ({"games": 1.1, "art": 1, "law": 1}, {}, ("not_confirmed", None)),  # one item more than identical controls
        ({"games": 40}, {}, ("cannot_tell", "few_controls")),
        ({"games": None, "art": 2}, {}, ("cannot_tell", "no_result")),
        ({"art": 40, "law": 0}, {}, ("cannot_tell", "not_forgotten")),
        ({"games": 40, "art": 1, "law": 0}, {"regions": []}, ("cannot_tell", "no_region")),
    ],
)
def test_it_rules_only_where_the_runs_can_show_it(losses, options, expected):
    found = verdict(losses, **options)
    assert (found["verdict"], found["reason"]) == expected


def test_the_map_chooses_what_is_tested_and_its_other_topics_are_no_controls():
    losses = {"games": 50, "games/faq": 1, "art": 60, "law": 0, "food": 2}
    found = verdict(losses, [("games", "faq"), ("art", None)])
    assert (found["target"], found["verdict"]) == ("games/faq", "not_confirmed")
    assert sorted(found["control_losses"]) == pytest.approx([0, 1, 2])


def test_a_topic_whose_regions_are_far_weaker_than_the_first_stays_a_control():
    strengths = {"games": 10, "art": 6, "law": 4, "food": 3}
    regions = [Region("bin", topic, z, topic, "faq", 1) for topic, z in strengths.items()]
    named, losses = [(topic, "faq") for topic in strengths], {"games": 60, "art": 30, "law": 2, "food": 0}
    assert verdict(losses, named)["reason"] == "few_controls"
    found = verdict(losses, named, weak=weak_topics(regions))
    assert found["verdict"] == "confirmed" and sorted(found["control_losses"]) == pytest.approx([0, 1, 2])
    assert verdict({"law": 9, "food": 0}, named, weak=weak_topics(regions))["controls"] == 2


def test_a_null_control_that_holds_the_tested_topic_is_not_among_its_controls():
    def verdict_beside(*controls):
        outcomes = [*controls, run("games", 71), run("art", 2), run("law", 0)]
        checks = [{"run": row["run"], "forget_perplexity": level} for row in outcomes for level in (10, 50)]
        return unlearning_verdict(Trial(outcomes, [], checks, 100, True), [("games", None)])

    assert verdict_beside(run("all", 45, "null_control", topics=[]))["verdict"] == "cannot_tell"
    found = verdict_beside(
        run("all", 45, "null_control", topics=["games", "law"]), run("all:2", 1, "null_control", topics=["art", "law"])
    )
    assert (found["verdict"], found["control_losses"]) == ("confirmed", pytest.approx([2, 0, 1]))


def test_top_documents_stand_in_where_no_named_topic_was_forgotten():
    arms = [
        run(f"x:{topic}", lost, "within_topic", condition=arm, seed=0, guide="x", benchmark="x")
        for topic, pair in {"a": (20, 1), "b": (23, 2), "c": (19, 0)}.items()
        for arm, lost in zip(("top", "random"), pair, strict=True)
    ]
    found = verdict({}, more=arms)
    assert (found["verdict"], found["target"], found["controls_lost"]) == ("confirmed", None, pytest.approx(1))


def test_false_confirmations_are_rare():
    found = nulls.rates(null_verdicts.unlearning_study(seed, 24) for seed in range(300))
    assert found["confirmed with no extra loss"] < 0.09 and found["power: confirmed"] > 0.95


def test_the_outlier_z_is_among_whole_topics():
    gammas = {"a": -0.5, "b": 0.0, "c": -0.1, "d": 0.05, "a/faq": -0.9}
    rows = [run(target, 0, benchmark="x", gamma_net=gamma) for target, gamma in gammas.items()]
    *topics, single_bin = (row["outlier_z"] for row in with_outlier_z(rows))
    assert topics == pytest.approx(stats.zscore([-0.5, 0, -0.1, 0.05], ddof=1)) and single_bin is None
