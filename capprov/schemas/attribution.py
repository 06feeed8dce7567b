"""Tables and arrays of the attribution stages. P is the number of projections."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, BIN_ID, DOC_ID, FORMAT, QUERY_ID, TOKEN_COUNT, TOPIC, column
from capprov.schemas.corpus import RANK, WAVE

SCORE = column("score", pa.float32(), "The mean over projections. Positive supports the benchmark.")
PROJECTION_SCORES = column("projection_scores", pa.list_(pa.float32()), "The score under each projection.")
SIDE = column("side", pa.string(), "`top` for the most supporting documents, `bottom` for the most opposing.")
PLACE = column("place", pa.int32(), "1 for the strongest on its side.")

DOCUMENT_SCORES = pa.schema(
    [DOC_ID, BENCHMARK, SCORE, TOPIC, FORMAT, BIN_ID, TOKEN_COUNT, RANK, WAVE, PROJECTION_SCORES]
)
EXCLUDED_DOCUMENTS = pa.schema([DOC_ID, column("reason", pa.string(), "Why it has no score.")])
TOP_DOCUMENTS = pa.schema([BENCHMARK, SIDE, PLACE, DOC_ID, SCORE, TOPIC, FORMAT, BIN_ID])
QUERY_TOP_DOCUMENTS = pa.schema([BENCHMARK, QUERY_ID, SIDE, PLACE, DOC_ID, SCORE, TOPIC, FORMAT, BIN_ID])
GRADIENT_QUERIES = pa.schema(
    [
        BENCHMARK,
        QUERY_ID,
        column("tokens", pa.int32(), "Tokens that the model read."),
        column("labelled_tokens", pa.int32(), "Tokens that carry loss."),
    ]
)
PROJECTION = column("projection", pa.int32(), "The projection's index. 0 is Bergson's default.")
CURVATURE_MODULES = pa.schema(
    [
        column("part", pa.string(), "The part of the preconditioner sample."),
        column("module", pa.string(), "The linear layer."),
        column("mean_squared_norm", pa.float64(), "Of its projected gradient, over documents and projections."),
    ]
)
PRECONDITIONER = pa.schema(
    [
        PROJECTION,
        column("query_share", pa.float64(), "Lambda: the weight of the queries' second moments in the mix."),
        column("components", pa.int32(), "The eigenvalue that lambda is read at, capped at either side's rank."),
        column("documents", pa.int64(), "Documents behind the value side."),
        column("queries", pa.int64(), "Queries behind the query side."),
    ]
)
QUERY_VECTORS = pa.schema(
    [
        BENCHMARK,
        PROJECTION,
        column("queries", pa.int64(), "Queries in the mean."),
        column("length", pa.float64(), "Of the mean vector. It is longer the more the queries agree."),
    ]
)
SHARD_DOCUMENTS = pa.schema(
    [
        DOC_ID,
        TOPIC,
        FORMAT,
        BIN_ID,
        column("scored_tokens", pa.int32(), "Tokens that the model read; 0 for a document with fewer than two."),
    ]
)
QUERY_BIN_SCORES = pa.schema(
    [BENCHMARK, QUERY_ID, TOPIC, FORMAT, BIN_ID, column("score", pa.float32(), "The mean over the bin's documents.")]
)
QUERY_BIN_ROWS = pa.schema([BENCHMARK, QUERY_ID])
"""The queries of `query_bin_scores`, in the order of its arrays."""
BIN_SUM_SCORES = pa.schema(
    [
        BENCHMARK,
        TOPIC,
        FORMAT,
        BIN_ID,
        column("doc_count", pa.int64(), "Scored documents in the bin."),
        column("mean_score", pa.float64(), "The bin's mean score, from its gradient sum; null for an empty bin."),
    ]
)

QUERY_BIN_ARRAYS = "scores.safetensors"
"""In each `query_bin_scores` partition. The bin axis is bin_id - 1, and an empty bin holds 0 with a count of 0.

queries      [queries, bins]  each query's mean score over each bin's documents, averaged over projections
projections  [P, bins]        the query set's mean score under each projection
halves       [2, bins]        its mean score over the documents of even and of odd priority rank
counts       [2, bins]        documents in each half
cells        [G, P, 2, bins]  the mean score of query group g (row % G, G = min(queries, 8)), by projection and half
"""
