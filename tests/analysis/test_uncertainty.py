import tracemalloc

import numpy as np
import pytest
from analysis_support import evidence_of, grid, simulate
from scipy import stats

from capprov.analysis.contrasts import gap_noise
from capprov.analysis.intervals import intervals
from capprov.analysis.noise import Blocks, Evidence, noisy_map, resample_documents
from capprov.analysis.patterns import correctness_tables
from capprov.analysis.reliability import assess
from capprov.analysis.support import stability_tables

BINS = grid(12, 10)
TOPICS = BINS.members("topic")[1]
DESIGNS = {
    "two documents": {"docs": 2, "queries": 2, "projections": 1, "query": 0, "projection": 0},
    "more documents than blocks": {"docs": 150, "queries": 1, "projections": 1, "query": 0, "projection": 0},
    "queries": {"doc": 0, "projection": 0},
    "four projections": {"doc": 0, "query": 0},
    "all three": {"docs": 6, "query": 2},
    "all three, interacting": {"crossed": 1},
    "interactions alone": {"crossed": 1, "doc": 0.1, "query": 0.1, "projection": 0.1},
    "a probe": {"docs": 9, "crossed": 0.5},
}


def covered(found, truth):
    return np.mean((found.low <= truth) & (truth <= found.high))


QUICK = ("two documents", "queries", "four projections", "all three, interacting")


@pytest.mark.parametrize(
    "design", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in DESIGNS]
)
def test_intervals_cover_93_to_97_percent(design):
    rng, shares = np.random.default_rng(0), []
    for seed in range(100):
        truth = rng.normal(size=len(BINS))
        noisy = noisy_map(evidence_of(simulate(rng, truth, **DESIGNS[design]), design == "a probe"), 200, seed)
        z, true_z = noisy.standardized(), (truth - truth.mean()) / noisy.values.std(ddof=1)
        marginal = covered(intervals(z.averaged(TOPICS)), true_z.reshape(12, 10).mean(1))
        shares.append([covered(intervals(noisy), truth), covered(intervals(z), true_z), marginal])
    print(f"{design}: mean, z and marginal intervals cover", np.mean(shares, axis=0).round(3))
    assert np.mean(shares, axis=0) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("design", [{"docs": 2}, {"crossed": 1}, {"doc": 0.1, "queries": 8}])
def test_pure_noise_is_reported_as_noise(design):
    rng, verdicts, discoveries = np.random.default_rng(1), [], []
    for seed in range(40):
        evidence = evidence_of(simulate(rng, np.zeros(len(BINS)), **design))
        tables = stability_tables("x", evidence, BINS, 200, seed)
        verdicts += [row["verdict"] for row in tables["map_reliability"]]
        discoveries.append(any(row["z_q_value"] < 0.05 for row in tables["bin_intervals"]))
    assert verdicts.count("mostly_noise") >= 0.97 * len(verdicts)
    assert "reliable" not in verdicts
    assert sum(discoveries) <= 4  # 2 are expected at a false discovery rate of 5%


@pytest.mark.parametrize(
    ("source", "knob"), [("documents", "doc"), ("queries", "query"), ("projections", "projection")]
)
def test_reliability_predicts_a_repeat_and_names_the_source(source, knob):
    rng, predicted, seen = np.random.default_rng(2), [], []
    sizes = {"doc": 0.2, "query": 0.2, "projection": 0.2, knob: 3.5 if knob == "query" else 1.4}
    for seed in range(20):
        truth = rng.normal(size=len(BINS))
        first, second = simulate(rng, truth, **sizes), simulate(rng, truth, **sizes)
        found = assess(noisy_map(evidence_of(first), 200, seed))
        predicted.append(found.reliability)
        seen.append(np.corrcoef(first.mean((0, 1, 2)), second.mean((0, 1, 2)))[0, 1])
        assert found.limited_by == source or found.verdict == "reliable"
    assert 0.4 < np.mean(seen) < 0.8
    assert np.mean(predicted) == pytest.approx(np.mean(seen), abs=0.05)


def test_the_advised_growth_makes_the_map_reliable():
    rng, quiet = np.random.default_rng(3), {"doc": 2, "query": 0, "projection": 0, "queries": 2}
    truth = rng.normal(size=2000)
    growth = assess(noisy_map(evidence_of(simulate(rng, truth, **quiet)), 200)).growth
    grown = assess(noisy_map(evidence_of(simulate(rng, truth, docs=round(4 * growth), **quiet)), 200))
    assert grown.documents == pytest.approx(0.8, abs=0.04)


