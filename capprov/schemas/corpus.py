"""Tables of the corpus stages."""

import pyarrow as pa

from capprov.schemas import BIN_ID, DOC_ID, FORMAT, TOKEN_COUNT, TOPIC, column

DOCUMENTS_FILE = "documents.jsonl"
"""In each `working_set` and `preconditioner_sample` partition: `{id, text, url}` lines in the order of its table."""

SHARD = column("shard", pa.string(), "The partition key: one topic in one wave.")
WAVE = column("wave", pa.int32(), "The priority rank divided by the wave size.")
RANK = column("rank", pa.int32(), "The document's priority rank in its bin, from 0.")

SHARDS = pa.schema(
    [
        SHARD,
        TOPIC,
        WAVE,
        column("doc_count", pa.int64(), "Documents in the shard."),
        column("digest", pa.string(), "Of the shard's ids, texts, bins, ranks and token counts, and nothing else."),
    ]
)
PRECONDITIONER_PARTS = pa.schema(
    [
        column("part", pa.string(), "The partition key."),
        column("doc_count", pa.int64(), "Documents in the part."),
        column("digest", pa.string(), "Of the part's ids and texts, and nothing else."),
    ]
)
WORKING_SET = pa.schema(
    [
        DOC_ID,
        TOPIC,
        FORMAT,
        BIN_ID,
        TOKEN_COUNT,
        RANK,
        WAVE,
        SHARD,
        column("source_file", pa.string(), "The corpus file that holds the first copy."),
        column("source_row", pa.int64(), "Its row in that file."),
    ]
)
