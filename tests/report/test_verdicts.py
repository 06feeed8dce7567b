"""The report's verdicts, from the statistics of simulated scores with a known truth."""

import shlex
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import yaml
from analysis_support import evidence_of, simulate
from report_support import BINS, BLOG, TUTORIAL, planted, report_of
from scipy import stats

from benchmarks.nulls import run as nulls
from benchmarks.nulls import verdicts as null_verdicts
from benchmarks.nulls.studies import SCENARIOS
from capprov.analysis.contrasts import delta_noise, deltas
from capprov.analysis.maps import standardize
from capprov.analysis.noise import noisy_map
from capprov.analysis.support import find_support
from capprov.report.confounds import confounds_section
from capprov.report.contrasts import _delta_blocks, _design_blocks, stands_apart
from capprov.report.maps import _map_figure
from capprov.report.regions import named_regions
from capprov.report.sections import flattened
from capprov.report.trust import remedy
from capprov.report.verdicts import verdict_of
from capprov.report.wording import own_words
from capprov.study.taxonomy import WEB_ORGANIZER

AT_CHANCE = {
    "above_chance": False,
    "accuracy": 0.3,
    "chance": 0.25,
    "direct_answer": True,
    "items": 100,
    "metric": "acc_raw",
}


def test_a_strong_bin_is_named_alone_and_the_rest_is_called_noise():
    report = report_of({"social": planted(1, {BLOG: 25})})
    verdict = verdict_of(report, "social")
    assert verdict.row["regions"] == ["Social Life × Personal Blog"]  # and not the topic and format that it lifts
    assert verdict.answers["Trust"] == "Firm. Too strong to be noise. The other bins are mostly noise."
    assert report.rows("map_reliability", level="grid")[0]["reliability"] > 0.5  # which that one bin makes
    assert verdict.command == "capprov mix STUDY --target social --tokens 20M --out mixture-social.csv"
    assert "about 2 million tokens" in verdict.next_study  # five runs of 100 steps, each of 32 texts of 128 tokens
    first, *controls = yaml.safe_load(verdict.unlearning.edit)["unlearning"]["topics"]
    assert first == "social_life" and len(set(controls) - {first}) == 3


def test_a_format_is_not_named_for_its_only_filled_bin():
    filled = (BINS.formats != "personal_blog") | (np.arange(len(BINS)) == BLOG)
    named = find_support(evidence_of(planted(1, {BLOG: 25})[..., filled]), BINS[filled]).named
    assert named["bin"].sum() == 1 and not named["format"][BINS[filled].members("format")[0].index("personal_blog")]


def test_a_topic_is_named_where_none_of_its_bins_holds():
    games = dict.fromkeys(np.flatnonzero(BINS.topics == "games"), 1.2)
    verdict = verdict_of(report_of({"a b": planted(1, games, doc=2)}), "a b")
    assert (verdict.row["level"], verdict.row["regions"]) == ("topic", ["Games"])
    assert "Single bins are mostly noise" in verdict.why and "To name bins, use" in verdict.next_study
    assert shlex.split(verdict.command)[3:7] == ["--target", "a b", "--by", "topic"]


@pytest.mark.parametrize("wild", [0, 60], ids=["plain", "with one wild document"])
def test_pure_noise_names_no_region_and_asks_for_no_change_of_data(wild):
    scores = planted(0)
    scores[:, :, 0, BLOG] += wild
    verdict = verdict_of(report_of({"a": scores}), "a")
    assert (verdict.regions, verdict.trust, verdict.command) == ({}, "no_finding", "")
    assert not any(label.name in verdict.paragraph for label in WEB_ORGANIZER.topics.labels)


def test_few_null_maps_name_a_region_and_most_planted_regions_are_named():
    studies = [
        null_verdicts.simulated_study(seed, (12, 10), SCENARIOS[name]) for seed, name in enumerate([*SCENARIOS] * 2)
    ]
    found = nulls.rates(studies)
    assert found["a map names a region"] < 0.05
    assert min(found["power: a planted bin"], found["power: a planted topic"]) > 0.7


