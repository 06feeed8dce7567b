"""The one way from the corpus to training data. Records are read whole, and none with a test item gets through."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import StringIO
from itertools import groupby
from typing import Any

import pyarrow as pa

from capprov.corpus.documents import WHOLE_RECORD
from capprov.corpus.scan import rows_by_file
from capprov.evaluation.contamination import QueryFinder
from capprov.files.records.fields import unpacked
from capprov.files.writing import CsvWriter
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, console, first_few, progress
from capprov.messages.secrets import masked
from capprov.operations.inputs import look, quiet_unless_slow, read_only
from capprov.schemas.corpus import Record
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.scan import SourceBatch
from capprov.stages.corpus.sources import BATCHES, SourceShards
from capprov.stages.evaluation.contamination import SoughtItems, UndrawnItems
from capprov.stages.evaluation.items import BenchmarkItems
from capprov.store.ledger import slug

_LEFT_OUT_COLUMNS = ["doc_id", "source_file", "source_row", "benchmark", "query_id"]


def _strings(value: Any) -> Iterator[str]:
    """All text in it, also in bytes and in JSON that is kept as a string."""
    value = unpacked(value.decode(errors="replace") if isinstance(value, bytes) else value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict) or (isinstance(value, list | tuple) and value and type(value[0]) is not int):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _strings(child)


def current_finder(pipeline: Pipeline) -> QueryFinder:
    """For the study's test items. It refuses if their files have changed, since new items would not be found."""
    for name in (name for name in (BenchmarkItems.name, UndrawnItems.name) if name in pipeline.stages):
        for key in pipeline.keys(name):
            seen, change = pipeline.find(name, key) or pipeline.build(name, key).output, None
            with quiet_unless_slow(), suppress(CapprovError):  # if they cannot be read now, the stored ones hold
                change = look(read_only(pipeline), name, key, seen).change
            if change:
                raise CapprovError(f"the test items have changed since the study ran ({seen}: {change}). Run it again.")
    return SoughtItems(pipeline).finder()


class CleanRecords:
    """Reads records from the corpus's files, and remembers those that it had to leave out."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._finder = pipeline, current_finder(pipeline)
        self._renderer = Rendering(pipeline).renderer()
        self._left_out: list[tuple[str, str, int, str, str]] = []

    def read(self, places: pa.Table, batches: Sequence[str] = ()) -> Iterator[dict[int, Record]]:
        """Chunks of records, by their position in `places`, which has `source_file` and `source_row`.

        They are looked for in the given `batches`, or else in all.
        """
        keys = zip(places["source_file"].to_pylist(), places["source_row"].to_pylist(), strict=True)
        positions, rows = {key: at for at, key in enumerate(keys)}, rows_by_file(places.to_batches())
        with progress("Reading documents", len(places), "records") as advance:
            for key in batches or BATCHES.keys(Reader(self._pipeline, SourceShards)):
                batch = SourceBatch(self._pipeline, key).open((WHOLE_RECORD,))
                for found in batch.reread(batch.files, rows):
                    texts, plain = self._renderer.texts(found), self._renderer.for_labels(found).texts.to_pylist()
                    chunk, where = {}, list(zip((file.name for file in found.files), found.rows.tolist(), strict=True))
                    for place, members in groupby(range(len(found)), where.__getitem__):
                        own = list(members)
                        record = Record(found.values[WHOLE_RECORD][own[0]], [texts[at] for at in own])
                        if self._is_clean(found.ids[own[0]].as_py(), place, record, [plain[at] for at in own]):
                            chunk[positions[place]] = record
                        advance(1)
                    yield chunk

    def _is_clean(self, doc_id: str, place: tuple[str, int], record: Record, plain: list[str]) -> bool:
        """Every field is searched, since every field is written."""
        matches = self._finder.find("\n".join(dict.fromkeys([*plain, *_strings(record.fields)])))
        self._left_out += [(masked(doc_id), *place, match.benchmark, match.query_id) for match in matches]
        return not matches

    def report(self, name: str) -> None:
        """Says what was left out, and lists it in the store under the name of what was written."""
        if count := self._finder.too_short:
            console.print(f"warning: {count:,} test items have too few words to be told from other text.")
        if not self._left_out:
            return
        by_benchmark = Counter(benchmark for *_, benchmark in {row[1:4] for row in self._left_out}).most_common()
        console.print(
            f"Records left out, since they hold a test item: {len({row[1:3] for row in self._left_out}):,} "
            f"({first_few([f'{count:,} of {benchmark}' for benchmark, count in by_benchmark])})."
        )
        store, listing = self._pipeline.store, f"reports/{slug(self._pipeline.study.name)}/left_out_{slug(name)}.csv"
        CsvWriter(text := StringIO(), _LEFT_OUT_COLUMNS).add(sorted(self._left_out))
        with suppress(OSError, CapprovError):  # the reader may have no right to write
            store.files.write(listing, text.getvalue().encode())
            console.print(f"{store.files.url}/{listing} lists them.")
