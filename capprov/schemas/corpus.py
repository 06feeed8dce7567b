"""Tables of the corpus stages."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from capprov.files.tokenized import with_ids
from capprov.schemas import (
    AXIS,
    BENCHMARK,
    BIN,
    BIN_ID,
    DOC_ID,
    FORMAT,
    TOKEN_COUNT,
    TOPIC,
    column,
    count,
    real,
    table,
    text,
)

DOCUMENTS_FILE = "documents.jsonl"
"""In each `working_set` and `preconditioner_sample` partition: `{id, text, url}` lines in the order of its table.
A document that brings its own tokens also has `input_ids`."""

SHARD = text("shard", "The partition key: one topic in one wave.")
WAVE = column("wave", pa.int32(), "The priority rank divided by the wave size.")
RANK = column("rank", pa.int32(), "The document's priority rank in its bin, from 0.")
PART = text("part", "The partition key: one part of the preconditioner sample.")
SOURCE_FILE = text("source_file", "The corpus file, from the folder that all corpus paths share.")
SOURCE_ROW = count("source_row", "The line in that file, or the row in a Parquet file, from 1.")
TEXT_HASH = column("text_hash", pa.uint64(), "XXH3 of the UTF-8 text, or of a chat or token ids as JSON.")
_TOKENS = count("token_count", "Their tokens.")
_SOURCE = (SOURCE_FILE, SOURCE_ROW)
_DOCUMENT = (DOC_ID, *BIN, TOKEN_COUNT)

SOURCE_SHARDS = table(
    SOURCE_FILE,
    text("path", "Where the file was found."),
    count("bytes", "Its size."),
    text("digest", "SHA-256 of its bytes, or the tag that its server gives them."),
    text("batch", "The partition that reads it."),
)
SKIPPED_FILES = table(SOURCE_FILE, text("reason", "Why it is not part of the corpus."))
LABEL_MODELS = table(
    AXIS,
    text("role", "`model` or `url_model`."),
    text("name", "The Hub id or folder."),
    text("revision", "The Hub commit, or the digest of the folder's files."),
)
# A dictionary, because the two tables that hold every id would otherwise spend much of their time on this column.
_REPEATED_SOURCE_FILE = SOURCE_FILE.with_type(pa.dictionary(pa.int32(), pa.string()))
ID_SCAN = table(DOC_ID, TEXT_HASH, _REPEATED_SOURCE_FILE, SOURCE_ROW)
SKIPPED_ROWS = table(SOURCE_FILE, SOURCE_ROW, text("reason", "Why it is not a document."))
DEDUP_MANIFEST = table(
    DOC_ID,
    count("copies", "Rows with this id."),
    column("text_conflict", pa.bool_(), "Whether their texts differ. The first is the one that is kept."),
    TEXT_HASH,
    _REPEATED_SOURCE_FILE,
    SOURCE_ROW,
)
ENRICHED_SIDECARS = table(
    *_DOCUMENT,
    column("topic_confidence", pa.float32(), "The topic's probability; null if its source gives none."),
    column("format_confidence", pa.float32(), "The format's probability; null if its source gives none."),
    column("topic_probabilities", pa.list_(pa.float32()), "Each topic's probability, in the taxonomy's order."),
    column("format_probabilities", pa.list_(pa.float32()), "Each format's probability, in the taxonomy's order."),
    TEXT_HASH,
    *_SOURCE,
)
LABEL_SLICES = table(
    *ENRICHED_SIDECARS,
    column("ruled_out", pa.bool_(), "Whether its second label was spared, since all bins of its first were full."),
)
BIN_ESTIMATES = {
    "bin_estimates": table(
        *BIN,
        count("labelled", "Documents that were found in the bin."),
        count("doc_count", "The estimate of its unique documents in the corpus."),
        count("low", "The lower end of the 95% interval of `doc_count`."),
        count("high", "Its upper end."),
        count("token_count", "The estimate of their tokens."),
        count("eligible", "The estimate of the documents that reach `sample.min_tokens`."),
        column("left_short", pa.bool_(), "Whether `labels.max_docs` was reached before the bin was full."),
    ),
    "label_summary": table(
        count("documents", "Unique documents in the corpus."),
        count("looked_at", "Those that were measured and given their first label."),
        count("labelled", "Those of them that the first label did not rule out."),
        column("capped", pa.bool_(), "Whether `labels.max_docs` was reached before all bins were full."),
        count("bins_left_short", "Bins that were not full then."),
    ),
}
CORPUS_MANIFEST = table(*_DOCUMENT, TEXT_HASH, *_SOURCE)

SAMPLING_PLAN = table(
    *_DOCUMENT,
    text("sample", "`working_set` or `preconditioner`. A document may be in both."),
    column("rank", pa.int32(), "The priority rank from 0, in its bin or in the preconditioner sample."),
    text("partition", "The shard or preconditioner part that holds it."),
    TEXT_HASH,
    *_SOURCE,
)
WORKING_SET_MANIFEST = {
    "shards": table(
        SHARD,
        TOPIC,
        WAVE,
        count("doc_count", "Documents in the shard."),
        text("digest", "A hash of the shard's ids, texts, bins, ranks and token counts."),
    ),
    "preconditioner_parts": table(
        PART,
        count("doc_count", "Documents in the part."),
        text("digest", "A hash of the part's ids and texts."),
    ),
    "underfilled_bins": table(
        *BIN,
        count("doc_count", "Documents drawn: all that reach `sample.min_tokens`."),
        _TOKENS,
        count("wanted", "What the draw asks of this bin."),
        text("unit", "What `wanted` counts: `documents` or `tokens`."),
    ),
    "sampling_plan": SAMPLING_PLAN,
}

SAMPLED_TEXTS = table(
    *SAMPLING_PLAN,
    text("url", "The document's URL, if it has one."),
    column("text", pa.large_string(), "Its text: a chat in its model's template, and token ids decoded."),
)
WORKING_SET = table(*_DOCUMENT, RANK, WAVE, SHARD, *_SOURCE)
PRECONDITIONER_SAMPLE = table(
    *_DOCUMENT, column("rank", pa.int32(), "The priority rank in the sample, from 0."), PART, *_SOURCE
)

_DOC_COUNT = count("doc_count", "Unique documents in the corpus.")

WORD_COVERAGE = table(
    BENCHMARK,
    count("words", "The words in its items."),
    real("lacking", "The share of those words that the census of the corpus does not have."),
)
TEXT_COPIES = table(
    TEXT_HASH,
    text("first_id", "The first document of the corpus with this text. Mixtures have only that one."),
    column("first_bin", pa.int32(), "That document's bin, which the text counts for."),
    count("copies", "Documents with this text, each under its own id."),
)
CORPUS_STATISTICS = {
    "corpus_bins": table(
        *BIN,
        _DOC_COUNT,
        _TOKENS,
        count("eligible", "Documents that reach `sample.min_tokens`."),
        count("sampled", "Documents in the working set."),
        count("stratified", "Documents that an equal quota for each bin draws."),
        count("proportional", "Documents that a proportional draw of the same total gives."),
    ),
    "text_copies": TEXT_COPIES,
    "corpus_supply": table(
        BIN_ID,
        column("drawable", pa.bool_(), "Whether these documents reach `sample.min_tokens`, and so could be scored."),
        count("doc_count", "Distinct texts in the whole corpus, with the files that `corpus.file_share` left unread."),
        _TOKENS,
    ),
    "corpus_summary": table(text("statistic", "Its name."), real("value", "Its value.")),
    "corpus_marginals": table(
        AXIS,
        text("label", "The label's slug."),
        _DOC_COUNT,
        _TOKENS,
        real("doc_share", "Its share of the documents that have a bin."),
        real("token_share", "Its share of their tokens."),
    ),
    "corpus_extreme_bins": table(
        text("measure", "`documents` or `tokens`."),
        text("side", "`heaviest` or `lightest`."),
        column("place", pa.int32(), "1 for the most extreme on its side."),
        *BIN,
        count("count", "The bin's documents or tokens."),
        real("share", "That count's share of all bins together."),
    ),
    "corpus_lengths": table(
        text("axis", "`corpus`, `topic` or `format`."),
        text("label", "The label's slug; null for the whole corpus."),
        _DOC_COUNT,
        real("mean", "Mean tokens in a document."),
        count("min", "The minimum of the tokens in a document."),
        count("p10", "The 10th percentile of the tokens in a document."),
        count("median", "The median of the tokens in a document."),
        count("p90", "The 90th percentile of the tokens in a document."),
        count("p99", "The 99th percentile of the tokens in a document."),
        count("max", "The maximum of the tokens in a document."),
    ),
}


@dataclass(frozen=True)
class Record:
    """A row of the corpus, on its way into training data."""

    fields: dict[str, Any]
    texts: list[str]
    """What the model reads of it: one document, or several if it is packed."""


def stored_documents(path: Path, rows: Container[int] | None = None) -> Iterator[dict[str, Any]]:
    """The `{id, text, url}` lines of a `documents.jsonl`. With `rows`, no other line is parsed."""
    with path.open("rb") as lines:
        for record in (orjson.loads(line) for row, line in enumerate(lines) if rows is None or row in rows):
            record["text"] = with_ids(record["text"], record.pop("input_ids", None), record.pop("labels", None))
            yield record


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
