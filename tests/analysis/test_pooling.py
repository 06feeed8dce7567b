"""Pooled maps, against a dense Gaussian model and against simulations whose truth is known."""

import numpy as np
import pytest
from analysis_support import evidence_of, grid, simulate
from scipy import special, stats

from capprov.analysis import pooling
from capprov.analysis.pooling import BinNoise, pool, pooled_columns


def effects(rng, bins, topic=1.0, format=1.0, own=0.3, units=()):
    parts = [(topic, bins.members("topic")[1]), (format, bins.members("format")[1]), (own, np.eye(len(bins)))]
    return sum(size * rng.normal(size=(*units, members.shape[1])) @ members.T for size, members in parts)


def studied(rng, bins, truth, moving=0.0, **noise):
    """`moving` is noise of queries and projections that moves whole topics and formats."""
    scores = simulate(rng, truth, **noise)
    scores += moving * effects(rng, bins, units=scores.shape[:1])[:, None, None]
    scores += moving * effects(rng, bins, units=scores.shape[1:2])[None, :, None]
    return scores.mean((0, 1, 2)), pooled_columns(evidence_of(scores), bins)


@pytest.mark.parametrize("shape", [(5, 3), (3, 6)])
def test_it_is_the_posterior_of_the_dense_model(monkeypatch, shape):
    sizes = np.array([0.2, 0.7])
    monkeypatch.setattr(pooling, "_AXIS_SIZES", sizes)
    monkeypatch.setattr(pooling, "_OWN_SIZES", sizes)
    rng, bins = np.random.default_rng(0), grid(*shape)
    bins = bins[np.arange(len(bins)) % 7 != 3]
    values, noise = (
        stats.zscore(rng.normal(size=len(bins))),
        BinNoise(rng.uniform(0.3, 1, len(bins)), np.r_[0.1, 0.3, 0.05]),
    )
    kinds = [np.equal.outer(labels, labels).astype(float) for labels in (bins.topics, bins.formats, bins.ids)]
    error = np.diag(noise.documents) + np.tensordot(noise.shared, kinds, 1)
    weights, means, squares = [], [], []
    for chosen in np.stack(np.meshgrid(sizes, sizes, sizes), -1).reshape(-1, 3):
        prior = np.tensordot(chosen**2, kinds, 1) + 1e6
        gain = prior @ np.linalg.inv(prior + error)
        weights.append(stats.multivariate_normal(cov=prior + error).logpdf(values) + np.log(chosen).sum())
        means.append(gain @ values)
        squares.append(np.diag(prior - gain @ prior) + means[-1] ** 2)
    mean, square = (special.softmax(weights) @ np.array(moment) for moment in (means, squares))
    found = pool(values, noise, bins)
    assert found["score"] == pytest.approx(mean, abs=1e-3)
    assert found["high"] - found["score"] == pytest.approx(1.96 * np.sqrt(square - mean**2), rel=5e-3)


@pytest.mark.parametrize(
    ("truth", "noise"),
    [
        ({}, {"doc": 3}),
        ({}, {"doc": 2, "moving": 1.5, "crossed": 0.5}),
        ({"topic": 0, "format": 0, "own": 1}, {"docs": 2}),
        ({"topic": 0, "format": 0, "own": 0}, {"moving": 1}),
        ({"own": 1}, {"doc": 0.1, "query": 0.1, "projection": 0.1}),
    ],
)
def test_it_is_nearer_the_truth_and_its_intervals_cover(truth, noise):
    rng, bins, covered, errors = np.random.default_rng(1), grid(10, 8), [], []
    for _ in range(15):
        true = effects(rng, bins, **truth)
        plain, pooled = studied(rng, bins, true, **noise)
        covered.append(np.mean((pooled["pooled_low"] <= true) & (true <= pooled["pooled_high"])))
        errors.append([np.var(plain - true), np.var(pooled["pooled_score"] - true)])
    before, after = np.mean(errors, 0)
    assert np.mean(covered) > 0.92
    assert after < (0.7 if before > 0.1 else 1.05) * before


def test_noise_stays_pale_and_a_clear_map_keeps_its_z():
    rng, bins = np.random.default_rng(2), grid(12, 12)
    assert studied(rng, bins, np.zeros(144), moving=1)[1]["pooled_zscore"].std() < 0.6
    plain, pooled = studied(rng, bins, 100 * effects(rng, bins))
    assert pooled["pooled_zscore"] == pytest.approx(stats.zscore(plain, ddof=1), abs=0.01)


def test_a_lone_strong_bin_is_not_flattened_but_one_wild_document_is():
    rng, bins = np.random.default_rng(3), grid(24, 24)
    scores = simulate(rng, 6 * (np.arange(576) == 7), query=0.1, projection=0.1)
    scores[:, :, 0, 100] += 24
    pooled = pooled_columns(evidence_of(scores), bins)
    assert pooled["pooled_score"][7] > 3.5 > 2 > pooled["pooled_score"][100]
    assert pooled["pooled_low"][7] < 6 < pooled["pooled_high"][7]


@pytest.mark.parametrize("shape", [(9, 1), (1, 9), (2, 2), (2, 1)])
def test_small_and_single_axis_maps_shrink_towards_their_mean(shape):
    bins = grid(*shape)
    plain, pooled = studied(np.random.default_rng(4), bins, np.zeros(len(bins)))
    assert 0 < pooled["pooled_score"].std() < plain.std()
    assert (pooled["pooled_low"] < pooled["pooled_score"]).all()


def test_it_is_null_where_noise_cannot_be_measured_or_a_bin_is_empty():
    rng, bins = np.random.default_rng(5), grid(3, 3)
    assert np.isnan(list(studied(rng, bins, np.zeros(9), docs=1)[1].values())).all()
    evidence = evidence_of(simulate(rng, np.zeros(9)))
    evidence.blocks.counts[:, 4] = evidence.blocks.sums[:, 4] = 0
    assert [np.flatnonzero(np.isnan(one)).tolist() for one in pooled_columns(evidence, bins).values()] == [[4]] * 4
