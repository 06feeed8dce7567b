"""Tables of the evaluation stages."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, DOC_ID, QUERY_ID, column

SUBSET = column("subset", pa.string(), "The subject, category or subtask.")
CORRECT = column("correct", pa.bool_(), "Whether the model is right; null if not evaluated, or if no answer is right.")
ITEMS = column("items", pa.int64(), "The number of items.")
LOW = column("low", pa.float64(), "The lower end of the 95% Wilson interval.")
HIGH = column("high", pa.float64(), "Its upper end.")
CHANCE = column("chance", pa.float64(), "The accuracy of guessing: uniformly among choices, else the commonest answer.")

BENCHMARK_ITEMS = pa.schema(
    [
        BENCHMARK,
        QUERY_ID,
        SUBSET,
        column("question", pa.string(), "The question, or the prompt as it was written."),
        column("choices", pa.list_(pa.string()), "Empty for an item without choices."),
        column("answer", pa.string(), "The gold answer's text."),
    ]
)
BENCHMARK_QUERIES = pa.schema(
    [
        BENCHMARK,
        QUERY_ID,
        column("prompt", pa.string(), "The query's prompt, exactly as the model reads it."),
        column("completion", pa.string(), "The gold completion, which alone carries loss."),
        CORRECT,
        SUBSET,
    ]
)
BENCHMARK_PREDICTIONS = pa.schema(
    [
        BENCHMARK,
        QUERY_ID,
        SUBSET,
        column("answer", pa.string(), "The gold answer's text."),
        column("prediction", pa.string(), "The chosen text, or the number that most sampled solutions end in."),
        column("predicted_index", pa.int32(), "The chosen text's position, from 0."),
        CORRECT,
        column("score", pa.float64(), "1 or 0, or the share of sampled solutions that are right."),
        column("gold_log_likelihood", pa.float64(), "Summed over the gold continuation's tokens."),
        column("log_likelihoods", pa.list_(pa.float64()), "The same for each choice."),
        column("metrics", pa.map_(pa.string(), pa.float64()), "The item's score under each metric."),
        column("samples", pa.list_(pa.string()), "The sampled solutions."),
        column("truncated", pa.bool_(), "Whether the start of the prompt was cut to fit."),
    ]
)
BENCHMARK_GATE = pa.schema(
    [
        BENCHMARK,
        column("role", pa.string(), "`benchmark` or `probe`."),
        ITEMS,
        column("metric", pa.string(), "What the accuracy measures."),
        column("accuracy", pa.float64(), "Null if the benchmark was not evaluated."),
        LOW,
        HIGH,
        CHANCE,
        column("above_chance", pa.bool_(), "Whether the whole interval is above chance; null if that is not known."),
        column("tier", pa.string(), "`main`, `secondary` or `control`."),
        column("direct_answer", pa.bool_(), "False for a probe that has likelihoods but no right answers."),
        column("warning", pa.string(), "What to show beside this benchmark's maps; null if there is nothing."),
    ]
)
BENCHMARK_METRICS = pa.schema(
    [
        BENCHMARK,
        column("subset", pa.string(), "Null for the whole benchmark."),
        column("metric", pa.string(), "An accuracy, a pass@k, or one of BBQ's bias scores."),
        ITEMS,
        column("value", pa.float64(), "The metric's value."),
        LOW,
        HIGH,
        CHANCE,
    ]
)
CONTAMINATION = pa.schema(
    [
        DOC_ID,
        BENCHMARK,
        QUERY_ID,
        column("with_answer", pa.bool_(), "Whether the document also holds the gold answer's text."),
    ]
)
