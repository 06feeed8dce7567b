"""Tables of the analysis stages. Intervals are at 95%, and null means that a value could not be estimated."""

import pyarrow as pa

from capprov.schemas import AXIS, BENCHMARK, BIN, DOC_ID, FORMAT, TOPIC, Row, column, count, interval, real, table, text

_LABEL = [AXIS, text("label", "The topic's or format's slug.")]
LEVEL = text("level", "`grid` for the map of bins; `topic` or `format` for a marginal.")
Q_VALUE = real("q_value", "The two-sided p value against zero, after Benjamini-Hochberg within the map or marginal.")
VERDICT = text("verdict", "`reliable`, `partly_noise`, `mostly_noise`, or `unknown` if a noise source is unmeasured.")
RELIABILITY = real("reliability", "The share of the variance between bins or labels that is not noise.")
NAMED = column("named", pa.bool_(), "Whether it is above or below the average by the rule that gives the verdicts.")

BIN_MATRICES = table(
    BENCHMARK,
    *BIN,
    count("doc_count", "Scored documents in the bin. Where it is 0, the scores are null."),
    real("mean_score", "Their mean score."),
    real("zscore", "The mean, standardised across the filled bins."),
    real("signed_mass", "The sum of their scores."),
    real("absolute_mass", "The sum of their absolute scores; null for a probe without document scores."),
    real("natural_mass", "The mean times the bin's share of the labelled corpus's documents."),
    real("pooled_score", "The mean, shrunk towards what its topic and format predict. It needs two documents a bin."),
    real("pooled_zscore", "Its distance from the average bin, in standard deviations of the map without noise."),
    *interval("The lower end of the pooled score's interval.", "pooled_"),
    count("left_out", "Its documents that hold a test item or are copies. Only the pooled columns leave them out."),
)

DECISIONS = {
    "go_on": "some map is still below a reliability of {target}, so another wave is wanted",
    "reached": "scoring stopped because every benchmark's map reached a reliability of {target}",
    "cannot_help": "scoring stopped because more documents cannot help: the noise of queries and projections alone "
    "keeps each map that is below a reliability of {target} there",
    "sample_spent": "scoring stopped short of a reliability of {target} because the sample is spent: raise "
    "sample.docs_per_bin to go on",
    "corpus_spent": "scoring stopped short of a reliability of {target} because the corpus has no more documents",
}
WAVE_RELIABILITY = table(
    count("wave", "The last wave in the map, from 0."),
    BENCHMARK,
    count("documents", "Scored documents up to that wave."),
    RELIABILITY,
    real("ceiling", "The most that it could be with endless documents. It errs high."),
    column("reached", pa.bool_(), "Whether it is at least `sample.until_reliability`, and not by luck."),
    text("decision", f"For the study: {', '.join(f'`{name}`' for name in DECISIONS)}."),
)


def wave_verdict(row: Row, target: float | None) -> str:
    words = DECISIONS[row["decision"]].format(target=target)
    return f"After wave {row['wave'] + 1}, with {row['documents']:,} documents, {words}."


BAR_WIDTH, HISTOGRAM_REACH = 0.25, 8.0  # in standard deviations

SCORE_DISTRIBUTIONS = {
    "score_summaries": table(
        BENCHMARK,
        count("doc_count", "Scored documents."),
        real("mean_score", "Their mean score."),
        real("sd", "Its standard deviation."),
        real("skewness", "0 for a symmetric distribution."),
        real("kurtosis", "Excess kurtosis: 0 for normal tails."),
        real("positive_share", "The share of documents that support the benchmark."),
        real("length_r", "Pearson r of score and log token count, over documents."),
        real("absolute_length_r", "The same for the absolute score."),
        real("bin_length_r", "Pearson r of mean score and mean log token count, over bins."),
        real("median_score", "The median score."),
        real("median_deviation", "The median distance from that."),
        count("most_tokens", "The longest document's tokens."),
    ),
    "score_histograms": table(
        BENCHMARK,
        real("score_in_sd", "The bar's centre, in standard deviations from zero. The end bars hold the tails."),
        count("doc_count", "Documents in the bar."),
    ),
    "score_by_length": table(
        BENCHMARK,
        real("tokens", "The geometric mean token count of a band of lengths, half a doubling wide."),
        count("doc_count", "Documents in the band."),
        real("mean_score", "Their mean score."),
        *interval(),
    ),
}

