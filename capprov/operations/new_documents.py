"""Scores documents that are not in the corpus, and sums up each data set."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from capprov.analysis.distributions import Percentiles, SetScores, mean_with_interval
from capprov.corpus.contents import TextFields
from capprov.corpus.documents import RecordLayout, documents_in, read_documents
from capprov.corpus.layouts import known_layout
from capprov.corpus.listing import FoundFile, list_corpus
from capprov.corpus.sources import SourceFile
from capprov.files.records import BadRow, ReadPolicy, field, file_kind, read_records
from capprov.files.records.in_memory import names_a_file, records_in
from capprov.files.tokenized import with_ids
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, console, progress
from capprov.schemas import Row
from capprov.schemas.requests import DATA_SETS, NEW_SCORES
from capprov.stages.attribution.texts import TextScoring
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.scan import SourceBatch

CHUNK = 2048
"""Documents whose scores are stored together."""
_SHAPE_RECORDS = 100
_PATTERN = re.compile(r"[!-~]+|[^\n.?!]*/\S*")
"""One word in ASCII, or words that end in a path."""
_MOST_CHARS_PER_TOKEN = 256
"""Only so much of a text is held, so that a chunk of books fits in memory."""


class Pattern(str):
    """A file, folder, glob or URL, which is never taken for a text."""


@dataclass(frozen=True)
class _InMemory:
    records: list[dict[str, Any]]
    path: str = "documents"


_Source = FoundFile | _InMemory


def data_sets_of(pipeline: Pipeline, given: Any, text_field: str | None) -> dict[str, Sequence[_Source]]:
    """By name. A string alone is always a pattern, and so are those of a list unless they read as texts."""
    entries = [given] if isinstance(given, str | Path) else list(given) if isinstance(given, Iterator) else given
    if isinstance(given, str | Path) or (isinstance(entries, list | tuple | set) and _are_patterns(entries)):
        return {str(pattern): _files(pipeline, str(pattern), text_field) for pattern in entries}
    return {_InMemory.path: [_InMemory(records_in(entries, _InMemory.path))]}


def _are_patterns(entries: Collection[Any]) -> bool:
    """Strings are texts only if most are unlike a path, so that a mistyped name gets an error and no score."""

    def is_path(entry: str | Path) -> bool:
        return isinstance(entry, Path | Pattern) or names_a_file(entry) or bool(_PATTERN.fullmatch(entry))

    return all(isinstance(one, str | Path) for one in entries) and 0 < len(entries) <= 2 * sum(map(is_path, entries))


def _files(pipeline: Pipeline, pattern: str, text_field: str | None) -> list[FoundFile]:
    corpus = pipeline.study.corpus
    path = pattern if "://" in pattern else os.path.abspath(os.path.expanduser(pattern))
    try:
        listing = list_corpus([path], text_field or corpus.fields.text, corpus.encoding)
    except CapprovError as error:
        raise CapprovError(str(error).removeprefix("corpus.paths: ")) from None
    for name, reason in islice(listing.skipped.items(), 1):
        console.print(f"Not read, in {pattern}: {name} ({reason}), of {len(listing.skipped):,} such files.")
    return listing.files


def score_data_sets(
    pipeline: Pipeline,
    data_sets: Mapping[str, Sequence[_Source]],
    write: Callable[[pa.Table], None],
    text_field: str | None = None,
    id_field: str | None = None,
) -> pa.Table:
    """Gives `write` rows of `NEW_SCORES` as they come, and returns those of `DATA_SETS`."""
    scoring, names, corpus = TextScoring(pipeline), sorted(pipeline.study.benchmarks), pipeline.study.corpus
    percentiles = {name: Percentiles(pipeline.table_files("document_scores"), name) for name in names}
    summary, first = list[Row](), dict[str, SetScores]()
    for pattern, files in data_sets.items():
        sums, read = {name: SetScores(np.zeros(1)) for name in names}, 0
        text = _text_fields(pipeline, pattern, files, text_field)
        layout = RecordLayout(id_field or corpus.fields.id, text, not id_field, encoding=corpus.encoding)
        documents = _documents(pipeline, files, layout)
        with progress(f"Scoring {pattern}", None, "documents") as advance:
            while chunk := list(islice(documents, CHUNK)):
                ids, texts, paths, lines = map(list, zip(*chunk, strict=True))
                found = scoring.score(names, [f"{path}:{line}" for *_, path, line in chunk], texts)
                for at, name in enumerate(names):
                    scores, short = found[str(at)], found["tokens"] == 0
                    ranks = percentiles[name](means := scores[:, 0].mean(1))
                    sums[name].add(scores[~short], ranks[~short])
                    columns = [ids, [name] * len(chunk), pa.array(means, mask=short), pa.array(ranks, mask=short)]
                    write(pa.table([*columns, found["tokens"], paths, lines], schema=NEW_SCORES))
                read += len(chunk)
                advance(len(chunk))
        if not read:
            raise CapprovError(f"{pattern} holds no document")
        summary += [_summed_up(pattern, name, read, sums[name], first.get(name)) for name in names]
        first = first or sums
    return pa.Table.from_pylist(summary, DATA_SETS)


def _text_fields(pipeline: Pipeline, pattern: str, files: Sequence[_Source], named: str | None) -> TextFields:
    """The corpus's fields, unless a data set has none of them and is in another known layout."""
    corpus, own = pipeline.study.corpus, SourceBatch(pipeline).layout().text
    if named and named != own.text:
        return replace(own, text=named, prompt=(), system=None)
    policy = ReadPolicy(corpus.max_line_mb * 2**20, lambda _: None, corpus.encoding)

    def records_of(source: _Source) -> Iterator[dict[str, Any]]:
        if isinstance(source, _InMemory):
            yield from source.records
        elif file_kind(source.path) != "text":
            yield from (record for _, record in read_records(source.path, policy, own.text))

    records = list(islice(chain.from_iterable(map(records_of, files)), _SHAPE_RECORDS))

    def have(*paths: str) -> bool:
        return any(field(record, path) is not None for record in records for path in paths)

    if not records or (have(own.text) and (not own.prompt or have(*own.prompt))):
        return own
    if named:
        return replace(own, text=named, prompt=(), system=None)
    found = known_layout(records)
    if not found or (found.may_be_plain and found.text != "text" and isinstance(field(records[0], found.text), str)):
        return own  # another name for a plain text would be a guess, so the error asks for it
    console.print(f"{pattern} is read from its own fields ({found.named}).")
    return replace(found, chat_template=own.chat_template, as_trained=own.as_trained)


