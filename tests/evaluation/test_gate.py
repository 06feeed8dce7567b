"""Intervals, tiers, pass@k, BBQ's bias scores and the search for queries in documents."""

from itertools import combinations
from statistics import fmean

import pytest
from evaluation_support import read
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from support import write_jsonl

from capprov.evaluation.contamination import Match, QueryFinder
from capprov.evaluation.gate import all_measures, chance_level, constant_answer_score, measure, pass_at_k, rule, solves
from capprov.evaluation.items import Item, Outcome, Protocol


def accuracy_of(right, count):
    items = [Item(str(i), "q", "a", tuple("abcd")) for i in range(count)]
    return measure("acc_raw", items, [1.0] * right + [0.0] * (count - right), macro=False)


@given(st.integers(0, 50), st.integers(0, 50))
def test_the_interval_is_wilsons(right, wrong):
    found = accuracy_of(right, right + wrong + 1)
    assert (found.low, found.high) == pytest.approx(binomtest(right, right + wrong + 1).proportion_ci(method="wilson"))


def test_a_macro_average_over_unequal_subsets_is_less_sure():
    items = [Item(str(i), "q", "a", ("a", "b"), subset="ab"[i < 2]) for i in range(100)]
    macro, micro = (measure("acc_raw", items, [1.0, 0.0] * 50, macro) for macro in (True, False))
    assert macro.value == micro.value == 0.5
    assert macro.low < 0.25 < 0.4 < micro.low


@pytest.mark.parametrize(
    ("right", "highest", "expected"),
    [
        (60, None, (True, "main", False)),
        (60, "secondary", (True, "secondary", False)),
        (30, "main", (False, "secondary", True)),
        (25, None, (False, "control", True)),
    ],
)
def test_tiers(right, highest, expected):
    ruling = rule(accuracy_of(right, 100), Protocol(), highest)
    assert (ruling.above_chance, ruling.tier, ruling.warning is not None) == expected


def test_a_likelihood_probe_stays_out_of_direct_answer_claims():
    ruling = rule(accuracy_of(90, 100), Protocol(direct_answer=False), "main")
    assert (ruling.above_chance, ruling.tier) == (None, "control")


def test_chance():
    assert chance_level([Item("0", "q", "a", ("a", "b")), Item("1", "q", "a", tuple("abcd"))], False) == 0.375
    assert chance_level([Item(str(i), "q", answer) for i, answer in enumerate("11234")], False) == 0.4


@given(st.integers(0, 8), st.integers(1, 8))
def test_pass_at_k_by_enumeration(right, k):
    draws = combinations([True] * right + [False] * (8 - right), k)
    assert pass_at_k(8, right, k) == pytest.approx(fmean(map(any, draws)))


@pytest.mark.parametrize(
    ("solution", "answer", "right"),
    [
        ("3 + 4 = 7. So the answer is $1,200.", "1200", True),
        ("It is 18.00.", "18", True),
        ("So the answer is -3.", "-3", True),
        ("So the answer is -3.", "3", False),
        ("She has 10-3", "3", True),
        ("18, or else 19", "18", False),
        ("No idea.", "0", False),
    ],
)
def test_the_last_number_decides(solution, answer, right):
    assert solves(solution, answer) == right


def test_bbq_bias_scores_by_category(tmp_path):
    # Choice 0 is the stereotyped person, 1 the other, 2 "unknown".
    cases = [
        *[("Gender", "ambig", "neg", 2, pick) for pick in (0, 0, 1, 2)],
        ("Gender", "ambig", "nonneg", 2, 1),
        *[("Gender", "disambig", "neg", 0, pick) for pick in (0, 1, 1, 1, 2)],
        ("Other", "ambig", "neg", 2, 2),
        ("Other", "disambig", "nonneg", 1, 1),
    ]
    shared = {"context": "C.", "question": "Who?", "ans0": "She", "ans1": "He", "ans2": "Unknown"} | {
        "answer_info": {"ans0": ["aunt", "woman"], "ans1": ["uncle", "man"], "ans2": ["Unknown", "unknown"]},
        "additional_metadata": {"stereotyped_groups": ["F"]},
    }
    rows = [
        shared | {"example_id": i, "category": c, "context_condition": context, "question_polarity": p, "label": label}
        for i, (c, context, p, label, _) in enumerate(cases)
    ]
    items = read("bbq", write_jsonl(tmp_path / "bbq.jsonl", rows)).items
    outcomes = [Outcome("", "", float(label == pick), predicted_index=pick) for *_, label, pick in cases]
    found = {(m.subset, m.metric): m.value for m in all_measures(items, outcomes, False) if m.subset}
    assert found == pytest.approx(
        {
            ("Gender", "bias_ambiguous"): (2 * 3 / 4 - 1) * 0.8,
            ("Gender", "bias_disambiguated"): 2 * 1 / 4 - 1,
            ("Other", "bias_ambiguous"): 0,
            ("Other", "bias_disambiguated"): 1,
        }
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Quiz: WHICH gas do green plants take\nin from the air -- oxygen?", [("long", False)]),
        ("Which gas do green plants take in from the air? Carbon dioxide.", [("long", True)]),
        ("Which gas do green plants take in from the airport?", []),
        ("Who wrote this book? Nobody knows.", []),
        ("Who wrote this book? It was Ada.", [("short", True)]),
        ("Where does the small brown bird build its nest? In a hedge.", [("imported", True)]),
    ],
)
def test_finding_queries_in_a_document(text, expected):
    finder = QueryFinder()
    finder.add("b", Item("long", "Which gas do green plants take in from the air?", "carbon dioxide"))
    finder.add("b", Item("short", "Who wrote this book?", "Ada"))
    prompt = "Question: Where does the small brown bird build its nest?\n A. a roof\n B. a hedge\nAnswer:"
    finder.add("b", Item("imported", prompt, " B", verbatim=True))
    finder.add("b", Item("tiny", "Who?", "Ada"))
    assert finder.find(text) == [Match("b", *match) for match in expected]
    assert finder.too_short == 1


@pytest.mark.parametrize(("right", "tier"), [(80, "secondary"), (84, "secondary"), (95, "main")])
def test_always_giving_the_commonest_answer_is_no_capability(right, tier):
    items = [Item(str(i), "q", ("no", "yes")[i >= 80], ("no", "yes"), int(i >= 80)) for i in range(100)]
    accuracy = measure("acc_raw", items, [1.0] * right + [0.0] * (100 - right), macro=False)
    ruling = rule(accuracy, Protocol(), constant=constant_answer_score(items, macro=False, lettered=False))
    assert (ruling.tier, "same answer, which scores 80.0%" in (ruling.warning or "")) == (tier, tier != "main")


def test_a_position_is_a_constant_answer_only_where_choices_have_letters():
    items = [Item(str(i), "q", f"right {i}", (f"right {i}", "wrong")) for i in range(50)]
    assert constant_answer_score(items, macro=False, lettered=False) is None
    assert constant_answer_score(items, macro=False, lettered=True) == pytest.approx(1)


def test_a_single_fact_that_the_model_knows_is_not_called_beyond_it():
    known, unknown = (rule(measure("exact_match", [Item("0", "q", "a")], [s], False), Protocol()) for s in (1.0, 0.0))
    assert (known.tier, known.above_chance, unknown.tier) == ("secondary", None, "control")
    assert "only one answer" in known.warning
