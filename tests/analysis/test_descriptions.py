import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from analysis_support import grid
from scipy import stats

from capprov import CapprovError
from capprov.analysis.distributions import distribution_tables, extreme_documents
from capprov.analysis.lexical import Document, LexicalSample, lexical_features, url_host
from capprov.analysis.maps import Bins, aggregate_scores, map_columns, standardize
from capprov.analysis.patterns import (
    bin_patterns,
    consensus_bins,
    design_contrasts,
    profile_clusters,
    recurrent_documents,
)
from capprov.attribution.tables import score_table
from capprov.schemas.analysis import LEXICAL_FEATURES
from capprov.schemas.attribution import EXACT_SCORES
from capprov.study.taxonomy import WEB_ORGANIZER

BINS = grid(2, 3)


@pytest.fixture
def scores():
    """As small as real scores, with bin 4 empty."""
    rng = np.random.default_rng(0)
    bins, tokens = rng.choice([1, 2, 3, 5, 6], 300), rng.integers(5, 900, 300)
    score = (1e-6 * (rng.exponential(size=300) + 0.2 * np.log(tokens) - 2)).astype("float32")
    frame = {"doc_id": [f"d{at}" for at in range(300)], "benchmark": "it's", "bin_id": bins, "token_count": tokens}
    return pd.DataFrame(frame | {"score": score, "topic": BINS.topics[bins - 1], "format": BINS.formats[bins - 1]})


def saved(frame, folder):
    frame.to_parquet(folder / "scores.parquet")
    return [folder / "scores.parquet"]


def test_bin_matrices_equal_a_pandas_group_by(scores, tmp_path):
    corpus = np.array([10, 20, 30, 5, 15, 20])
    totals = aggregate_scores(saved(scores, tmp_path), 6)["it's"]
    rows = pd.DataFrame(BINS.rows(map_columns("it's", totals, BINS, corpus))).set_index("bin_id")
    groups = scores.score.astype(float).groupby(scores.bin_id)
    expected = {
        "doc_count": groups.size(),
        "mean_score": groups.mean(),
        "zscore": (groups.mean() - groups.mean().mean()) / groups.mean().std(),
        "signed_mass": groups.sum(),
        "absolute_mass": groups.apply(lambda own: own.abs().sum()),
        "natural_mass": groups.mean() * np.delete(corpus, 3) / 100,
    }
    for column, values in expected.items():
        np.testing.assert_allclose(rows[column].drop(4), values, rtol=1e-9)
    assert rows.loc[4, ["topic", "format", "doc_count"]].tolist() == ["topic1", "format0", 0]
    assert rows.loc[4, list(expected)[1:]].isna().all()


@pytest.mark.parametrize("broken", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_is_refused_by_its_document_or_its_bin(scores, broken):
    scores.loc[7, "score"] = broken
    documents = pa.Table.from_pandas(scores.assign(scored_tokens=5, shard="s"))
    with pytest.raises(CapprovError, match=r"it's.*not finite.*'d7'"):
        score_table(documents, "it's", scores[["score"]].to_numpy())
    totals = np.ones((3, 6))
    totals[1, 4] = broken
    with pytest.raises(CapprovError, match="not finite in topic1 x format1"):
        map_columns("a probe", totals, BINS, np.ones(6))


def test_a_flat_map_has_no_z():
    assert np.isnan(standardize(np.array([0.1, 0.1, 0.1, np.nan]))).all()


def test_distributions_equal_scipy(scores, tmp_path):
    tables, x = distribution_tables(saved(scores, tmp_path)), scores.score.astype(float)
    (summary,), length = tables["score_summaries"], np.log(scores.token_count)
    assert summary == pytest.approx(
        {
            "benchmark": "it's",
            "doc_count": 300,
            "mean_score": x.mean(),
            "sd": x.std(),
            "skewness": stats.skew(x, bias=False),
            "kurtosis": stats.kurtosis(x, bias=False),
            "positive_share": (x > 0).mean(),
            "length_r": x.corr(length),
            "absolute_length_r": x.abs().corr(length),
            "bin_length_r": x.groupby(scores.bin_id).mean().corr(length.groupby(scores.bin_id).mean()),
            "median_score": x.median(),
            "median_deviation": stats.median_abs_deviation(x),
            "most_tokens": scores.token_count.max(),
        }
    )
    counts, _ = np.histogram(x / x.std(), np.arange(-8, 8.1, 0.25))
    assert [row["doc_count"] for row in tables["score_histograms"]] == counts[counts > 0].tolist()
    longest, band = x[scores.token_count >= 2**9.5], tables["score_by_length"][-1]
    assert (band["low"], band["high"]) == pytest.approx(stats.ttest_1samp(longest, 0).confidence_interval())


def test_extreme_documents_keep_their_sign(scores, tmp_path):
    scores.loc[scores.bin_id == 2, "score"] = scores.score.abs()
    found = extreme_documents(saved(scores, tmp_path), 2, EXACT_SCORES.empty_table())
    found = pd.DataFrame(found).groupby(["bin_id", "side"]).doc_id.agg(list)
    own = scores[scores.bin_id == 1]
    assert found[1, "top"] == own.nlargest(2, "score").doc_id.tolist()
    assert found[1, "bottom"] == own.nsmallest(2, "score").doc_id.tolist()
    assert (2, "bottom") not in found


def test_the_two_by_two_design():
    design = {"sr": ("social", "r"), "sk": ("social", "k"), "mr": ("math", "r"), "mk": ("math", "k"), "x": (None, None)}
    found = design_contrasts(design)
    assert [contrast.weights for contrast in found[:3]] == [
        {"sr": 0.5, "sk": 0.5, "mr": -0.5, "mk": -0.5},
        {"sr": 0.5, "mr": 0.5, "sk": -0.5, "mk": -0.5},
        {"sr": 1, "sk": -1, "mr": -1, "mk": 1},
    ]
    assert [contrast.name for contrast in found[3:]] == ["sr − sk", "sr − mr", "sk − mk", "mr − mk"]


def test_specific_and_general_bins():
    z = {"a": [2, -3, 4, 0, 2, np.nan], "b": [3, -1, 3, 0, 0, 5], "c": [1.5, -2, 0.5, 5, 2, 5]}
    rows = bin_patterns(
        {name: np.array(own) for name, own in z.items()}, {"a": "social", "b": "social", "c": "stem"}, BINS
    )
    assert [(row["bin_id"], row["pattern"], row["specific_to"], row["margin"]) for row in rows] == [
        (4, "benchmark_specific", "c", 5),
        (3, "domain_specific", "social", 2.5),
        (1, "general_support", None, 1.5),
        (2, "general_opposition", None, 1),
    ]


def test_consensus_orders_by_positive_then_strong_then_mean():
    maps = {"a": np.array([9, 0.1, 1, 0.9, np.nan, -1]), "b": np.array([-0.1, 0.1, 0.1, 0.9, np.nan, -1])}
    assert [row["bin_id"] for row in consensus_bins(maps, BINS)] == [3, 4, 2, 1, 6]


def test_profiles_cluster_by_correlation():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 100))
    maps = {name: base + 0.4 * rng.normal(size=100) for name, base in zip("abcd", [first, second] * 2, strict=True)}
    clusters = {row["benchmark"]: row["cluster"] for row in profile_clusters(maps)}
    assert clusters["a"] == clusters["c"] != clusters["b"] == clusters["d"]


