"""Pulls the sampled texts out of the source files, and joins them into partitions."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.corpus.documents import Documents
from capprov.corpus.rendering import Renderer
from capprov.corpus.writing import split_into_files
from capprov.files.tokenized import own_ids, own_labels
from capprov.messages import CapprovError
from capprov.schemas import read_columns
from capprov.schemas.corpus import SAMPLED_TEXTS

_TOKENS = pa.schema({"input_ids": pa.large_list(pa.uint32()), "labels": pa.large_list(pa.int64())})
_ADDED = pa.schema([SAMPLED_TEXTS.field("url"), SAMPLED_TEXTS.field("text"), *_TOKENS])
_TOKENS_FOLDER = "token_ids"
"""Beside the table's folder, with files of the same names: the tokens of the documents that bring their own."""


def with_texts(
    plan: pa.Table, chunks: Iterable[Documents], url_paths: Sequence[str], renderer: Renderer
) -> Iterator[pa.Table]:
    """Yields the rows of the sampling plan, each with its document's URL, text and own tokens."""
    plan, plan_rows = plan.combine_chunks(), dict[str, list[int]]()  # a document in both samples has two rows
    for position, doc_id in enumerate(plan["doc_id"].to_pylist()):
        plan_rows.setdefault(doc_id, []).append(position)
    for documents in chunks:
        pairs = [(i, row) for i, doc_id in enumerate(documents.ids.to_pylist()) for row in plan_rows.pop(doc_id, ())]
        sources, targets = (pa.array([pair[side] for pair in pairs], pa.int64()) for side in (0, 1))
        texts = renderer.texts(documents)
        found = [documents.urls(url_paths), texts, list(map(own_ids, texts)), list(map(own_labels, texts))]
        added = pa.table(found, schema=_ADDED).take(sources)
        yield pa.table([*plan.take(targets).columns, *added.columns], schema=pa.schema([*SAMPLED_TEXTS, *_TOKENS]))
    if plan_rows:
        lost = plan.slice(next(iter(plan_rows.values()))[0], 1).to_pylist()[0]
        raise CapprovError(f"{lost['source_file']}:{lost['source_row']} no longer holds the id {lost['doc_id']!r}")


def write_texts(tables: Iterator[pa.Table], out: Path) -> None:
    """Writes what `with_texts` yields under `out`, in separate files for each partition."""
    out.mkdir()
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    for name, rows in split_into_files(tables, lambda table: table["partition"]):
        pq.write_table(rows.select(SAMPLED_TEXTS.names), out / name, **options)
        if tokens := rows.select(["doc_id", *_TOKENS.names]).filter(rows["input_ids"].is_valid()):
            out.with_name(_TOKENS_FOLDER).mkdir(exist_ok=True)
            pq.write_table(tokens, out.with_name(_TOKENS_FOLDER) / name, **options)
    if not any(out.iterdir()):
        pq.write_table(SAMPLED_TEXTS.empty_table(), out / "none.0.parquet")


def join_texts(files: Sequence[Path], order: Sequence[str], documents_file: Path) -> pa.Table:
    """Writes one partition's documents as JSONL, sorted by the columns of `order`, and returns its rows."""
    tables, tokens = [], dict[str, dict[str, pa.Scalar]]()
    for path in files:
        piece = read_columns(path, None)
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
