"""Tables that commands and notebook methods give: mixtures, forecasts, and scores of new documents."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, BIN, DOC_ID, QUERY_ID, column, count, interval, real, table, text
from capprov.schemas.corpus import SOURCE_FILE, SOURCE_ROW

NEW_SCORES = table(
    DOC_ID,
    BENCHMARK,
    real("score", "As in `document_scores`; null for a text of fewer than two tokens."),
    real("percentile", "The share of the study's scored documents that have a lower score, from 0 to 100."),
    count("scored_tokens", "Tokens that the model read."),
    text("file", "Where the document is."),
    count("line", "Its line there, or its row in a Parquet file, from 1."),
)
ATTRIBUTED = table(
    DOC_ID,
    real("score", "As in `document_scores`; null for a document that has no token with loss."),
    count("row", "Its record's position among those that were given, from 0."),
    count("scored_tokens", "Tokens that the model read."),
)
_SOURCE = SOURCE_FILE, SOURCE_ROW
ASKED = table(
    count("place", "1 for the most supporting."),
    DOC_ID,
    real("score", "As in `exact_scores`, or under `trackstar` as in `document_scores`."),
    *BIN,
    text("passage", "The passage with the largest part of the score."),
    real("part", "That part."),
    *_SOURCE,
)
SELECTED = table(
    DOC_ID,
    text("reason", "Why it went: `top`, `not_top`, `copy`, `packed`, `same_id`, `unscored` or `test_item`."),
    count("place", "Its text's rank for the target, from 1."),
    real("score", "What it was ranked by."),
    *BIN,
    *_SOURCE,
)
DATA_SETS = table(
    text("data_set", "A file, folder or glob, as it was given."),
    BENCHMARK,
    count("documents", "Those with a score."),
    count("too_short", "Those without."),
    real("mean_score", "Their mean score."),
    *interval(),
    real("mean_percentile", "Their mean percentile in the study."),
    real("lead", "The mean score less the first data set's."),
    *interval(prefix="lead_"),
)
_SPAN = [
    text("text", "Its text."),
    count("start", "Its first character in the document, from 0."),
    count("end", "The character after its last."),
    real("part", "Its part of the score. The parts add up to that."),
]
TOKEN_PARTS = table(*_SPAN, count("passage", "The row of its passage."))
PASSAGE_PARTS = table(*_SPAN, count("tokens", "Its tokens."))
QUERY_SCORES = table(
    QUERY_ID,
    real("score", "The document's score for this query alone. Their mean is its score."),
    text("prompt", "The query's prompt."),
    text("completion", "Its completion."),
)
MOVEMENT = table(
    BENCHMARK,
    text("level", "`bin`, `topic` or `format`."),
    text("topic", "The topic's slug; null for a format."),
    text("format", "The format's slug; null for a topic."),
    real("first", "In the first study: its distance from the average bin, in standard deviations of the true map."),
    real("second", "The same in the second study."),
    real("difference", "The second less the first."),
    *interval(),
    real("q_value", "Two-sided, after Benjamini-Hochberg within the benchmark and level."),
    column("moved", pa.bool_(), "Whether the q value is below 0.05."),
)


WEIGHTS = table(
    text("topic", "The topic's slug; null in a mixture of formats, and for the documents that have no bin."),
    text("format", "The same for the format."),
    real("natural_weight", "The region's share of the corpus's tokens, with the copies of a text counted once."),
    real("weight", "Its share of the budget. The weights sum to 1."),
    count("tokens", "That share in tokens."),
    real("repeats", "How many times that reads the region."),
    count("documents", "About how many documents that is, counting repeats."),
    count("corpus_tokens", "The region's tokens in the corpus."),
    text("status", "`scored`; or `unsampled` or `unlabelled`, which keep their natural weight."),
    count("unscored_tokens", "Of `tokens`, those that keep their natural share since no score speaks for them."),
)
EFFECTS = table(
    BENCHMARK,
    text("role", "`target`, `avoided`, `protected`, or null."),
    real("effect", "The gain in a token's pooled z, or for a new model the fall in forecast loss."),
    column("too_noisy", pa.bool_(), "Whether no region is clear of the map's noise. Such a target moves no weight."),
)
_MIXTURE = text("mixture", "Its name in the study.")
MIXTURES = {
    "mixture_weights": table(_MIXTURE, *WEIGHTS),
    "mixture_effects": table(_MIXTURE, *EFFECTS),
    "mixture_notes": table(_MIXTURE, text("note", "What a user of the mixture should know.")),
}
_RUN = text("run", "The mixture's name in the user's table.")
FORECAST_LOSSES = table(
    _RUN,
    BENCHMARK,
    real("loss", "The forecast. It is in the units of the user's runs if they have it, and otherwise only ranks."),
    real("measured", "The user's own result for this run."),
)
FORECAST_FITS = table(
    BENCHMARK,
    count("runs", "The runs that have its loss."),
    real("spearman", "Of their losses with what the other runs and the word counts predict of each."),
    real("error", "The root mean square error of those predictions."),
    real("without_runs", "The Spearman correlation of their losses with the forecast from word counts alone."),
)