def test_a_planted_bin_stands_out_and_holds_its_rank():
    truth = np.zeros(len(BINS))
    truth[17] = 12
    scores = simulate(np.random.default_rng(4), truth)
    tables = stability_tables("x", evidence_of(scores), BINS, 200)
    (found,) = [row for row in tables["bin_intervals"] if row["z_q_value"] < 0.05]
    assert (found["topic"], found["format"], found["rank"], found["top_share"]) == ("topic1", "format7", 1, 1)
    z = stats.zscore(scores.mean((0, 1, 2)), ddof=1).reshape(12, 10)
    assert [row["mean_z"] for row in tables["marginals"]] == pytest.approx([*z.mean(1), *z.mean(0)])
    (projections,) = [row for row in tables["map_agreement"] if row["source"] == "projections"]
    assert projections["split_r"] == pytest.approx(np.corrcoef(scores.mean((0, 2)))[np.triu_indices(4, 1)].mean())


@pytest.mark.parametrize(("design", "source"), [({"docs": 1}, "documents"), ({"projections": 1}, "projections")])
def test_a_map_is_not_cleared_while_a_source_is_unmeasured(design, source):
    rng = np.random.default_rng(5)
    found = assess(noisy_map(evidence_of(simulate(rng, 20 * rng.normal(size=60), **design)), 200))
    assert (found.verdict, found.limited_by, getattr(found, source)) == ("unknown", source, None)


@pytest.mark.parametrize("bins", [1, 2, 3])
@pytest.mark.filterwarnings("error")
def test_the_smallest_studies_give_nulls_and_no_error(bins):
    for size in (1, 2):
        scores = simulate(np.random.default_rng(6), np.zeros(bins), docs=size, queries=size, projections=size)
        tables = stability_tables("x", evidence_of(scores), grid(bins, 1), 100)
        assert [row["low"] is None for row in tables["bin_intervals"]] == [size == 1] * bins
        assert tables["map_reliability"][0]["verdict"] in ("unknown", "mostly_noise")


def test_document_draws_have_the_variance_of_a_mean_even_for_a_lone_document():
    scores = np.random.default_rng(7).normal(size=(3, 2))
    counts = np.array([[1, 1], [1, 0], [1, 0]])
    draws = resample_documents(Blocks(counts, scores * counts), 40_000, np.random.default_rng(0))
    assert draws.var(0) == pytest.approx(scores[:, 0].var(ddof=1) * np.array([1 / 3, 1]), rel=0.03)


def test_noise_that_two_maps_share_cancels_in_their_gap():
    rng = np.random.default_rng(8)
    truth = rng.normal(size=len(BINS))
    shared = simulate(rng, truth, query=0)
    maps = {
        name: noisy_map(
            evidence_of(shared + simulate(rng, 0 * truth, doc=0.01, query=0.01, projection=0)), 200, 0, name
        ).standardized()
        for name in "ab"
    }
    gap = gap_noise(maps, BINS)["a", "topic", "topic0"]
    alone = intervals(maps["a"].averaged(TOPICS))
    assert gap["noise_high"] - gap["noise_low"] < 0.1 * (alone.high - alone.low)[0]


def test_a_thousand_draws_take_no_more_memory_for_more_queries():
    def peak(queries):
        rng = np.random.default_rng(0)
        evidence = Evidence(
            Blocks(np.full((100, 4), 100), rng.normal(size=(100, 4))), rng.normal(size=(queries, 4)), np.ones((1, 4))
        )
        tracemalloc.start()
        noisy_map(evidence, 1000)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(20_000) < 1.2 * peak(2_000) < 50e6


def test_correctness_differential_and_its_test():
    rng = np.random.default_rng(9)
    queries, correct = rng.normal(size=(41, 120)) + rng.normal(size=120), [True, False] * 20 + [None]
    assert correctness_tables("x", queries, correct, BINS, 200)["correctness_tests"][0]["p_value"] > 0.05
    queries[:40:2] += rng.normal(size=120)
    tables = correctness_tables("x", queries, correct, BINS, 200)
    expected = stats.zscore(queries[:40:2].mean(0), ddof=1) - stats.zscore(queries[1:40:2].mean(0), ddof=1)
    assert [row["difference"] for row in tables["correctness_differentials"]] == pytest.approx(expected)
    assert tables["correctness_tests"][0]["p_value"] == 1 / 201
    for unusable in ([None] * 41, [True] * 41):
        assert correctness_tables("x", queries, unusable, BINS, 200)["correctness_differentials"] == []
