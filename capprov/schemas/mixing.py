"""Tables of mixtures."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, column, count, real, table, text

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
    real(
        "loss", "The forecast: in the units of the user's runs if they have this benchmark, and otherwise only a rank."
    ),
    real("measured", "The user's own result for this run."),
)
FORECAST_FITS = table(
    BENCHMARK,
    count("runs", "The runs that have its loss."),
    real("spearman", "Of their losses with what the other runs and the word counts predict of each."),
    real("error", "The root mean square error of those predictions."),
    real("without_runs", "The Spearman correlation of their losses with the forecast from word counts alone."),
)
