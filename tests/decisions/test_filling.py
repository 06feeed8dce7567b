"""Shares and caps of what is written, for parts of any sizes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capprov.mixing.filling import cut_to_fit, reachable, whole_records
from capprov.mixing.trainers import to_merge


@st.composite
def requests(draw):
    """Each part's records, the tokens wanted of it, and the cap."""
    rng, cap = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([0.5, 1, 2.5, 4]))
    counts = rng.integers(1, draw(st.sampled_from([3, 200])), draw(st.integers(1, 40)))
    parts = [np.ceil(rng.lognormal(4, draw(st.sampled_from([0, 0.5, 2])), count)).astype(int) for count in counts]
    most = cap * np.array([sizes.sum() for sizes in parts])
    return parts, most * np.minimum(rng.lognormal(draw(st.sampled_from([-4, -1, 0])), 1, len(parts)), 1), cap


@settings(max_examples=200)
@given(requests())
def test_cut_records_give_the_tokens_exactly_and_repeat_evenly(request):
    parts, wanted, _ = request
    for sizes, tokens in zip(parts, wanted.astype(int), strict=True):
        positions, taken = cut_to_fit(sizes, tokens)
        assert taken.sum() == tokens and (taken[:-1] == sizes[positions[:-1]]).all() and (taken > 0).all()
        assert np.ptp(np.bincount(positions, minlength=len(sizes))) <= 1


@settings(max_examples=300)
@given(requests())
def test_whole_records_keep_the_cap_and_come_within_one_record(request):
    parts, wanted, cap = request
    most = cap * np.array([sizes.sum() for sizes in parts])
    targets = reachable(parts, wanted, most)
    for sizes, positions, target in zip(parts, whole_records(parts, targets, most), targets, strict=True):
        copies = np.bincount(positions, minlength=len(sizes))
        assert copies.max() <= np.ceil(cap) and np.ptp(copies) <= 1 and copies @ sizes <= cap * sizes.sum() + 1
        assert abs(copies @ sizes - target) <= sizes.max()


def test_parts_that_want_less_than_a_record_still_add_up():
    rng = np.random.default_rng(0)
    parts, wanted = [rng.integers(40, 80, 20) for _ in range(600)], np.repeat([5.0, 20.0], 300)
    chosen = whole_records(parts, reachable(parts, wanted, most := np.full(600, 1e9)), most)
    written = np.array([sizes[positions].sum() for sizes, positions in zip(parts, chosen, strict=True)])
    assert written.reshape(2, -1).sum(1) == pytest.approx([1500, 6000], abs=80)


@pytest.mark.parametrize(("share", "books"), [(0.03, 0), (0.15, 20_000), (0.29, 20_000)])
def test_what_huge_records_miss_the_other_parts_make_up_in_proportion(share, books):
    parts = [np.full(5, 20_000), np.full(2000, 50), np.full(2000, 50)]
    wanted, most = 100_000 * np.array([share, (1 - share) / 4, 3 * (1 - share) / 4]), np.full(3, 4e5)
    chosen = whole_records(parts, reachable(parts, wanted, most), most)
    written = [sizes[positions].sum() for sizes, positions in zip(parts, chosen, strict=True)]
    assert written == pytest.approx([books, (100_000 - books) / 4, 3 * (100_000 - books) / 4], abs=50)


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.sampled_from([1e3, 1e6, 2e7, 1e12]), st.integers(2, 600))
def test_no_file_is_too_small_for_a_trainer(seed, budget, regions):
    shares = np.random.default_rng(seed).lognormal(0, 1.5, regions)
    merged = to_merge(tokens := budget * shares / shares.sum(), 4096)
    files = [*tokens[~merged], *[tokens[merged].sum()] * bool(merged.any())]
    assert len(files) == 1 or min(files) >= 32 * max(4096, budget / 2**16)
    assert merged.sum() <= (tokens < 32 * max(4096, budget / (2**16 - 1))).sum() + 1
