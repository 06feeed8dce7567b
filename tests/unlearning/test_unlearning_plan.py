import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from capprov.study.draws import proportional_quotas
from capprov.study.unlearning import UnlearningSettings
from capprov.unlearning.plan import Guide, Pool, control_of, control_topics, expected_controls, plan_runs, training_seed

SIZES = {"a": 60, "b": 60, "c": 30, "d": 120, "e": 2}
ALL = ["single_topic", "topic_group", "null_control", "within_topic", "within_group", "global_top"]
TOPICS = np.array([topic for topic, size in SIZES.items() for _ in range(size)])
LENGTHS = np.random.default_rng(0).choice([10, 100, 1000], len(TOPICS))
SCORES = np.random.default_rng(1).normal(size=len(TOPICS)) + (LENGTHS == 1000)


def plan(guide="quiz", regions=(("a", None), ("c", "odd"), ("e", None)), **keys):
    columns = {"doc_id": [f"d{i:03}" for i in range(len(TOPICS))], "topic": TOPICS, "token_count": LENGTHS}
    pool = Pool(pa.table(columns | {"format": ["even", "odd"] * (len(TOPICS) // 2)}), 500)
    defaults = {"group_sizes": [1, 3], "guided_topics": 2, "top_k": 5, "forget_docs": 40, "retain_docs": 10}
    runs = plan_runs(pool, UnlearningSettings(**defaults | keys), ALL, regions, [Guide(guide, SCORES, list("bcaed"))])
    assert len({run.key for run in runs}) == len(runs)
    return {run.key: run for run in runs}


def test_every_experiment_is_expanded_for_every_seed():
    counts = Counter((run.experiment, run.seed) for run in plan(seeds=[3, 4], null_control="all_topics").values())
    assert counts == {(name, seed): n for name, n in zip(ALL, [3, 2, 1, 6, 4, 2], strict=True) for seed in (3, 4)}


def test_sets_are_disjoint_and_keep_to_their_topics():
    for run in plan(retain_docs=1000).values():
        members = [*run.forget, *run.retain]
        assert len(set(members)) == len(members)
        assert set(TOPICS[run.forget]) <= set(run.topics or SIZES)
        assert run.experiment == "null_control" or not set(TOPICS[run.retain]) & set(run.topics)


def test_sizes_of_random_sets():
    runs = plan()
    assert len(runs["single_topic.a.random.seed0"].forget) == 40
    assert sorted(runs["single_topic.c.odd.random.seed0"].forget) == list(range(121, 150, 2))
    assert len(runs["null_control.all.random.seed0"].forget) == round((40 + 40 + 30 + 40 + 2) / 5)
    assert Counter(TOPICS[runs["single_topic.a.random.seed0"].retain]) == {"b": 11, "c": 6, "d": 23}


def test_groups_are_nested_unions_of_the_single_topic_sets():
    runs = plan()
    small, large = (set(runs[f"topic_group.quiz.top{size}.random.seed0"].forget) for size in (1, 3))
    assert small < large > set(runs["single_topic.a.random.seed0"].forget)
    assert Counter(TOPICS[list(large)]) == {"b": 40, "c": 30, "a": 40}


@pytest.mark.parametrize(
    ("prefix", "topics"),
    [("within_topic.quiz.b", "b"), ("within_group.quiz.top3", "abc"), ("global_top.quiz.all", SIZES)],
)
def test_arms_are_the_extremes_and_a_length_matched_draw(prefix, topics):
    runs = plan(seeds=[0, 1])
    ranked = sorted((i for i, topic in enumerate(TOPICS) if topic in topics), key=lambda i: -SCORES[i])
    top, random = (runs[f"{prefix}.{arm}.seed0"].forget for arm in ("top", "random"))
    assert list(top) == ranked[:5]
    assert sorted(LENGTHS[random]) == sorted(LENGTHS[top])
    assert not set(random) & set(top)
    assert set(random) != set(runs[f"{prefix}.random.seed1"].forget)
    if prefix.startswith("within_topic"):
        assert set(runs[f"{prefix}.bottom.seed0"].forget) == set(ranked[-5:])


def test_small_topics_give_equal_smaller_arms_or_empty_ones():
    runs = plan(top_k=200, guided_topics=4)
    for topic, size in (("c", 10), ("e", 0)):
        assert [len(runs[f"within_topic.quiz.{topic}.{arm}.seed0"].forget) for arm in ("top", "random", "bottom")] == [
            size
        ] * 3


def test_other_targets_and_seeds_leave_a_run_alone():
    few, many = plan(regions=[("a", None)]), plan(seeds=[5, 0])
    for key, run in few.items():
        assert run.experiment == "null_control" or (list(run.forget), list(run.retain)) == (
            list(many[key].forget),
            list(many[key].retain),
        )


def test_a_runs_null_control_forgets_none_of_its_region():
    runs = plan(seeds=[0, 1], regions=[(topic, None) for topic in SIZES]).values()
    controls = [vars(run) for run in runs if run.experiment == "null_control"]
    for run in (run for run in runs if run.experiment != "null_control"):
        control = control_of(vars(run), controls)
        assert control["seed"] == run.seed and len(control["forget"]) == 30
        assert not set(TOPICS[control["forget"]]) & set(run.topics)
        assert run.condition != "top" or not set(control["forget"]) & set(run.forget)


def test_the_papers_null_control_is_one_draw_from_all_topics():
    (control,) = (run for run in plan(null_control="all_topics").values() if run.experiment == "null_control")
    assert set(TOPICS[control.forget]) >= set("abcd") and training_seed(vars(control)) == 0


@pytest.mark.parametrize(
    ("topics", "tested", "count"), [(24, 4, 1), (24, 24, 2), (6, 6, 2), (4, 4, 3), (3, 1, 1), (2, 2, 2)]
)
def test_few_controls_serve_all_and_plan_counts_them(topics, tested, count):
    controls = control_topics(dict.fromkeys(range(topics), 50), 50, [[topic] for topic in range(tested)], [0])
    assert (len(controls), 0) == (count, 0) == expected_controls(UnlearningSettings(), topics, tested, 1)
    assert all(any(topic not in control for control in controls) for topic in range(tested))
    assert topics == 2 or not any(0 in control for control in controls)


def test_a_control_is_shared_only_while_it_has_enough_documents():
    sizes = {"a": 100, "b": 100, "c": 3, "d": 3}
    assert control_topics(sizes, 50, [["a"], ["b"]], []) == [["b", "c", "d"], ["a", "c", "d"]]


def test_any_names_give_distinct_plain_keys():
    names = ["my quiz", "my,quiz", "my_quiz", "my.quiz", "my...quiz", "测验", "../x"]
    keys = [key for name in names for key in plan(name) if key.startswith("global_top")]
    assert len(set(keys)) == 2 * len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_.-]+", key) and "..." not in key for key in keys)


@given(st.integers(0, 200), st.lists(st.integers(0, 50), max_size=8))
def test_proportional_shares_add_up_and_are_within_one_of_exact(total, sizes):
    shares = proportional_quotas(sizes, min(total, sum(sizes)))
    assert sum(shares) == min(total, sum(sizes))
    for share, size in zip(shares, sizes, strict=True):
        assert share <= size
        assert abs(share - size * min(total / (sum(sizes) or 1), 1)) < 1
