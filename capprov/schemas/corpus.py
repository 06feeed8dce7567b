"""Tables of the corpus stages."""

import pyarrow as pa

from capprov.schemas import BIN_ID, DOC_ID, FORMAT, TOKEN_COUNT, TOPIC, column

DOCUMENTS_FILE = "documents.jsonl"
"""In each `working_set` and `preconditioner_sample` partition: `{id, text, url}` lines in the order of its table."""

SHARD = column("shard", pa.string(), "The partition key: one topic in one wave.")
WAVE = column("wave", pa.int32(), "The priority rank divided by the wave size.")
RANK = column("rank", pa.int32(), "The document's priority rank in its bin, from 0.")
PART = column("part", pa.string(), "The partition key: one part of the preconditioner sample.")
SOURCE_FILE = column("source_file", pa.string(), "The corpus file, from the folder that all corpus paths share.")
SOURCE_ROW = column("source_row", pa.int64(), "The line in that file, or the row in a Parquet file, from 1.")
TEXT_HASH = column("text_hash", pa.uint64(), "XXH3 of the UTF-8 text.")
_DOCUMENT = (DOC_ID, TOPIC, FORMAT, BIN_ID, TOKEN_COUNT)

SOURCE_SHARDS = pa.schema(
    [
        SOURCE_FILE,
        column("path", pa.string(), "Where the file was found."),
        column("bytes", pa.int64(), "Its size."),
        column("digest", pa.string(), "SHA-256 of its bytes, or the tag that its server gives them."),
        column("batch", pa.string(), "The partition that reads it."),
    ]
)
SKIPPED_FILES = pa.schema([SOURCE_FILE, column("reason", pa.string(), "Why it is not part of the corpus.")])
LABEL_MODELS = pa.schema(
    [
        column("axis", pa.string(), "`topic` or `format`."),
        column("role", pa.string(), "`model` or `url_model`."),
        column("name", pa.string(), "The Hub id or folder."),
        column("revision", pa.string(), "The Hub commit, or the digest of the folder's files."),
    ]
)
# A dictionary, because the two tables that hold every id would otherwise spend much of their time on this column.
_REPEATED_SOURCE_FILE = SOURCE_FILE.with_type(pa.dictionary(pa.int32(), pa.string()))
ID_SCAN = pa.schema([DOC_ID, TEXT_HASH, _REPEATED_SOURCE_FILE, SOURCE_ROW])
SKIPPED_ROWS = pa.schema([SOURCE_FILE, SOURCE_ROW, column("reason", pa.string(), "Why it is not a document.")])
DEDUP_MANIFEST = pa.schema(
    [
        DOC_ID,
        column("copies", pa.int64(), "Rows with this id."),
        column("text_conflict", pa.bool_(), "Whether their texts differ. The first is the one that is kept."),
        TEXT_HASH,
        _REPEATED_SOURCE_FILE,
        SOURCE_ROW,
    ]
)
ENRICHED_SIDECARS = pa.schema(
    [
        *_DOCUMENT,
        column("topic_confidence", pa.float32(), "The topic's probability; null if its source gives none."),
        column("format_confidence", pa.float32(), "The format's probability; null if its source gives none."),
        column("topic_probabilities", pa.list_(pa.float32()), "Of every topic, in the taxonomy's order."),
        column("format_probabilities", pa.list_(pa.float32()), "Of every format, in the taxonomy's order."),
        TEXT_HASH,
        SOURCE_FILE,
        SOURCE_ROW,
    ]
)
CORPUS_MANIFEST = pa.schema([*_DOCUMENT, TEXT_HASH, SOURCE_FILE, SOURCE_ROW])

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
        PART,
        column("doc_count", pa.int64(), "Documents in the part."),
        column("digest", pa.string(), "Of the part's ids and texts, and nothing else."),
    ]
)
UNDERFILLED_BINS = pa.schema(
    [
        TOPIC,
        FORMAT,
        BIN_ID,
        column("doc_count", pa.int64(), "Documents drawn: all that reach the token floor."),
        column("token_count", pa.int64(), "Their tokens."),
        column("wanted", pa.int64(), "What the draw asks of this bin."),
        column("unit", pa.string(), "Of `wanted`: `documents` or `tokens`."),
    ]
)
SAMPLING_PLAN = pa.schema(
    [
        *_DOCUMENT,
        column("sample", pa.string(), "`working_set` or `preconditioner`. A document may be in both."),
        column("rank", pa.int32(), "The priority rank from 0, in its bin or in the preconditioner sample."),
        column("partition", pa.string(), "The shard or preconditioner part that holds it."),
        TEXT_HASH,
        SOURCE_FILE,
        SOURCE_ROW,
    ]
)
SAMPLED_TEXTS = pa.schema(
    [
        *SAMPLING_PLAN,
        column("url", pa.string(), "The document's URL, if it has one."),
        column("text", pa.large_string(), "Its text."),
    ]
)
WORKING_SET = pa.schema([*_DOCUMENT, RANK, WAVE, SHARD, SOURCE_FILE, SOURCE_ROW])
PRECONDITIONER_SAMPLE = pa.schema(
    [*_DOCUMENT, column("rank", pa.int32(), "The priority rank in the sample, from 0."), PART, SOURCE_FILE, SOURCE_ROW]
)

_DOC_COUNT = column("doc_count", pa.int64(), "Unique documents in the corpus.")
_TOKENS = column("token_count", pa.int64(), "Their tokens.")
CORPUS_BINS = pa.schema(
    [
        TOPIC,
        FORMAT,
        BIN_ID,
        _DOC_COUNT,
        _TOKENS,
        column("eligible", pa.int64(), "Documents that reach the token floor."),
        column("sampled", pa.int64(), "Documents in the working set."),
        column("stratified", pa.int64(), "Documents that an equal quota for each bin draws."),
        column("proportional", pa.int64(), "Documents that a proportional draw of the same total gives."),
    ]
)
CORPUS_MARGINALS = pa.schema(
    [
        column("axis", pa.string(), "`topic` or `format`."),
        column("label", pa.string(), "The label's slug."),
        _DOC_COUNT,
        _TOKENS,
        column("doc_share", pa.float64(), "Of the documents that have a bin."),
        column("token_share", pa.float64(), "Of their tokens."),
    ]
)
CORPUS_EXTREME_BINS = pa.schema(
    [
        column("measure", pa.string(), "`documents` or `tokens`."),
        column("side", pa.string(), "`heaviest` or `lightest`."),
        column("place", pa.int32(), "1 for the most extreme on its side."),
        TOPIC,
        FORMAT,
        BIN_ID,
        column("count", pa.int64(), "The bin's documents or tokens."),
        column("share", pa.float64(), "Of those in all bins."),
    ]
)
CORPUS_LENGTHS = pa.schema(
    [
        column("axis", pa.string(), "`corpus`, `topic` or `format`."),
        column("label", pa.string(), "The label's slug; null for the whole corpus."),
        _DOC_COUNT,
        column("mean", pa.float64(), "Mean tokens in a document."),
        *(
            column(name, pa.int64(), f"{meaning} of the tokens in a document.")
            for name, meaning in {
                "min": "The minimum",
                "p10": "The 10th percentile",
                "median": "The median",
                "p90": "The 90th percentile",
                "p99": "The 99th percentile",
                "max": "The maximum",
            }.items()
        ),
    ]
)
CORPUS_SUMMARY = pa.schema([column("statistic", pa.string(), "Its name."), column("value", pa.float64(), "Its value.")])
