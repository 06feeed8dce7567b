"""Tables of the built-in example."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, FORMAT, TOPIC, column

PLANTED_BINS = pa.schema([BENCHMARK, TOPIC, FORMAT])
PLANTED_RANKS = pa.schema(
    [
        BENCHMARK,
        TOPIC,
        FORMAT,
        column("rank", pa.int32(), "The planted bin's place by mean score, from 1; null if it has no score."),
        column("bins", pa.int32(), "Bins that have a score."),
        column("zscore", pa.float64(), "The planted bin's z."),
        column("best_other_zscore", pa.float64(), "The highest z of any other bin."),
    ]
)
