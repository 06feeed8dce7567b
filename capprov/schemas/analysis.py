"""Tables of the analysis stages. Intervals are at 95%, and null means that a value could not be estimated."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, BIN_ID, DOC_ID, FORMAT, TOKEN_COUNT, TOPIC, column
from capprov.schemas.attribution import PLACE, SCORE, SIDE


def _real(name: str, description: str) -> pa.Field:
    return column(name, pa.float64(), description)


def _count(name: str, description: str) -> pa.Field:
    return column(name, pa.int64(), description)


def _text(name: str, description: str) -> pa.Field:
    return column(name, pa.string(), description)


BIN = [TOPIC, FORMAT, BIN_ID]
INTERVAL = [_real("low", "The lower end of the interval."), _real("high", "Its upper end.")]
AXIS = _text("axis", "`topic` or `format`.")
LABEL = _text("label", "The topic's or format's slug.")
LEVEL = _text("level", "`grid` for the map of bins; `topic` or `format` for a marginal.")
Q_VALUE = _real("q_value", "The two-sided p value against zero, after Benjamini-Hochberg within the map or marginal.")
VERDICT = _text("verdict", "`reliable`, `partly_noise`, `mostly_noise`, or `unknown` if a noise source is unmeasured.")
RELIABILITY = _real("reliability", "The share of the variance between bins or labels that is not noise.")

BIN_MATRICES = pa.schema(
    [
        BENCHMARK,
        *BIN,
        _count("doc_count", "Scored documents in the bin. Where it is 0, the scores are null."),
        _real("mean_score", "Their mean score."),
        _real("zscore", "The mean, standardised across the filled bins."),
        _real("signed_mass", "The sum of their scores."),
        _real("absolute_mass", "The sum of their absolute scores; null for a probe without document scores."),
        _real("natural_mass", "The mean times the bin's share of the labelled corpus's documents."),
    ]
)

SCORE_SUMMARIES = pa.schema(
    [
        BENCHMARK,
        _count("doc_count", "Scored documents."),
        _real("mean_score", "Their mean score."),
        _real("sd", "Its standard deviation."),
        _real("skewness", "0 for a symmetric distribution."),
        _real("kurtosis", "Excess kurtosis: 0 for normal tails."),
        _real("positive_share", "The share of documents that support the benchmark."),
        _real("length_r", "Pearson r of score and log token count, over documents."),
        _real("absolute_length_r", "The same for the absolute score."),
        _real("bin_length_r", "Pearson r of mean score and mean log token count, over bins."),
    ]
)
SCORE_HISTOGRAMS = pa.schema(
    [
        BENCHMARK,
        _real("score_in_sd", "The bar's centre, in standard deviations from zero. The end bars hold the tails."),
        _count("doc_count", "Documents in the bar."),
    ]
)
SCORE_BY_LENGTH = pa.schema(
    [
        BENCHMARK,
        _real("tokens", "The geometric mean token count of a band of lengths, half a doubling wide."),
        _count("doc_count", "Documents in the band."),
        _real("mean_score", "Their mean score."),
        *INTERVAL,
    ]
)
BIN_DOCUMENTS = pa.schema(
    [
        BENCHMARK,
        *BIN,
        SIDE,
        PLACE,
        DOC_ID,
        SCORE,
        TOKEN_COUNT,
        _text("url", "The document's address."),
        _text("excerpt", "The start of its text."),
    ]
)

MAP_RELIABILITY = pa.schema(
    [
        BENCHMARK,
        LEVEL,
        VERDICT,
        RELIABILITY,
        _real("documents", "The reliability against the sample of documents alone."),
        _real("queries", "The same for the sample of queries."),
        _real("projections", "The same for the random projections."),
        _text("limited_by", "The noise source to reduce first; null for a reliable map."),
        _real("growth", "How many times as many of that source would bring its own figure to 0.8."),
    ]
)
MAP_AGREEMENT = pa.schema(
    [
        BENCHMARK,
        _text("source", "`documents`, `queries` or `projections`."),
        _count("top_bins", "How many bins count as the top."),
        _real("split_r", "Mean Pearson r of maps from disjoint parts: two halves, or single projections."),
        _real("split_overlap", "The share of the top bins that two such maps have in common."),
        _real("bootstrap_r", "Mean Pearson r of the map and a bootstrap draw of it."),
        _real("bootstrap_overlap", "The share of the top bins that stay there in a draw."),
    ]
)
BIN_INTERVALS = pa.schema(
    [
        BENCHMARK,
        *BIN,
        _real("mean_score", "The bin's mean score."),
        *INTERVAL,
        Q_VALUE,
        _real("documents_low", "The interval from resampling documents alone."),
        _real("documents_high", "Its upper end."),
        _real("queries_low", "The interval from resampling queries alone."),
        _real("queries_high", "Its upper end."),
        _real("zscore", "The bin's z."),
        _real("z_low", "The lower end of its interval."),
        _real("z_high", "The upper end."),
        _real("z_q_value", "Like `q_value`, for the difference from the average bin."),
        _count("rank", "1 for the highest mean."),
        _real("top_share", "The share of bootstrap draws that put it among the top bins, under the worst source."),
    ]
)
MARGINALS = pa.schema(
    [BENCHMARK, AXIS, LABEL, _real("mean_z", "The unweighted mean z of the label's filled bins."), *INTERVAL, Q_VALUE]
)
CORRECTNESS_DIFFERENTIALS = pa.schema(
    [
        BENCHMARK,
        *BIN,
        _real("difference", "z from the correctly answered queries minus z from the others."),
        *INTERVAL,
    ]
)
CORRECTNESS_TESTS = pa.schema(
    [
        BENCHMARK,
        _count("correct", "Queries answered correctly."),
        _count("incorrect", "Queries answered wrongly."),
        _real("pearson", "The correlation of their two maps."),
        _real("p_value", "How often shuffled correctness labels give two maps that agree as little."),
    ]
)

CORRELATIONS = pa.schema(
    [
        BENCHMARK,
        _text("other", "The second benchmark or probe."),
        _real("pearson", "Over the filled bins."),
        *INTERVAL,
        _real("spearman", "The rank correlation."),
        _real("cross_half", "Pearson r when the two maps use different halves of the documents."),
    ]
)
DELTAS = pa.schema(
    [
        BENCHMARK,
        LEVEL,
        _real("delta", "The mean r among the other benchmarks minus this one's mean r to them."),
        *INTERVAL,
        _real("p_value", "One-sided, from permuting the benchmarks within each bin."),
    ]
)
_BOTH_INTERVALS = [
    _real("low", "The lower end of the interval from resampling bins."),
    _real("high", "Its upper end."),
    _real("noise_low", "The lower end of the interval over documents, queries and projections."),
    _real("noise_high", "Its upper end."),
]
GAPS = pa.schema(
    [
        BENCHMARK,
        AXIS,
        LABEL,
        _real("gap", "Over the label's bins, the mean of z minus the others' mean z."),
        *_BOTH_INTERVALS,
        Q_VALUE,
    ]
)
REGISTER_LOADINGS = pa.schema(
    [
        BENCHMARK,
        _real("loading", "Mean z of the prescriptive formats minus that of the interpersonal ones."),
        *_BOTH_INTERVALS,
    ]
)
LEVERAGE = pa.schema(
    [
        BENCHMARK,
        TOPIC,
        FORMAT,
        _real("variance_share", "This bin's share of the map's variance, the largest of any bin."),
        _real("delta_without", "Delta on the grid without the bin."),
        _real("mean_r_without", "The mean Pearson r to the other benchmarks without it."),
        _real("register_loading_without", "The register loading without it."),
    ]
)
BIN_PATTERNS = pa.schema(
    [
        *BIN,
        _text("pattern", "`general_support`, `general_opposition`, `domain_specific` or `benchmark_specific`."),
        _text("specific_to", "The domain or benchmark."),
        _real("margin", "The weakest |z| of a general bin; of a specific one, the lead of its z over all others."),
    ]
)
_CONTRAST = _text("contrast", "Which maps are subtracted.")
DESIGN_CONTRASTS = pa.schema(
    [
        _CONTRAST,
        _text("kind", "`domain`, `capability`, `interaction`, or `pair` for two benchmarks that differ in one way."),
        column("benchmarks", pa.list_(pa.string()), "The benchmarks that enter it."),
        VERDICT,
        RELIABILITY,
    ]
)
DESIGN_DIFFERENCES = pa.schema([_CONTRAST, *BIN, _real("difference", "In z."), *INTERVAL, Q_VALUE])

CONSENSUS_BINS = pa.schema(
    [
        _count("place", "1 for the bin with the broadest support."),
        *BIN,
        _count("positive", "Voters for which the bin's z is above 0."),
        _count("strong", "Voters for which it is at least 1."),
        _real("mean_z", "Over the voters."),
        _real("sd_z", "Its standard deviation over the voters."),
    ]
)
PROFILE_CLUSTERS = pa.schema(
    [
        BENCHMARK,
        _count("position", "Its place in the dendrogram, from 0."),
        _count("cluster", "From 1. Average linkage on 1 - r, cut at r = 0.5."),
        _real("mean_r", "Its mean Pearson r to all other query sets."),
        column("votes", pa.bool_(), "Whether it votes on consensus bins and recurrent documents."),
    ]
)
RECURRENT_DOCUMENTS = pa.schema(
    [
        DOC_ID,
        *BIN,
        column("benchmarks", pa.list_(pa.string()), "The two or more query sets that it supports strongly."),
        _real("recurrence", "The sum of its standardised support in those."),
    ]
)

LEXICAL_PROFILES = pa.schema(
    [
        BENCHMARK,
        _text("feature", "A column of `lexical_bins`."),
        _real("top_mean", "Its mean over the top bins."),
        _real("baseline", "Its mean over the corpus."),
        _real("zscore", "Their difference, in standard deviations of the corpus's documents."),
        *INTERVAL,
    ]
)
LEXICAL_FEATURES = {
    "words": "Words per document",
    "first_person": "First person",
    "second_person": "Second person",
    "third_person": "Third person",
    "mental_state": "Mental-state words",
    "dialogue": "Dialogue",
    "social": "Social",
    "affect": "Affect",
    "analytic": "Analytic (proxy)",
    "clout": "Clout (proxy)",
    "authentic": "Authentic (proxy)",
    "tone": "Tone (proxy)",
}
LEXICAL_BINS = pa.schema(
    [
        *BIN,
        _count("doc_count", "Documents read."),
        *(
            _real(name, f"{title}." if name == "words" else f"{title}, per 1,000 words.")
            for name, title in LEXICAL_FEATURES.items()
        ),
    ]
)
PROVENANCE_CUES = pa.schema(
    [
        BENCHMARK,
        _text("cue", "`format_cluster`, `source` (the file's folder, or Dolma3's collection) or `host` (of the URL)."),
        _text("value", "The cluster, folder or host."),
        _real("top_share", "Its share of the top bins' documents, with bins weighted equally."),
        _real("corpus_share", "Its share of the corpus."),
    ]
)
