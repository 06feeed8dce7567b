"""Labels documents in priority order until the bins are full.

A document is passed over only if every bin that it could be in is already full of documents that come before it. So
no document that labelling everything would draw stays without its labels.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capprov.corpus.documents import Documents
from capprov.corpus.enrichment import Enricher, label_columns
from capprov.corpus.labels import NO_LABEL, Labels, ModelLabeller
from capprov.corpus.reserve import within
from capprov.corpus.sampling import Quotas
from capprov.corpus.writing import TableWriter
from capprov.messages import Advance
from capprov.schemas import read_columns
from capprov.schemas.corpus import ENRICHED_SIDECARS, LABEL_SLICES
from capprov.study.corpus import AxisName
from capprov.study.draws import priorities
from capprov.study.taxonomy import Taxonomy

MAX_DOCS = 20_000_000
SLICE_DOCS = 2**20
_LEAST_STEP, _MOST_STEP, _STEP_BYTES = 32, 8192, 2**26
_CANDIDATES = pa.schema([*ENRICHED_SIDECARS, ("priority", pa.uint64()), ("url", pa.string()), ("text", "large_string")])


@dataclass(frozen=True)
class Reach:
    """How far the search for documents of rare bins may go."""

    documents: int
    share: float
    """The share of the range of priorities in which about that many documents lie."""


def reach(max_docs: int | None, reserve_share: float, documents: int) -> Reach:
    """Without a stated cap it ends within the reserve, so that no file is read again."""
    most = min(max_docs or MAX_DOCS, documents)
    if max_docs is None and reserve_share < most / documents:
        return Reach(math.ceil(reserve_share * documents), reserve_share)
    return Reach(most, most / documents)


def slice_count(documents: int) -> int:
    """Slices are equal ranges of priority. Their number is a power of two, so more files seldom move their edges."""
    return 1 << ((documents - 1) // SLICE_DOCS).bit_length()


def slice_numbers(order: np.ndarray, slices: int) -> np.ndarray:
    """The slice in which each priority lies."""
    return (order >> np.uint64(32)) * np.uint64(slices) >> np.uint64(32)


def candidates(
    chunks: Iterable[Documents], enricher: Enricher, seed: int, share: float, url_paths: Sequence[str] | None
) -> Iterator[pa.Table]:
    """Measures the documents in the first `share` of the priorities, and reads the labels that need no model.

    Their texts and URLs are kept for a model, unless `url_paths` is None.
    """
    for read in chunks:  # a packed row also brings documents of a later priority
        order = priorities(read.ids, str(seed))
        documents = read.take(kept := np.flatnonzero(within(order, share)))
        columns = enricher.measure(documents) | enricher.label(documents) | {"priority": order[kept]}
        if url_paths is None:
            columns |= dict.fromkeys(("url", "text"), [None] * len(documents))
        else:
            columns |= {"url": documents.urls(url_paths), "text": enricher.renderer.for_labels(documents).texts}
        yield pa.table(columns, schema=_CANDIDATES)


def rounds(slices: int) -> Iterator[range]:
    """The slices of a round are labelled side by side. Each round adds half, which bounds the work done in vain."""
    start = 0
    while start < slices:
        yield (own := range(start, min(max(math.ceil(1.5 * start), 1), slices)))
        start = own.stop


def first_axis(by_model: Sequence[AxisName]) -> AxisName:
    """The one that every document is given, and that rules out the other. One that needs no model, if there is one."""
    return "format" if list(by_model) == ["topic"] else "topic"


def _steps(files: Sequence[Path], spool: IO[bytes], before: int, cap: int) -> Iterator[tuple[pa.Table, list[str]]]:
    """Yields a slice's candidates in priority order, with their texts, which wait on disk in `spool`.

    Each step is an eighth of all that came before, so the bins are seen to be full soon after they are.
    """
    tables, sizes = [_CANDIDATES.empty_table().drop_columns("text")], [0]
    for piece in (read_columns(path, None) for path in files):
        sizes += map(spool.write, piece["text"].fill_null("").cast(pa.large_binary()).to_pylist())
        tables.append(piece.drop_columns("text"))
    rows, ends, done = pa.concat_tables(tables).combine_chunks(), np.cumsum(sizes), before
    order = pc.sort_indices(rows, [("priority", "ascending"), ("doc_id", "ascending")]).to_numpy().astype(int)

    def text(position: int) -> str:
        spool.seek(ends[position])
        return spool.read(sizes[position + 1]).decode()

    while len(step := order[done - before :][: min(max(done // 8, _LEAST_STEP), _MOST_STEP, max(cap - done, 0))]):
        step = step[: np.searchsorted(np.cumsum(ends[step + 1] - ends[step]), _STEP_BYTES) + 1]
        yield rows.take(step), list(map(text, step))
        done += len(step)


@dataclass
class Hunt:
    """Labels one slice after what earlier slices have put into the bins."""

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
            for rows, texts in _steps(files, spool, before, cap):
                if not self._open_bins().any():
                    break
                writer.write(columns := self._label(rows.to_batches()[0], texts))
                ruled_out += int(columns["ruled_out"].sum())
                advance(len(rows))
        return {"looked_at": writer.rows, "ruled_out": ruled_out}

    def _open_bins(self) -> np.ndarray:
        return (self.fill < self.quotas.amounts).reshape(len(self.taxonomy.topics), len(self.taxonomy.formats))

    def _label(self, rows: pa.RecordBatch, texts: list[str]) -> dict[str, Any]:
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

    def _axis(self, name: AxisName, rows: pa.RecordBatch, texts: list[str], wanted: np.ndarray) -> Labels:
        """The labels that the candidates came with, or a model's for the wanted ones."""
        if name not in self.models or not wanted.any():
            slugs = pa.array((self.taxonomy.topics if name == "topic" else self.taxonomy.formats).slugs)
            positions = pc.index_in(rows[name], slugs).fill_null(NO_LABEL).to_numpy()
            return Labels(positions, rows[f"{name}_confidence"], rows[f"{name}_probabilities"])
        found = self.models[name].label_texts(list(compress(texts, wanted)), rows["url"].filter(wanted).to_pylist())
        positions, back = np.full(len(rows), NO_LABEL, np.int32), pa.array(np.cumsum(wanted) - 1, mask=~wanted)
        positions[wanted] = found.positions
        return Labels(positions, found.confidences.take(back), found.probabilities.take(back))