STABILITY = {
    "map_reliability": table(
        BENCHMARK,
        LEVEL,
        VERDICT,
        RELIABILITY,
        real("documents", "The reliability against the sample of documents alone."),
        real("queries", "The same for the sample of queries."),
        real("projections", "The same for the random projections."),
        text("limited_by", "The noise source to reduce first; null for a reliable map."),
        real("growth", "How many times as many of that source would bring its own figure to 0.8."),
        column("usable", pa.bool_(), "Whether it differs from noise at this level, as a whole or in one region."),
        text("rest", "For `grid`: the verdict on the bins that are not named, without those that are."),
    ),
    "map_agreement": table(
        BENCHMARK,
        text("source", "`documents`, `queries` or `projections`."),
        count("top_bins", "How many bins count as the top."),
        real("split_r", "Mean Pearson r of maps from disjoint parts: two halves, or single projections."),
        real("split_overlap", "The share of the top bins that two such maps have in common."),
        real("bootstrap_r", "Mean Pearson r of the map and a bootstrap draw of it."),
        real("bootstrap_overlap", "The share of the top bins that stay there in a draw."),
    ),
    "bin_intervals": table(
        BENCHMARK,
        *BIN,
        real("mean_score", "The bin's mean score."),
        *interval(),
        Q_VALUE,
        *interval("The interval from resampling documents alone.", "documents_"),
        *interval("The interval from resampling queries alone.", "queries_"),
        real("zscore", "The bin's z."),
        *interval("The lower end of its interval.", "z_"),
        real("z_q_value", "Like `q_value`, for the difference from the average bin."),
        count("rank", "1 for the highest mean."),
        real("top_share", "The share of bootstrap draws that put it among the top bins, under the worst source."),
        NAMED,
    ),
    "marginals": table(
        BENCHMARK,
        *_LABEL,
        real("mean_z", "The unweighted mean z of the label's filled bins."),
        *interval(),
        Q_VALUE,
        NAMED,
    ),
}

CORRECTNESS = {
    "correctness_tests": table(
        BENCHMARK,
        count("correct", "Queries answered correctly."),
        count("incorrect", "Queries answered wrongly."),
        real("pearson", "The correlation of their two maps."),
        real("p_value", "The larger of `permutation_p` and an F test of the two maps' difference against its noise."),
        real("permutation_p", "How often shuffled labels give maps that agree as little. Assumes equally noisy sides."),
    ),
    "correctness_differentials": table(
        BENCHMARK,
        *BIN,
        real("difference", "z from the correctly answered queries minus z from the others."),
        *interval(),
    ),
}

_BOTH_INTERVALS = [
    *interval("The lower end of the interval from resampling bins."),
    *interval("The lower end of the interval over documents, queries and projections.", "noise_"),
]
_TRUE_Q = real("q_value", "Two-sided, after Benjamini-Hochberg, allowing that a noisier map has a flatter z.")
_CONTRAST = text("contrast", "Which maps are subtracted.")