def test_a_recurrent_document_is_strong_for_two_voters(tmp_path):
    favourites = {"a": "shared", "b": "shared", "c": "own", "no vote": "own"}
    rows = [
        {"benchmark": name, "query_id": f"q{query}", "side": "top", "place": place, "doc_id": doc_id, "score": 1.0}
        | BINS.row(0)
        for name, favourite in favourites.items()
        for query in range(10)
        for place, doc_id in enumerate([favourite, f"weak{query}"], 1)
    ]
    (found,) = recurrent_documents(saved(pd.DataFrame(rows), tmp_path), ["a", "b", "c"])
    z = stats.zscore([1] + [0.1 / np.log2(3)] * 10, ddof=1)[0]
    assert (found["doc_id"], found["benchmarks"], found["recurrence"]) == ("shared", ["a", "b"], pytest.approx(2 * z))


def test_lexical_features_of_a_sentence():
    found = lexical_features("I don’t think you’re happy, but we believe her friend.")
    assert list(found) == list(LEXICAL_FEATURES)
    counted = {"words": 10, "first_person": 200, "second_person": 100, "third_person": 100, "mental_state": 200}
    assert {name: found[name] for name in counted} == counted
    assert found["analytic"] == -800  # four pronouns, do, are, not, but
    assert found["social"] > 0
    assert set(lexical_features("12 34").values()) == {0}


def test_the_lexical_baseline_is_weighted_to_the_corpus():
    blog, manual = (WEB_ORGANIZER.bins.index(("games", format)) + 1 for format in ("personal_blog", "documentation"))
    documents = [Document(blog, "I ran", "https://www.Me.org/a", "web")] * 2 + [
        Document(manual, "Press start", None, "pdf")
    ]
    corpus = np.zeros(576)
    corpus[[blog - 1, manual - 1]] = 10, 90
    sample, top = LexicalSample(documents, Bins.of(WEB_ORGANIZER), corpus), np.arange(576) == blog - 1
    (first_person,) = [row for row in sample.profile(top) if row["feature"] == "first_person"]
    assert (first_person["top_mean"], first_person["baseline"], first_person["zscore"]) == pytest.approx((500, 50, 3))
    cues = {row["value"]: (row["top_share"], row["corpus_share"]) for row in sample.cues(top)}
    assert cues == {"personal": (1, 0.1), "expository": (0, 0.9), "web": (1, 0.1), "me.org": (1, 0.1)}


@pytest.mark.parametrize(
    ("url", "host"), [("a.org/x", "a.org"), ("http://me:pw@a.org:80", "a.org"), ("http://[", None), ("", None)]
)
def test_url_host(url, host):
    assert url_host(url) == host
