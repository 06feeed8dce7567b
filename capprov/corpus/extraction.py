"""Pulls the sampled texts out of the source files, and joins them into partitions."""

from collections.abc import Sequence
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.corpus.enrichment import Batch, rows_by_file
from capprov.corpus.rendering import Renderer
from capprov.corpus.sampling import split_by
from capprov.files.tokenized import own_ids, own_labels
from capprov.messages import Advance, CapprovError
from capprov.schemas.corpus import SAMPLED_TEXTS

_HELD_BYTES = 2**27
_TOKENS = pa.schema({"input_ids": pa.large_list(pa.uint32()), "labels": pa.large_list(pa.int64())})
_TOKENS_FOLDER = "token_ids"
"""Beside the table's folder, with files of the same names: the tokens of the documents that bring their own."""


def partition_of(file_name: str) -> str:
    """The partition whose texts a file of `extract_texts` holds."""
    return file_name.rpartition("/")[2].rsplit(".", 2)[0]


def extract_texts(
    batch: Batch, plan: pa.Table, url_paths: Sequence[str], renderer: Renderer, out: Path, advance: Advance
) -> None:
    """Reads each file once, and writes `<partition>.<n>.parquet` under `out`, so a partition reads only its own."""
    out.mkdir()
    plan = plan.combine_chunks()
    plan_rows: dict[str, list[int]] = {}  # two rows for a document that is in both samples
    for position, doc_id in enumerate(plan["doc_id"].to_pylist()):
        plan_rows.setdefault(doc_id, []).append(position)
    held: list[pa.Table] = []
    flushes = 0
    for documents in batch.reread(batch.files, rows_by_file(plan.to_batches())):
        pairs = [(i, row) for i, doc_id in enumerate(documents.ids.to_pylist()) for row in plan_rows.pop(doc_id, ())]
        sources, targets = (pa.array([pair[side] for pair in pairs], pa.int64()) for side in (0, 1))
        urls = pa.array(documents.urls(url_paths), pa.string())
        texts, tokens = documents.texts, [pa.nulls(len(documents), kind) for kind in _TOKENS.types]
        if documents.structured.any():
            rendered = renderer.texts(documents)
            texts = pa.array(rendered, pa.large_string())
            tokens = pa.table([list(map(own, rendered)) for own in (own_ids, own_labels)], schema=_TOKENS).columns
        columns = [*plan.take(targets).columns, *(column.take(sources) for column in (urls, texts, *tokens))]
        held.append(pa.table(columns, schema=pa.unify_schemas([SAMPLED_TEXTS, _TOKENS])))
        advance(len(pairs))
        if sum(table.nbytes for table in held) >= _HELD_BYTES:
            _flush(held, out, flushes)
            held, flushes = [], flushes + 1
    if plan_rows:
        lost = plan.slice(next(iter(plan_rows.values()))[0], 1).to_pylist()[0]
        raise CapprovError(f"{lost['source_file']}:{lost['source_row']} no longer holds the id {lost['doc_id']!r}")
    if held:
        _flush(held, out, flushes)
    elif not flushes:
        pq.write_table(SAMPLED_TEXTS.empty_table(), out / "none.0.parquet")


def _flush(held: list[pa.Table], out: Path, number: int) -> None:
    table = pa.concat_tables(held)
    partitions = table["partition"].combine_chunks().dictionary_encode()
    for code, rows in split_by(table, partitions.indices.to_numpy()):
        name = f"{partitions.dictionary[code].as_py()}.{number}.parquet"
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        pq.write_table(rows.select(SAMPLED_TEXTS.names), out / name, **options)
        if tokens := rows.select(["doc_id", *_TOKENS.names]).filter(rows["input_ids"].is_valid()):
            out.with_name(_TOKENS_FOLDER).mkdir(exist_ok=True)
            pq.write_table(tokens, out.with_name(_TOKENS_FOLDER) / name, **options)


def join_texts(pieces: Sequence[Path], order: Sequence[str], documents_file: Path) -> pa.Table:
    """Writes one partition's documents as JSONL, sorted by the columns of `order`, and returns its rows."""
    tables, tokens = [], dict[str, dict[str, pa.Scalar]]()
    for path in pieces:
        piece = pq.ParquetFile(path).read()
        if path.parent.name == _TOKENS_FOLDER:
            for at, doc_id in enumerate(piece["doc_id"].to_pylist()):
                tokens[doc_id] = {name: piece[name][at] for name in piece.column_names[1:] if piece[name][at].is_valid}
        else:
            tables.append(piece)
    table = pa.concat_tables(tables).sort_by([(name, "ascending") for name in order])
    with documents_file.open("wb") as file:
        for piece in table.select(["doc_id", "text", "url"]).rename_columns(["id", "text", "url"]).to_batches(256):
            for row in piece.to_pylist():
                own = {name: column.values.to_numpy() for name, column in tokens.get(row["id"], {}).items()}
                file.write(orjson.dumps(row | own, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY))
    return table.drop_columns(["text", "url"])