CONTRASTS = {
    "correlations": table(
        BENCHMARK,
        text("other", "The second benchmark or probe."),
        real("pearson", "Over the filled bins."),
        *interval(),
        real("spearman", "The rank correlation."),
        real("cross_half", "Pearson r when the two maps use different halves of the documents."),
    ),
    "deltas": table(
        BENCHMARK,
        LEVEL,
        real("delta", "The mean r among the other benchmarks minus this one's mean r to them."),
        *interval(),
        real("p_value", "One-sided, of `true_delta` against the noise of documents, queries and projections."),
        real("q_value", "After Benjamini-Hochberg over the benchmarks."),
        real("true_delta", "Delta corrected for noise; null if a source is unmeasured or a map may be pure noise."),
        real("permutation_p", "The paper's test. It assumes independent bins and equal noise, and fires too often."),
    ),
    "gaps": table(
        BENCHMARK,
        *_LABEL,
        real("gap", "Over the label's bins, the mean of z minus the others' mean z."),
        *_BOTH_INTERVALS,
        _TRUE_Q,
    ),
    "register_loadings": table(
        BENCHMARK,
        real("loading", "Mean z of the prescriptive formats minus that of the interpersonal ones."),
        *_BOTH_INTERVALS,
    ),
    "leverage": table(
        BENCHMARK,
        TOPIC,
        FORMAT,
        real("variance_share", "This bin's share of the map's variance, the largest of any bin."),
        real("delta_without", "Delta on the grid without the bin."),
        real("mean_r_without", "The mean Pearson r to the other benchmarks without it."),
        real("register_loading_without", "The register loading without it."),
    ),
    "bin_patterns": table(
        *BIN,
        text("pattern", "`general_support`, `general_opposition`, `domain_specific` or `benchmark_specific`."),
        text("specific_to", "The domain or benchmark."),
        real("margin", "The weakest |z| of a general bin; of a specific one, the lead of its z over all others."),
    ),
    "design_contrasts": table(
        _CONTRAST,
        text("kind", "`domain`, `capability`, `interaction`, or `pair` for two benchmarks that differ in one way."),
        column("benchmarks", pa.list_(pa.string()), "The benchmarks that enter it."),
        VERDICT,
        RELIABILITY,
    ),
    "design_differences": table(_CONTRAST, *BIN, real("difference", "In z."), *interval(), _TRUE_Q),
}

CONSENSUS = {
    "consensus_bins": table(
        count("place", "1 for the bin with the broadest support."),
        *BIN,
        count("positive", "Voters for which the bin's z is above 0."),
        count("strong", "Voters for which it is at least 1."),
        real("mean_z", "Over the voters."),
        real("sd_z", "Its standard deviation over the voters."),
    ),
    "profile_clusters": table(
        BENCHMARK,
        count("position", "Its place in the dendrogram, from 0."),
        count("cluster", "From 1. Average linkage on 1 - r, cut at r = 0.5."),
        real("mean_r", "Its mean Pearson r to all other query sets."),
        column("votes", pa.bool_(), "Whether it votes on consensus bins and recurrent documents."),
    ),
    "recurrent_documents": table(
        DOC_ID,
        *BIN,
        column("benchmarks", pa.list_(pa.string()), "The two or more query sets that it supports strongly."),
        real("recurrence", "The sum of its standardised support in those."),
    ),
}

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
FORMAT_CLUSTERS = {
    "dialogic": ("customer_support", "q_a_forum", "comment_section", "faq"),
    "personal": ("about_pers", "personal_blog", "creative_writing", "user_review"),
    "expository": ("documentation", "knowledge_article", "academic_writing", "nonfiction_writing", "tutorial"),
    "structured": ("structured_data", "content_listing", "listicle", "product_page", "legal_notices"),
    "news": ("news_article", "news_org", "audio_transcript"),
    "boilerplate": ("about_org", "spam_ads", "truncated"),
}

LEXICAL_PROFILES = {
    "lexical_profiles": table(
        BENCHMARK,
        text("feature", "A column of `lexical_bins`."),
        real("top_mean", "Its mean over the top bins."),
        real("baseline", "Its mean over the corpus."),
        real("zscore", "Their difference, in standard deviations of the corpus's documents."),
        *interval(),
    ),
    "lexical_bins": table(
        *BIN,
        count("doc_count", "Documents read."),
        *(
            real(name, f"{title}." if name == "words" else f"{title}, per 1,000 words.")
            for name, title in LEXICAL_FEATURES.items()
        ),
    ),
    "provenance_cues": table(
        BENCHMARK,
        text("cue", "`format_cluster`, `source` (the file's folder, or Dolma3's collection) or `host` (of the URL)."),
        text("value", "The cluster, folder or host."),
        real("top_share", "Its share of the top bins' documents, with bins weighted equally."),
        real("corpus_share", "Its share of the corpus."),
    ),
}
RIVAL_MAPS = {
    "rival_maps": table(
        BENCHMARK,
        *BIN,
        real("words_z", "The bin's z by how likely its word counts make the items."),
        real("template_z", "Its z for the prompt's template, with fillers in place of questions and answers."),
    ),
    "item_scores": table(BENCHMARK, real("item_score", "The mean score of one of its items for the others.")),
}