def test_the_figures_mark_just_what_the_verdict_names():
    games = dict.fromkeys(np.flatnonzero(BINS.topics == "games"), 1.2)
    report = report_of({"a": planted(1, games | {BLOG: 12, TUTORIAL: -12}, doc=2)})
    cells = _map_figure(report, "a").chart.to_dict()["datasets"].popitem()[1]
    assert {cell["bin"] - 1 for cell in cells if cell["marked"]} == {BLOG, TUTORIAL}
    assert verdict_of(report, "a").row["regions"] == ["Social Life × Personal Blog"]
    assert [region.name for region in named_regions(report, "a", -1)] == ["Games × Tutorial"]


@pytest.mark.parametrize(
    ("design", "tables", "doubt"),
    [
        ({"projections": 1}, {}, "leaves out noise from projections"),
        ({"projections": 2}, {}, "with only two projections"),
        ({}, {"benchmark_gate": [AT_CHANCE]}, "(30% against 25%)"),
        ({}, {"score_summaries": [{"bin_length_r": 0.9}]}, "follow the documents' length"),
    ],
)
def test_a_doubt_makes_a_verdict_tentative(design, tables, doubt):
    own = {table: [row | {"benchmark": "a"} for row in rows] for table, rows in tables.items()}
    verdict = verdict_of(report_of({"a": planted(1, {BLOG: 15}, **design)}, **own), "a")
    assert verdict.trust == "tentative" and doubt in verdict.why


def test_the_advice_on_documents_is_one_that_this_study_can_follow():
    scores = {"a": planted(0, query=0.1, projection=0.1)}

    def advice(report):
        return verdict_of(report, "a").next_study

    report = report_of(scores)
    assert "(sample.docs_per_bin)" in advice(report)
    assert "(score the remaining waves)" in advice(replace(report, partial=True))
    assert "(sample.tokens_per_bin)" in advice(report_of(scores, {"tokens_per_bin": 1000}))
    spent = {"underfilled_bins": [{"doc_count": 4}] * 400}
    assert "(most have run out: add to the corpus)" in advice(report_of(scores, **spent))
    assert "or lower sample.min_tokens" in advice(report_of(scores, {"min_tokens": 512}, **spent))
    assert "add to the corpus" in advice(report_of(scores, corpus_bins=[{"sampled": 4, "eligible": 5}] * 576))
    assert "labels.max_docs" in advice(report_of(scores, bin_estimates=[{"left_short": True}] * 400))


@pytest.mark.parametrize(("limit", "advice"), [(None, "add more"), (100, "add more"), (40, "raise its limit from 40")])
def test_a_higher_limit_is_advised_only_where_it_left_items_out(limit, advice):
    gate = [{"benchmark": "a", "items": 40}]
    report = report_of({"a": planted(0)}, benchmark_gate=gate)
    limited = {"a": report.study.benchmarks["a"].model_copy(update={"limit": limit})}
    report = replace(report, study=report.study.model_copy(update={"benchmarks": limited}))
    assert advice in remedy(report, {"benchmark": "a", "limited_by": "queries", "growth": 3})


def test_unlearning_is_not_advised_for_a_benchmark_without_an_accuracy():
    gate = [{"benchmark": "a", "above_chance": None, "warning": None, "direct_answer": False}]
    verdict = verdict_of(report_of({"a": planted(1, {BLOG: 25})}, benchmark_gate=gate), "a")
    assert verdict.regions and not verdict.unlearning.edit and "no accuracy" in verdict.unlearning.evidence


def test_a_map_that_differs_only_by_being_noise_does_not_stand_apart():
    rng = np.random.default_rng(3)
    shared, own = 3 * rng.normal(size=(2, len(BINS)))
    for truth, expected in ((own, True), (0 * own, False)):
        scores = {"a": simulate(rng, shared), "b": simulate(rng, shared), "odd": simulate(rng, truth)}
        maps = {name: standardize(values.mean((0, 1, 2))) for name, values in scores.items()}
        (row,) = [row for row in deltas(maps, BINS, 100) if (row["benchmark"], row["level"]) == ("odd", "grid")]
        assert row["low"] > 0
        assert row["permutation_p"] < 0.05
        noisy = {name: noisy_map(evidence_of(own), 200, 0, name).standardized() for name, own in scores.items()}
        row |= delta_noise(noisy, BINS).get(("odd", "grid"), dict.fromkeys(("true_delta", "p_value", "q_value")))
        report = report_of({"odd": scores["odd"]}, deltas=[row])
        assert stands_apart(report, row) == expected
        *_, table = _delta_blocks(report, ["odd"])
        assert (table.rows[0][-1] != "n/a") == expected


