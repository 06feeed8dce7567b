"""Tables of the built-in example."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, FORMAT, TOPIC, column, real, table

PLANTED_BINS = table(BENCHMARK, TOPIC, FORMAT)
PLANTED_RANKS = table(
    BENCHMARK,
    TOPIC,
    FORMAT,
    column("rank", pa.int32(), "The planted bin's place by mean score, from 1; null if it has no score."),
    column("bins", pa.int32(), "Bins that have a score."),
    real("zscore", "The planted bin's z."),
    real("best_other_zscore", "The highest z of any other bin."),
)
