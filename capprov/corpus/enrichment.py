"""Sidecars: the labels and token count of each first copy."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capprov.corpus.documents import Documents, RecordLayout, reread_documents
from capprov.corpus.labels import NO_LABEL, Labeller, Labels, ModelLabeller
from capprov.corpus.rendering import Renderer
from capprov.corpus.reserve import ReserveReader
from capprov.corpus.sources import SourceFile, unchanged
from capprov.corpus.writing import TableWriter, streamed
from capprov.files.database import connect
from capprov.files.opening import Digests
from capprov.files.tokenized import Tokenized
from capprov.files.words import words_of
from capprov.messages import Advance, console
from capprov.models.batching import read_ahead
from capprov.models.tokens import LONG_TEXT_CHARS, whole_documents
from capprov.schemas.corpus import CORPUS_MANIFEST, ENRICHED_SIDECARS
from capprov.study.taxonomy import Taxonomy

TOKENS_PER_WORD = 1.35
SMALL_FILE_BYTES = 2**16
_CHUNK_DOCUMENTS = 8192
_CHUNK_BYTES = 2**26


def estimate_tokens(texts: list[str]) -> list[int]:
    return [round(TOKENS_PER_WORD * count_words(text)) for text in texts]


def estimate_tokens_in_any_script(texts: list[str]) -> list[int]:
    """A character of a script without spaces counts as a word. A long text is taken to go on as it starts."""
    heads = (words_of([text[:LONG_TEXT_CHARS]]).offsets[1] * max(len(text) / LONG_TEXT_CHARS, 1) for text in texts)
    return [round(TOKENS_PER_WORD * words) for words in heads]


def count_words(text: str) -> int:
    """Piece by piece, since a list of words takes ten times the memory of their text."""
    if len(text) <= LONG_TEXT_CHARS:
        return len(text.split())
    starts = range(0, len(text), LONG_TEXT_CHARS)
    cut_in_two = sum(not (text[start - 1].isspace() or text[start].isspace()) for start in starts[1:])
    return sum(len(text[start : start + LONG_TEXT_CHARS].split()) for start in starts) - cut_in_two


def count_tokens(tokenizer: Any, texts: list[str]) -> list[int]:
    """With the default special tokens, as scoring reads them."""
    return list(map(len, whole_documents(tokenizer, texts)))


def rows_by_file(pieces: Iterable[pa.RecordBatch]) -> dict[str, np.ndarray]:
    """The sorted, distinct `source_row`s of each `source_file`."""
    found: dict[str, list[np.ndarray]] = {}
    for piece in pieces:
        files = piece["source_file"].dictionary_encode()
        codes, rows = files.indices.to_numpy(), piece["source_row"].to_numpy()
        order = np.argsort(codes, kind="stable")
        present, starts = np.unique(codes[order], return_index=True)
        for code, group in zip(present.tolist(), np.split(rows[order], starts[1:]), strict=False):
            found.setdefault(files.dictionary[code].as_py(), []).append(group)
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

    def reread(self, files: Sequence[SourceFile], rows: Mapping[str, np.ndarray]) -> Iterator[Documents]:
        """Chosen rows, in chunks that are large enough to keep a model busy, even if each file holds one document."""
        held: list[Documents] = []
        count = size = 0
        for file in (file for file in files if file.name in rows):
            for documents in self._rows_of(file, rows[file.name]):
                held.append(documents)
                count, size = count + len(documents), size + documents.texts.nbytes
                if count >= _CHUNK_DOCUMENTS or size >= _CHUNK_BYTES:
                    yield Documents.join(held)
                    held, count, size = [], 0, 0
        if held:
            yield Documents.join(held)

    def _rows_of(self, file: SourceFile, rows: np.ndarray) -> Iterator[Documents]:
        if self.reserve and self.reserve.has(file, rows):
            yield from self.reserve.read(file, rows)
            return
        if self.reserve and not self.opened:
            console.print(f"{file.name} is read again, for documents beyond corpus.reserve. So may others be.")
        self.opened.add(file.name)
        with unchanged(file, self.digests):
            for documents in reread_documents(file, self.layout, self.max_line_bytes, rows):
                yield replace(documents, records=None)  # they would hold on to the whole block


def sidecar_groups(files: Sequence[SourceFile]) -> list[list[SourceFile]]:
    """Each file has its own sidecar, except that neighbours too small to be worth a Parquet file share one."""
    groups: list[list[SourceFile]] = []
    for file in files:
        if groups and max(file.size, groups[-1][-1].size) < SMALL_FILE_BYTES:
            groups[-1].append(file)
        else:
            groups.append([file])
    return groups


@dataclass(frozen=True)
class Enricher:
    taxonomy: Taxonomy
    topics: Labeller
    formats: Labeller
    count_tokens: Callable[[list[str]], Sequence[int]]
    renderer: Renderer

    def _token_counts(self, texts: list[str]) -> list[int]:
        counted = iter(self.count_tokens([text for text in texts if not isinstance(text, Tokenized)]))
        return [len(text.ids) if isinstance(text, Tokenized) else next(counted) for text in texts]

    def measure(self, documents: Documents) -> dict[str, Any]:
        """The columns of a sidecar that need no labels."""
        return {
            "doc_id": documents.ids,
            "token_count": self._token_counts(replace(self.renderer, marks_replies=False).texts(documents)),
            "text_hash": documents.text_hashes(),
            "source_file": [file.name for file in documents.files],
            "source_row": documents.rows,
        }

    def label(self, documents: Documents) -> dict[str, Any]:
        """The other columns."""
        if isinstance(self.topics, ModelLabeller) or isinstance(self.formats, ModelLabeller):
            documents = self.renderer.for_labels(documents)
        return label_columns(self.taxonomy, self.topics.label(documents), self.formats.label(documents))


def label_columns(taxonomy: Taxonomy, topics: Labels, formats: Labels) -> dict[str, Any]:
    no_topic, no_format = topics.positions == NO_LABEL, formats.positions == NO_LABEL
    bins = len(taxonomy.formats) * topics.positions + formats.positions + 1
    return {
        "topic": pa.array(taxonomy.topics.slugs).take(pa.array(topics.positions, mask=no_topic)),
        "format": pa.array(taxonomy.formats.slugs).take(pa.array(formats.positions, mask=no_format)),
        "bin_id": pa.array(bins, pa.int32(), mask=no_topic | no_format),
        "topic_confidence": topics.confidences,
        "format_confidence": formats.confidences,
        "topic_probabilities": topics.probabilities,
        "format_probabilities": formats.probabilities,
    }


def write_sidecars(batch: Batch, first_copies: Path, enricher: Enricher, out: Path, advance: Advance) -> dict[str, int]:
    """Writes numbered Parquet files under `out`, for the rows that the batch's dedup manifest lists.

    The next chunk is read and measured while this one is labelled.
    """
    with streamed(first_copies) as manifest:
        rows = rows_by_file(manifest.iter_batches(2**18, columns=["source_file", "source_row"]))
    counts = {"documents": 0, "unlabelled": 0}
    groups = {out / f"{number:06d}.parquet": group for number, group in enumerate(sidecar_groups(batch.files))}
    chunks = ((path, one, enricher.measure(one)) for path, group in groups.items() for one in batch.reread(group, rows))
    with closing(read_ahead(chunks)) as ready:
        for path, own in groupby(ready, key=lambda chunk: chunk[0]):
            with TableWriter(path, ENRICHED_SIDECARS) as writer:
                for _, documents, measures in own:
                    columns = measures | enricher.label(documents)
                    writer.write(columns)
                    counts["documents"] += len(documents)
                    counts["unlabelled"] += columns["bin_id"].null_count
                    advance(len(documents))
    for path in groups:
        if not path.exists():  # its files hold no first copy
            with TableWriter(path, ENRICHED_SIDECARS):
                pass
    return counts


_FOUND = ["topic", "format", "bin_id", "token_count"]
_BY_BATCH = f"""
CREATE TEMP TABLE found AS
SELECT number, doc_id, {", ".join(_FOUND)} FROM looked_at JOIN files USING (source_file) ORDER BY number
"""
Rows = Callable[[str, Path], Iterator[pa.RecordBatch]]


@contextmanager
def partly_labelled(slices: Sequence[Path], batches: Mapping[str, Sequence[SourceFile]], spill: Path) -> Iterator[Rows]:
    """Gives a function from a batch's key and its dedup manifest to its rows, with nulls for those not looked at."""
    numbers = {key: number for number, key in enumerate(batches)}
    files = [{"source_file": file.name, "number": numbers[key]} for key, own in batches.items() for file in own]
    with connect({"looked_at": slices}, spill) as db:
        db.register("files", pa.Table.from_pylist(files))
        db.execute(_BY_BATCH)

        def rows(key: str, first_copies: Path) -> Iterator[pa.RecordBatch]:
            found = db.sql("SELECT * FROM found WHERE number = ?", params=[numbers[key]]).to_arrow_table()
            with streamed(first_copies) as firsts:
                for piece in firsts.iter_batches(2**18):
                    own = found.select(_FOUND).take(pc.index_in(piece["doc_id"], found["doc_id"].combine_chunks()))
                    columns = [own[name] if name in _FOUND else piece[name] for name in CORPUS_MANIFEST.names]
                    yield from pa.table(columns, CORPUS_MANIFEST.names).cast(CORPUS_MANIFEST).to_batches()

        yield rows