def test_a_format_is_told_apart_from_its_noisy_bins_and_can_be_tested():
    blogs = dict.fromkeys(np.flatnonzero(BINS.formats == BINS.formats[BLOG]), 1.5)
    verdict = verdict_of(report_of({"a": planted(1, blogs, doc=2)}), "a")
    assert verdict.support.startswith("Format: Personal Blog (mean z = +")
    assert verdict.why == "Too steady across bins to be noise. Single bins are mostly noise."
    assert "Test it" in verdict.next_study and "experiments: global_top" in verdict.unlearning.edit


@pytest.mark.parametrize(
    ("accuracy", "form", "advice"),
    [(0.3, "cloze", "about 300 items"), (0.24, None, "form: cloze"), (0.24, "cloze", "another model")],
)
def test_the_advice_for_a_model_at_chance_follows_from_its_accuracy(accuracy, form, advice):
    gate = [AT_CHANCE | {"benchmark": "a", "accuracy": accuracy}]
    verdict = verdict_of(report_of({"a": planted(0)}, evaluation={"form": form}, benchmark_gate=gate), "a")
    assert advice in verdict.next_study and verdict.unlearning.evidence == "There is no region to test."
    assert stats.binomtest(90, 300).proportion_ci(method="wilson").low > 0.25  # so 300 items would do


@pytest.mark.parametrize("verdict", ["mostly_noise", "partly_noise"])
def test_a_difference_marks_the_planted_bin_and_no_other(verdict):
    contrast = {"contrast": "a − b", "kind": "pair", "benchmarks": ["a", "b"], "verdict": verdict}
    lucky = np.where(np.arange(len(BINS)) == TUTORIAL, 0.01, 0.9)
    differences = BINS.rows({"q_value": lucky}, contrast="a − b", difference=1.0, low=0.0, high=2.0)
    tables = {"design_contrasts": [contrast | {"reliability": 0.1}], "design_differences": differences}
    (figure,) = flattened(_design_blocks(report_of({"a": planted(1, {BLOG: 25}), "b": planted(0)}, **tables)))
    assert {cell["bin"] - 1 for cell in figure.chart.to_dict()["datasets"].popitem()[1] if cell["marked"]} == {BLOG}
    flat = list(flattened(_design_blocks(report_of({"a": planted(0), "b": planted(0)}, **tables))))
    assert len(flat) == (verdict != "mostly_noise")


def test_a_correlation_with_length_is_stated_even_where_few_regions_could_give_it():
    labels = {"topic": "source", "format": None, "taxonomy": {"topics": list("abcdef")}}
    summary = defaultdict(int, benchmark="a", bin_length_r=0.68)
    report = report_of({"a": planted(0)[..., :6]}, labels=labels, score_summaries=[summary])
    assert "r = +0.68, which is too weak, or over too few bins" in confounds_section(report).findings[0]


@pytest.mark.parametrize(
    ("word", "ours", "theirs"),
    [
        ("source", "Topics: a bin, and other bins.", "Sources: a source, and other sources."),
        ("origin", "A bin", "An origin"),
        ("category", "two bins", "two categories"),
        ("pile_set", "the highest bin", "the highest pile set"),
        ("source", "sample.docs_per_bin, unlearning.topics, topic-3, /bin, a dust bin", None),
    ],
)
def test_the_users_word_takes_the_place_of_ours_but_not_in_names_or_keys(word, ours, theirs):
    assert own_words({"topic": word, "bin": word}, ["dust bin"])(ours) == (theirs or ours)
