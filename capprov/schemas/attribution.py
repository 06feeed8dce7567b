"""Tables and arrays of the attribution stages. P is the number of projections."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, BIN, DOC_ID, QUERY_ID, TOKEN_COUNT, column, count, real, table, text
from capprov.schemas.corpus import RANK, WAVE

SCORE = column("score", pa.float32(), "The mean over projections. Positive supports the benchmark.")
PROJECTION_SCORES = column("projection_scores", pa.list_(pa.float32()), "The score under each projection.")
SIDE = text("side", "`top` for the most supporting documents, `bottom` for the most opposing.")
PLACE = column("place", pa.int32(), "1 for the strongest on its side.")

DOCUMENT_SCORES = table(DOC_ID, BENCHMARK, SCORE, *BIN, TOKEN_COUNT, RANK, WAVE, PROJECTION_SCORES)
EXCLUDED_DOCUMENTS = table(DOC_ID, text("reason", "Why it has no score."))
LEFT_OUT_DOCUMENTS = table(
    DOC_ID,
    *BIN,
    TOKEN_COUNT,
    column("holds_item", pa.bool_(), "Whether it holds a test item. The table `contamination` says which."),
    text("copy_of", "Another document that stands for its text: an earlier one of its bin, or the first, in another."),
    count("sample_tokens", "The tokens of its bin's scored documents that are no copies."),
)
TOP_DOCUMENTS = table(BENCHMARK, SIDE, PLACE, DOC_ID, SCORE, *BIN)
QUERY_TOP_DOCUMENTS = table(BENCHMARK, QUERY_ID, SIDE, PLACE, DOC_ID, SCORE, *BIN)
_EXCERPT = [text("url", "The document's address."), text("excerpt", "The start of what was scored of its text.")]
BIN_DOCUMENTS = table(BENCHMARK, *BIN, SIDE, PLACE, DOC_ID, SCORE, TOKEN_COUNT, *_EXCERPT)
LONGEST_EXCERPT = 1000
EXACT_SCORES = table(
    BENCHMARK,
    DOC_ID,
    column("score", pa.float32(), "The score without random projections. Positive supports the benchmark."),
    column("sketched_score", pa.float32(), "Its estimate in `document_scores`."),
    *BIN,
    *_EXCERPT,
)
CONTROLS = table(
    BENCHMARK,
    real("loss", "The model's mean loss on some of the queries, in nats a token."),
    real("blind_loss", "The loss of a guess among all of the model's tokens."),
)
GRADIENT_QUERIES = table(
    BENCHMARK,
    QUERY_ID,
    column("tokens", pa.int32(), "Tokens that the model read."),
    column("labelled_tokens", pa.int32(), "Tokens that carry loss."),
)
PROJECTION = column("projection", pa.int32(), "The projection's index. 0 is Bergson's default.")
CURVATURE_MODULES = table(
    text("part", "The part of the preconditioner sample."),
    text("module", "The linear layer."),
    real("mean_squared_norm", "Its projected gradient's squared length, as a mean over documents and projections."),
)
PRECONDITIONER = table(
    PROJECTION,
    real("query_share", "Lambda: the weight of the queries' second moments in the mix."),
    column("components", pa.int32(), "The eigenvalue that lambda is read at, capped at either side's rank."),
    count("documents", "Documents behind the value side."),
    count("queries", "Queries behind the query side."),
)
QUERY_VECTORS = table(
    BENCHMARK,
    PROJECTION,
    count("queries", "Queries in the mean."),
    real("length", "The mean vector's length, which is greater the more the queries agree."),
)
SHARD_DOCUMENTS = table(
    DOC_ID,
    *BIN,
    column("scored_tokens", pa.int32(), "Tokens that the model read; 0 for a document with fewer than two."),
)

QUERY_BIN_SCORES = {
    "bin_sum_scores": table(
        BENCHMARK,
        *BIN,
        count("doc_count", "Scored documents in the bin."),
        real("mean_score", "The bin's mean score, from its gradient sum; null for an empty bin."),
    ),
    "query_bin_scores": table(
        BENCHMARK, QUERY_ID, *BIN, column("score", pa.float32(), "The mean over the bin's documents.")
    ),
    "query_bin_rows": table(BENCHMARK, QUERY_ID),  # in the order of the arrays
}

QUERY_BIN_ARRAYS = "scores.safetensors"
"""In each `query_bin_scores` partition. The bin axis is bin_id - 1, and an empty bin holds 0 with a count of 0.

queries      [queries, bins]  each query's mean score over each bin's documents, averaged over projections
projections  [P, bins]        the query set's mean score under each projection
halves       [2, bins]        its mean score over the documents of even and of odd priority rank
counts       [2, bins]        documents in each half
cells        [G, P, 2, bins]  the mean score of query group g (row % G, G = min(queries, 8)), by projection and half
"""
KEPT_BIN_ARRAYS = "kept.safetensors"
"""The same without the documents of `left_out_documents`. Only a probe has it, and only if there are any."""
