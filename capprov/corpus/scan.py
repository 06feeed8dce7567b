"""Reads a batch of source files: every row once, in the scan, and chosen rows again for later stages."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capprov.corpus.documents import Documents, RecordLayout, read_documents
from capprov.corpus.reserve import RESERVE_FILE, Reserve, ReserveReader, ReserveWriter
from capprov.corpus.sources import SourceFile
from capprov.corpus.writing import TableWriter, split_by
from capprov.files.hub import cannot_change
from capprov.files.opening import Digests
from capprov.files.records import BadRow, ReadPolicy
from capprov.messages import Advance, CapprovError, console, progress
from capprov.schemas.corpus import ID_SCAN, SKIPPED_ROWS

REMOVED = "[REMOVED]"
"""What Dolma3 has in place of a text that was taken down."""
_CHUNK_DOCUMENTS = 8192
_CHUNK_BYTES = 2**26


def rows_by_file(pieces: Iterable[pa.RecordBatch]) -> dict[str, np.ndarray]:
    """The sorted, distinct `source_row`s of each `source_file`."""
    found: dict[str, list[np.ndarray]] = {}
    for piece in pieces:
        for name, own in split_by(pa.table(piece.select(["source_row"])), piece["source_file"].cast(pa.string())):
            found.setdefault(name, []).append(own["source_row"].to_numpy())
    ordered = ((name, np.sort(np.concatenate(groups))) for name, groups in found.items())
    return {name: rows[np.diff(rows, prepend=-1) > 0] for name, rows in ordered}


@dataclass(frozen=True)
class Batch:
    """Source files, and how they are read."""

    files: Sequence[SourceFile]
    layout: RecordLayout
    digests: Digests
    max_line_bytes: int
    reserve: ReserveReader | None = None
    opened: set[str] = field(default_factory=set)
    """The files that `reread` has had to go to."""

    def read(
        self, file: SourceFile, on_bad_row: Callable[[BadRow], None], rows: np.ndarray | None = None
    ) -> Iterator[Documents]:
        """Reads a file, and refuses it if it has changed since it was listed. That also explains a failure."""
        try:
            yield from read_documents(file, self.layout, ReadPolicy(self.max_line_bytes, on_bad_row), rows)
        except CapprovError:
            self._require_unchanged(file)
            raise
        self._require_unchanged(file)

    def _require_unchanged(self, file: SourceFile) -> None:
        if not cannot_change(file.path) and self.digests.measure(file.path)[1] != file.digest:
            advice = "Run the study again, or materialize source_shards."
            raise CapprovError(f"{file.path} changed after it was listed. {advice}") from None

    def read_listed(self, title: str, listed: Iterable[pa.RecordBatch]) -> Iterator[Documents]:
        """Reads the rows that a table lists, with a progress bar. A packed row brings all of its documents."""
        rows = rows_by_file(listed)
        with progress(title, sum(map(len, rows.values())), "documents") as advance:
            for documents in self.reread(self.files, rows):
                yield documents
                advance(len(documents))

    def reread(self, files: Sequence[SourceFile], rows: Mapping[str, np.ndarray]) -> Iterator[Documents]:
        """Reads chosen rows, in chunks large enough to keep a model busy even if each file holds one document."""
        held: list[Documents] = []
        count = size = 0
        for documents in (one for file in files if file.name in rows for one in self._rows_of(file, rows[file.name])):
            held.append(documents)
            count, size = count + len(documents), size + documents.texts.nbytes
            if count >= _CHUNK_DOCUMENTS or size >= _CHUNK_BYTES:
                yield Documents.join(held)
                held, count, size = [], 0, 0
        if held:
            yield Documents.join(held)

    def _rows_of(self, file: SourceFile, rows: np.ndarray) -> Iterator[Documents]:
        def refuse_if_wanted(problem: BadRow) -> None:  # the scan has dealt with the others
            if rows.take(rows.searchsorted(problem.line), mode="clip") == problem.line:
                raise problem from None

        if self.reserve and self.reserve.has(file, rows):
            yield from self.reserve.read(file, rows)
            return
        if self.reserve and not self.opened:
            console.print(f"{file.name} is read again, for documents beyond corpus.reserve. So may others be.")
        self.opened.add(file.name)
        yield from self.read(file, refuse_if_wanted, rows)


def scan_files(batch: Batch, out: Path, skip_bad_rows: bool, reserve: Reserve | None, advance: Advance) -> Counter[str]:
    """Writes the tables `id_scan` and `skipped_rows` and any reserve, and returns their counts."""
    counts = Counter(files=len(batch.files), bad_rows=0, removed_texts=0, chats_and_token_records=0)
    unseen, first = list(batch.layout.text.optional), batch.files[0].name
    with (
        TableWriter(out / "id_scan.parquet", ID_SCAN, compression="lz4") as scanned,
        TableWriter(out / "skipped_rows.parquet", SKIPPED_ROWS) as skipped,
        ReserveWriter(out / RESERVE_FILE, reserve) if reserve else nullcontext() as kept,
    ):

        def skip(kind: str, rows: list[int], reason: str) -> None:
            counts[kind] += len(rows)
            skipped.write({"source_file": [file.name] * len(rows), "source_row": rows, "reason": [reason] * len(rows)})

        def on_bad_row(problem: BadRow) -> None:
            if not skip_bad_rows:
                raise CapprovError(f"{problem}. To list such rows and go on, set corpus.skip_bad_rows: true.") from None
            skip("bad_rows", [problem.line], problem.reason)

        for file in batch.files:
            for documents in batch.read(file, on_bad_row):
                if (gone := np.asarray(pc.equal(documents.texts, pa.scalar(REMOVED, pa.large_string())))).any():
                    skip("removed_texts", documents.rows[gone].tolist(), f"the text is {REMOVED}")
                    documents = documents.take(np.flatnonzero(~gone))
                unseen = [path for path in unseen if all(value is None for value in documents.values[path])]
                counts["chats_and_token_records"] += int(documents.structured.sum())
                scanned.write(documents.places() | {"text_hash": documents.text_hashes()})
                if kept:
                    kept.offer(documents)
            advance(file.size / 1e6)
    for path in unseen if scanned.rows else ():
        console.print(f"warning: corpus.fields names {path!r}, which no record has in the batch of {first}.")
    counts.update(rows=scanned.rows, reserved=kept.rows if kept else 0)
    return counts
