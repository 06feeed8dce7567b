"""Small seeded runs of `benchmarks/nulls/run.py`'s studies. Bounds are 5% plus the error of so few."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.nulls import run as nulls
from benchmarks.nulls.studies import SCENARIOS, SIGNAL, grid, noise_evidence, unrelated_maps
from capprov.analysis.contrasts import delta_noise
from capprov.analysis.intervals import intervals
from capprov.analysis.maps import pearson
from capprov.analysis.noise import Blocks, noisy_map, resample_documents
from capprov.report.confounds import confounding_r

SHAPE = (12, 10)
BINS = grid(*SHAPE)


def study(seed, scenario, shape=SHAPE):
    rng = np.random.default_rng(seed)
    evidence = noise_evidence(rng, shape, scenario)
    noise = {name: noisy_map(own, 100, seed, name) for name, own in evidence.items()}
    return evidence, noise, SIGNAL * unrelated_maps(rng, shape, 2)


@pytest.mark.parametrize("scenario", ["unequal", "shared"])
def test_identical_true_maps_do_not_differ(scenario):
    def alarms(seed):
        _, noise, (common, _) = study(seed, SCENARIOS[scenario])
        z = nulls.with_truth(noise, [2 * common] * 4)
        yield from nulls.delta_tests(z, BINS)
        yield from nulls.papers_delta(z, BINS)

    found = nulls.rates(map(alarms, range(15)))
    assert found["Delta's permutation, grid"] > 0.8
    assert max(found["Delta's p, grid"], found["Delta's p, marginals"]) < 0.15


def test_the_corrected_delta_is_that_of_the_true_maps():
    found = []
    for seed in range(10):
        _, noise, (common, odd) = study(seed, SCENARIOS["unequal"])
        found.append(delta_noise(nulls.with_truth(noise, 2 * np.array([odd, common, common, common])), BINS))
    assert np.mean([one["a", "grid"]["true_delta"] for one in found]) == pytest.approx(1, abs=0.1)
    assert all(one["a", "grid"]["q_value"] < 0.05 < one["b", "grid"]["q_value"] for one in found)


def test_delta_has_no_test_with_a_source_unmeasured_or_a_map_of_pure_noise():
    _, noise, (common, odd) = study(0, replace(SCENARIOS["together"], projections=1))
    assert delta_noise(nulls.with_truth(noise, [odd, common, common, common]), BINS) == {}
    _, noise, (common, _) = study(0, SCENARIOS["together"])
    assert delta_noise(nulls.with_truth(noise, [0 * common, common, common, common]), BINS) == {}


def test_a_peak_that_noise_flattens_in_one_map_is_no_difference():
    shape = (24, 24)
    found = nulls.rates(
        nulls.peak_differences(study(seed, SCENARIOS["unequal"], shape)[1], grid(*shape)) for seed in range(8)
    )
    assert found["unused: differences of plain z (one peak)"] > 0.6
    assert found["design differences (one peak)"] < 0.15


def test_wrong_answers_that_are_only_noisier_have_no_other_map():
    tests = []
    for seed in range(20):
        evidence, _, (common, odd) = study(seed, SCENARIOS["unequal"])
        tests.append(nulls.correctness(evidence["d"], common, common, BINS))
    assert np.mean([test["permutation_p"] < 0.05 for test in tests]) > 0.3
    assert np.mean([test["p_value"] < 0.05 for test in tests]) <= 0.1
    assert nulls.correctness(evidence["d"], common, odd, BINS)["p_value"] < 0.05


def test_a_wild_document_alone_in_its_bin_is_no_discovery():
    evidence = study(0, replace(SCENARIOS["independent"], heavy=True))[0]["a"]
    noisy = noisy_map(evidence, 200)
    lone = np.flatnonzero(evidence.blocks.counts.sum(0) == 1)[0]
    noisy.values[lone] = 0
    noisy.values[lone] = 3 * intervals(noisy).high[lone]  # six standard errors
    assert intervals(noisy).q_value[lone] > 0.05


def test_lone_documents_of_unrelated_maps_have_unrelated_draws():
    rng, counts = np.random.default_rng(0), np.ones((6, 50))
    counts[1:, 0] = 0
    maps = [Blocks(counts, counts * rng.normal(size=counts.shape)) for _ in range(2)]
    first, second = (resample_documents(blocks, 1000, np.random.default_rng(1))[:, 0] for blocks in maps)
    assert abs(pearson(first, second)) < 0.2


def test_a_map_of_formats_needs_a_higher_r_with_length():
    assert confounding_r(576, [[0.1, -0.1] * 12] * 2) == 0.3
    assert confounding_r(120, [[0.0] * 12, [1.0, -1.0] * 5]) == pytest.approx(2 / 3)


def test_the_benchmark_runs_and_its_tests_have_power():
    found = nulls.rates([nulls.map_study(0, SHAPE, SCENARIOS["independent"]), nulls.unlearning_study(0, 0, 3)])
    assert all(rate == 1 for name, rate in found.items() if name.startswith("power") and "Spearman" not in name)
