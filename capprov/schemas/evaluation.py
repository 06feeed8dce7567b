"""Tables of the evaluation stages."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, DOC_ID, QUERY_ID, column, count, interval, real, table, text

SUBSET = text("subset", "The subject, category or subtask.")
CORRECT = column("correct", pa.bool_(), "Whether the model is right; null if not evaluated, or if no answer is right.")
ANSWER = text("answer", "The gold answer's text.")
ITEMS = count("items", "The number of items.")
WILSON = interval("The lower end of the 95% Wilson interval.")
CHANCE = real("chance", "The accuracy of guessing: uniformly among choices, else the commonest answer.")

BENCHMARK_ITEMS = table(
    BENCHMARK,
    QUERY_ID,
    SUBSET,
    text("question", "The question, or the prompt as it was written."),
    column("choices", pa.list_(pa.string()), "Empty for an item without choices."),
    ANSWER,
)
BENCHMARK_QUERIES = table(
    BENCHMARK,
    QUERY_ID,
    text("prompt", "The query's prompt, exactly as the model reads it."),
    text("completion", "The gold completion, which alone carries loss."),
    CORRECT,
    SUBSET,
)
BENCHMARK_PREDICTIONS = table(
    BENCHMARK,
    QUERY_ID,
    SUBSET,
    ANSWER,
    text("prediction", "The chosen text, or the number that most sampled solutions end in."),
    column("predicted_index", pa.int32(), "The chosen text's position, from 0."),
    CORRECT,
    real("score", "1 or 0, or the share of sampled solutions that are right."),
    real("gold_log_likelihood", "Summed over the gold continuation's tokens."),
    column("log_likelihoods", pa.list_(pa.float64()), "The same for each choice."),
    column("metrics", pa.map_(pa.string(), pa.float64()), "The item's score under each metric."),
    column("samples", pa.list_(pa.string()), "The sampled solutions."),
    column("truncated", pa.bool_(), "Whether the start of the prompt was cut to fit."),
)
BENCHMARK_GATE = table(
    BENCHMARK,
    text("role", "`benchmark` or `probe`."),
    ITEMS,
    text("metric", "What the accuracy measures."),
    real("accuracy", "Null if the benchmark was not evaluated."),
    *WILSON,
    CHANCE,
    column("above_chance", pa.bool_(), "Whether the whole interval is above chance; null if that is not known."),
    text("tier", "`main`, `secondary` or `control`."),
    column("direct_answer", pa.bool_(), "False for a probe that has likelihoods but no right answers."),
    text("warning", "What to show beside this benchmark's maps; null if there is nothing."),
    real("loss", "For texts and held-out passages, in place of an accuracy: the mean, in nats a token."),
)
BENCHMARK_METRICS = table(
    BENCHMARK,
    text("subset", "Null for the whole benchmark."),
    text("metric", "An accuracy, a pass@k, or one of BBQ's bias scores."),
    ITEMS,
    real("value", "The metric's value."),
    *WILSON,
    CHANCE,
)
UNDRAWN_ITEMS = table(BENCHMARK, QUERY_ID, text("question", "As it was read."), text("answer", "The gold answer."))
CONTAMINATION = table(
    DOC_ID,
    BENCHMARK,
    QUERY_ID,
    column("with_answer", pa.bool_(), "Whether the document also holds the gold answer's text."),
)
