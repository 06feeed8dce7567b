"""Tables of the evaluation stages."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, QUERY_ID, column

BENCHMARK_QUERIES = pa.schema(
    [
        BENCHMARK,
        QUERY_ID,
        column("prompt", pa.string(), "The query's prompt, exactly as the model reads it."),
        column("completion", pa.string(), "The gold completion, which alone carries loss."),
        column("correct", pa.bool_(), "Whether the model answers the item correctly; null if it was not evaluated."),
        column("subset", pa.string(), "The subject, category or subtask."),
    ]
)
