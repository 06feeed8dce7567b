"""Gives each first copy its labels and token count. The tables that hold them are called sidecars."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus.documents import Documents
from capprov.corpus.labels import NO_LABEL, Labeller, Labels, ModelLabeller
from capprov.corpus.rendering import Renderer
from capprov.corpus.scan import Batch, rows_by_file
from capprov.corpus.sources import SourceFile
from capprov.corpus.writing import TableWriter, pieces_of
from capprov.files.database import connect
from capprov.files.tokenized import Tokenized
from capprov.files.words import words_of
from capprov.messages import Advance
from capprov.models.batching import read_ahead
from capprov.models.tokens import LONG_TEXT_CHARS, whole_documents
from capprov.schemas.corpus import CORPUS_MANIFEST, ENRICHED_SIDECARS
from capprov.study.taxonomy import Taxonomy

TOKENS_PER_WORD = 1.35
SMALL_FILE_BYTES = 2**16


def estimate_tokens(texts: list[str]) -> list[int]:
    return [round(TOKENS_PER_WORD * count_words(text)) for text in texts]


def estimate_tokens_in_any_script(texts: list[str]) -> list[int]:
    """A character of a script without spaces counts as a word. A long text is taken to go on as it starts."""
    heads = (words_of([text[:LONG_TEXT_CHARS]]).offsets[1] * max(len(text) / LONG_TEXT_CHARS, 1) for text in texts)
    return [round(TOKENS_PER_WORD * words) for words in heads]


def count_words(text: str) -> int:
    """A long text is not split, since a list of words takes ten times the memory of their text."""
    return len(text.split()) if len(text) <= LONG_TEXT_CHARS else sum(1 for _ in re.finditer(r"\S+", text))


def count_tokens(tokenizer: Any, texts: list[str]) -> list[int]:
    """With the default special tokens, as scoring reads them."""
    return list(map(len, whole_documents(tokenizer, texts)))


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

    @property
    def unknown_labels(self) -> int:
        """How many labels it has passed over under `labels.skip_unknown`."""
        return sum(getattr(one, "unknown_count", 0) for one in (self.topics, self.formats))

    def measure(self, documents: Documents) -> dict[str, Any]:
        """The columns of a sidecar that need no labels."""
        texts = replace(self.renderer, marks_replies=False).texts(documents)
        counted = iter(self.count_tokens([text for text in texts if not isinstance(text, Tokenized)]))
        counts = [len(text.ids) if isinstance(text, Tokenized) else next(counted) for text in texts]
        return documents.places() | {"token_count": counts, "text_hash": documents.text_hashes()}

    def label(self, documents: Documents) -> dict[str, Any]:
        """The columns of a sidecar that hold its labels."""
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


def write_sidecars(batch: Batch, first_copies: Path, enricher: Enricher, out: Path, advance: Advance) -> Counter[str]:
    """Writes numbered Parquet files under `out`, for the rows that the batch's dedup manifest lists.

    The next chunk is read and measured while this one is labelled.
    """
    rows = rows_by_file(pieces_of(first_copies, ["source_file", "source_row"]))
    counts = Counter(documents=0, unlabelled=0)
    groups = {out / f"{number:06d}.parquet": group for number, group in enumerate(sidecar_groups(batch.files))}
    out.mkdir()
    for path in (path for path, group in groups.items() if not any(file.name in rows for file in group)):
        pq.write_table(ENRICHED_SIDECARS.empty_table(), path)
    chunks = ((path, one, enricher.measure(one)) for path, group in groups.items() for one in batch.reread(group, rows))
    with closing(read_ahead(chunks)) as ready:
        for path, own in groupby(ready, key=lambda chunk: chunk[0]):
            with TableWriter(path, ENRICHED_SIDECARS) as writer:
                for _, documents, measures in own:
                    writer.write(columns := measures | enricher.label(documents))
                    counts.update(documents=len(documents), unlabelled=columns["bin_id"].null_count)
                    advance(len(documents))
    return counts


_FOUND = ["topic", "format", "bin_id", "token_count"]
_BY_BATCH = f"""
CREATE TEMP TABLE found AS
SELECT number, doc_id, {", ".join(_FOUND)} FROM looked_at JOIN files USING (source_file) ORDER BY number
"""


def partly_labelled(
    slices: Sequence[Path], batches: Mapping[Path, Sequence[SourceFile]], spill: Path
) -> Iterator[Iterator[pa.RecordBatch]]:
    """Yields each batch's rows of `corpus_manifest`, with nulls for the documents that no slice looked at.

    `batches` has each batch's files under the path of its dedup manifest.
    """

    def joined(firsts: pa.RecordBatch, found: pa.Table) -> pa.Table:
        own = found.select(_FOUND).take(pc.index_in(firsts["doc_id"], found["doc_id"].combine_chunks()))
        columns = {name: own[name] if name in _FOUND else firsts[name] for name in CORPUS_MANIFEST.names}
        return pa.table(columns).cast(CORPUS_MANIFEST)

    files = [{"source_file": file.name, "number": at} for at, own in enumerate(batches.values()) for file in own]
    with connect({"looked_at": slices}, spill) as db:
        db.register("files", pa.Table.from_pylist(files)).execute(_BY_BATCH)
        for number, first_copies in enumerate(batches):
            found = db.sql("SELECT * FROM found WHERE number = ?", params=[number]).to_arrow_table()
            yield (piece for firsts in pieces_of(first_copies) for piece in joined(firsts, found).to_batches())
