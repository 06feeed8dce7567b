"""Labels documents in priority order until the bins are full.

A document is passed over only if every bin that it could be in is already full of documents that come before it. So
no document that labelling everything would draw stays without its labels.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus.documents import Documents
from capprov.corpus.enrichment import Batch, Enricher, label_columns, rows_by_file
from capprov.corpus.labels import NO_LABEL, Labels, ModelLabeller
from capprov.corpus.reserve import within
from capprov.corpus.sampling import Quotas, split_by
from capprov.corpus.sources import SourceFile
from capprov.corpus.writing import TableWriter, streamed
from capprov.messages import Advance
from capprov.schemas.corpus import ENRICHED_SIDECARS, LABEL_SLICES
from capprov.study.corpus import AxisName
from capprov.study.draws import priorities
from capprov.study.taxonomy import Taxonomy

MAX_DOCS = 20_000_000
SLICE_DOCS = 2**20
_HELD_BYTES = 2**28
_TEXT_COLUMNS = [("url", pa.string()), ("text", pa.large_string())]
CANDIDATES = pa.schema([*ENRICHED_SIDECARS, ("priority", pa.uint64()), *_TEXT_COLUMNS])


@dataclass(frozen=True)
class Reach:
    """How far the hunt for rare bins may go."""

    documents: int
    share: float
    """Of the range of priorities, in which about that many documents lie."""


def reach(max_docs: int | None, reserve_share: float, documents: int) -> Reach:
    """Without a stated cap it ends within the reserve, so that no file is read again."""
    most = min(max_docs or MAX_DOCS, documents)
    if max_docs is None and reserve_share < most / documents:
        return Reach(math.ceil(reserve_share * documents), reserve_share)
    return Reach(most, most / documents)


def slice_count(documents: int) -> int:
    """Equal ranges of priority. A power of two, so that more files seldom move their edges."""
    return 1 << ((documents - 1) // SLICE_DOCS).bit_length()


def slice_of(file_name: str) -> int:
    return int(file_name.partition(".")[0])


def first_rows(first_copies: Path, seed: int, share: float) -> dict[str, np.ndarray]:
    with streamed(first_copies) as manifest:
        pieces = manifest.iter_batches(2**18, columns=["doc_id", "source_file", "source_row"])
        return rows_by_file(piece.filter(within(priorities(piece["doc_id"], str(seed)), share)) for piece in pieces)


@dataclass(frozen=True)
class CandidateWriter:
    enricher: Enricher
    seed: int
    slices: int
    url_paths: Sequence[str]
    with_texts: bool
    """Whether a model is to label them."""

    def write(self, batch: Batch, rows: dict[str, np.ndarray], share: float, out: Path, advance: Advance) -> None:
        """Writes `<slice>.<n>.parquet`, so that a slice reads only its own."""
        held: list[pa.RecordBatch] = []
        flushes = 0
        for read in batch.reread(batch.files, rows):  # a packed row also brings documents of a later priority
            order = priorities(read.ids, str(self.seed))
            documents = read.take(kept := np.flatnonzero(within(order, share)))
            columns = self.enricher.measure(documents) | self.enricher.label(documents)
            columns["priority"] = order[kept]
            if self.with_texts:
                texts = self.enricher.renderer.for_labels(documents).texts
                columns |= {"url": documents.urls(self.url_paths), "text": texts}
            else:
                columns |= {name: pa.nulls(len(documents), kind) for name, kind in _TEXT_COLUMNS}
            held.append(pa.record_batch([columns[name] for name in CANDIDATES.names], schema=CANDIDATES))
            advance(len(documents))
            if sum(piece.nbytes for piece in held) >= _HELD_BYTES:
                self._flush(held, out, flushes)
                held, flushes = [], flushes + 1
        if held:
            self._flush(held, out, flushes)

    def _flush(self, held: list[pa.RecordBatch], out: Path, number: int) -> None:
        table = pa.Table.from_batches(held)
        numbers = (table["priority"].to_numpy() >> np.uint64(32)) * np.uint64(self.slices) >> np.uint64(32)
        for own, rows in split_by(table, numbers):
            pq.write_table(rows, out / f"{own}.{number}.parquet", compression="zstd", write_statistics=False)


_LEAST_STEP, _MOST_STEP, _STEP_BYTES = 32, 8192, 2**26


def rounds(slices: int) -> Iterator[range]:
    """The slices of a round are labelled side by side. Each round adds half, which bounds the work done in vain."""
    start = 0
    while start < slices:
        yield (own := range(start, min(max(math.ceil(1.5 * start), 1), slices)))
        start = own.stop


def first_axis(by_model: Sequence[AxisName]) -> AxisName:
    """The one that every document is given, and that rules out the other. One that needs no model, if there is one."""
    return "format" if list(by_model) == ["topic"] else "topic"


class _Slice:
    """Candidates in priority order. Their texts wait on disk."""

    def __init__(self, files: Sequence[Path], spool: IO[bytes]) -> None:
        self._spool, tables, sizes = spool, [CANDIDATES.empty_table().drop_columns("text")], [0]
        for path in files:
            with pq.ParquetFile(path) as file:
                piece = file.read()
            texts = piece["text"].fill_null("").cast(pa.large_binary()).to_pylist()
            spool.writelines(texts)
            sizes += map(len, texts)
            tables.append(piece.drop_columns("text"))
        rows = pa.concat_tables(tables)
        order = pc.sort_indices(rows, [("priority", "ascending"), ("doc_id", "ascending")]).to_numpy()
        self.rows, ends = rows.take(order).combine_chunks(), np.cumsum(sizes)
        self._starts, self._sizes = ends[:-1][order], np.diff(ends)[order]

    def steps(self, before: int, limit: int) -> Iterator[tuple[pa.RecordBatch, list[bytes]]]:
        """Each is an eighth of all that came before, so the bins are seen to be full soon after they are."""
        start, end = 0, min(len(self.rows), limit)
        while start < end:
            count = min(max((before + start) // 8, _LEAST_STEP), _MOST_STEP, end - start)
            count = min(count, int(np.searchsorted(np.cumsum(self._sizes[start : start + count]), _STEP_BYTES)) + 1)
            yield self.rows.slice(start, count).to_batches()[0], list(map(self._text, range(start, start + count)))
            start += count

    def _text(self, position: int) -> bytes:
        self._spool.seek(self._starts[position])
        return self._spool.read(self._sizes[position])


@dataclass
class Hunt:
    taxonomy: Taxonomy
    quotas: Quotas
    min_tokens: int
    models: Mapping[AxisName, ModelLabeller]
    one_pass: bool
    """Whether one run of a model gives both axes, so that ruling out the second saves nothing."""
    fill: np.ndarray
    """What each bin holds so far, in the unit of the quotas."""

    def label_slice(self, files: Sequence[Path], before: int, cap: int, out: Path, advance: Advance) -> dict[str, int]:
        """`before` documents lie in earlier slices, and count towards the cap."""
        ruled_out = 0
        with tempfile.TemporaryFile(dir=out.parent) as spool, TableWriter(out, LABEL_SLICES) as writer:
            for rows, texts in _Slice(files, spool).steps(before, cap - before):
                if not self._open_bins().any():
                    break
                writer.write(columns := self._label(rows, texts))
                ruled_out += int(columns["ruled_out"].sum())
                advance(len(rows))
        return {"looked_at": writer.rows, "ruled_out": ruled_out}

    def _open_bins(self) -> np.ndarray:
        return (self.fill < self.quotas.amounts).reshape(len(self.taxonomy.topics), len(self.taxonomy.formats))

    def _label(self, rows: pa.RecordBatch, texts: list[bytes]) -> dict[str, Any]:
        first = first_axis(list(self.models))
        second: AxisName = "format" if first == "topic" else "topic"
        labels = {first: self._axis(first, rows, texts, np.ones(len(rows), bool))}
        known, ruled_out = labels[first].positions != NO_LABEL, np.zeros(len(rows), bool)
        if second in self.models and not self.one_pass:
            still_open = np.nonzero(self._open_bins())[0 if first == "topic" else 1]
            ruled_out = known & ~np.isin(labels[first].positions, still_open)
        labels[second] = self._axis(second, rows, texts, known & ~ruled_out)
        columns = label_columns(self.taxonomy, labels["topic"], labels["format"])
        bins, tokens = columns["bin_id"].fill_null(0).to_numpy(), rows["token_count"].to_numpy()
        drawn = (bins > 0) & (tokens >= self.min_tokens)
        np.add.at(self.fill, bins[drawn] - 1, tokens[drawn] if self.quotas.unit == "tokens" else 1)
        return dict(zip(rows.schema.names, rows.columns, strict=True)) | columns | {"ruled_out": ruled_out}

    def _axis(self, name: AxisName, rows: pa.RecordBatch, texts: list[bytes], wanted: np.ndarray) -> Labels:
        """The labels that the candidates came with, or a model's for the wanted ones."""
        if name not in self.models or not wanted.any():
            slugs = pa.array((self.taxonomy.topics if name == "topic" else self.taxonomy.formats).slugs)
            positions = pc.index_in(rows[name], slugs).fill_null(NO_LABEL).to_numpy()
            return Labels(positions, rows[f"{name}_confidence"], rows[f"{name}_probabilities"])
        model, own = self.models[name], rows.filter(wanted)
        files = [SourceFile(file, file, 0, "") for file in own["source_file"].to_pylist()]
        chosen = pa.array([texts[at] for at in np.flatnonzero(wanted)], pa.large_string())
        place = files, own["source_row"].to_numpy(), own["doc_id"]
        urls = dict.fromkeys(model.url_paths, own["url"].to_pylist())
        found = model.label(Documents(*place, chosen, np.zeros(len(own), bool), urls))
        positions, back = np.full(len(rows), NO_LABEL, np.int32), pa.array(np.cumsum(wanted) - 1, mask=~wanted)
        positions[wanted] = found.positions
        return Labels(positions, found.confidences.take(back), found.probabilities.take(back))