def _documents(pipeline: Pipeline, files: Sequence[_Source], layout: RecordLayout) -> Iterator[tuple[Any, ...]]:
    """Yields each one's id, its text cut to its window, its file and its line."""
    corpus, reader, renderer = pipeline.study.corpus, TextScoring(pipeline).reader(), Rendering(pipeline).renderer()

    def on_bad_row(problem: BadRow) -> None:
        message = str(problem).replace("corpus.fields.text", "--text-field").partition(". Name the id's")[0]
        if not corpus.skip_bad_rows:
            raise CapprovError(f"{message}. To leave out such rows, set corpus.skip_bad_rows: true.") from None
        console.print(f"warning: skipped {message}")

    for file in files:
        policy = ReadPolicy(corpus.max_line_mb * 2**20, on_bad_row)
        if isinstance(file, _InMemory):
            pieces = documents_in(file.path, file.records, layout, policy)
        else:
            pieces = read_documents(SourceFile(file.name, file.path, 0, ""), layout, policy)
        for found in pieces:
            doc_ids, texts = found.ids.to_pylist(), renderer.texts(found)
            if reader.seed is None and not found.structured.any():
                texts = [text[: _MOST_CHARS_PER_TOKEN * reader.max_tokens] for text in texts]
            else:
                texts = [with_ids("", one.ids, one.labels) for one in reader.examples(doc_ids, texts)]
            for doc_id, text, line in zip(doc_ids, texts, found.rows, strict=True):
                yield doc_id, text, file.path, int(line)


def _summed_up(pattern: str, name: str, read: int, own: SetScores, first: SetScores | None) -> Row:
    row = {"data_set": pattern, "benchmark": name, "documents": own.count, "too_short": read - own.count}
    row |= dict(zip(("mean_score", "low", "high"), mean_with_interval(own), strict=True))
    if first:
        row |= dict(zip(("lead", "lead_low", "lead_high"), mean_with_interval(own, first), strict=True))
    return row | {"mean_percentile": own.percentiles / own.count if own.count else None}
