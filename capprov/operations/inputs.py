"""A new look at the corpus files, benchmarks and models that leaves the store as it is."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.corpus.listing import match_files
from capprov.graph.graph import Graph
from capprov.messages import CapprovError, console, first_few
from capprov.store import Output, Store, fingerprint
from capprov.store.revisions import moved_pins

MOST_CHANGES = 3
_QUIET_SECONDS = 5
_TAGS = ("size", "ETag", "etag", "mtime", "created", "updated")


@dataclass(frozen=True)
class Look:
    seen: Output
    """The address of what is there now. The store may lack it."""
    change: str | None
    """How that differs from the earlier output."""


def read_only(graph: Graph) -> Graph:
    store = Store(graph.store.files.url, read_only=True)
    view = Graph(graph.study, store, graph.known_stages, graph.file, graph.refusal)
    view.runs_checks = graph.runs_checks
    return view


def look(view: Graph, name: str, key: str, earlier: Output | None = None) -> Look:
    """Runs an observing stage of a `read_only` graph."""
    with TemporaryDirectory() as folder:
        seen, _ = view.observe_into(name, key, Path(folder))
        if earlier is None or earlier.fingerprint == seen.fingerprint:
            return Look(seen, None)
        for place, (table, schema) in enumerate(view.stage(name).tables.items()):
            if change := _changed_rows(earlier, Path(folder), table, schema):
                return Look(seen, f"in {table}, {change}" if place else change)
        return Look(seen, "its inputs or their settings changed, or an earlier capprov read them differently")


def observed(graph: Graph, names: list[str]) -> Iterator[Output]:
    """The current outputs of the observing stages among these, as far as they have run."""
    for name in names:
        for key in graph.keys(name) if graph.stage(name).observes else ():
            with suppress(CapprovError):
                yield graph.output(name, key)


def named_paths(graph: Graph, name: str, key: str) -> list[str]:
    """The paths and URLs that an observing stage looks at. A loaded study holds no relative path."""

    def within(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield from [value] if os.path.isabs(value) or "://" in value else []
        elif isinstance(value, Iterable):  # a section of the study gives pairs of key and value
            for child in value.values() if isinstance(value, dict) else value:
                yield from within(child)

    return list(dict.fromkeys(within(graph.stage(name)(graph, key).recipe())))


def inputs_stamp(graph: Graph) -> str:
    """Changes when a file of the corpus, a benchmark or a model does, or a pin is moved. It only lists folders, and
    asks neither the Hub nor a web server, so a sensor can afford it."""
    paths = set[str]()
    for name in (name for name, stage in graph.stages.items() if stage.observes):
        with suppress(CapprovError):  # it looks at what another stage has yet to see
            paths.update(path for key in graph.keys(name) for path in named_paths(graph, name, key))
    # A benchmark's own wording may look like the root folder or a web address.
    listed = (path for path in paths if path.strip("/") and not re.search(r"(hf|https?)://", path))
    return fingerprint([moved_pins(graph.store), {path: dict(_stamps(path)) for path in listed}])


def _stamps(pattern: str) -> Iterator[tuple[str, list[str]]]:
    with suppress(CapprovError):
        folder, files = match_files(pattern)
        for path, info in files.items():
            with suppress(OSError):
                if "/." not in path.removeprefix(folder or path):  # such as an editor's swap file
                    stat = None if info else os.stat(path)
                    values = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] if stat else map(info.get, _TAGS)
                    yield path, list(map(str, values))


@contextmanager
def quiet_unless_slow() -> Iterator[None]:
    """Hides the messages of a new look at the inputs, which a run has already printed, unless it takes long."""
    before, console.quiet = console.quiet, True
    timer = Timer(_QUIET_SECONDS, setattr, [console, "quiet", before])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        console.quiet = before


def _changed_rows(earlier: Output, folder: Path, table: str, schema: pa.Schema) -> str:
    """Names the files, items or models that differ from when the stage last looked."""
    try:
        old, new = earlier.table(table).to_pylist(), pq.read_table(folder / f"{table}.parquet").to_pylist()
    except (CapprovError, OSError, ValueError):
        return ""
    # The first text column that tells the rows apart names them. A release's table may lack one.
    columns = [column for column in schema if not old or column.name in old[0]]
    columns = [column for column in columns if column.name != "batch"]  # a new file renames its neighbours' batch
    texts = [column.name for column in columns if pa.types.is_string(column.type)]
    label = max(texts or schema.names, key=lambda name: len({row[name] for row in old + new}) >= len(new))
    before, after = ({str(row[label]): [row[one.name] for one in columns] for row in rows} for rows in (old, new))
    kinds = {
        "added": [name for name in after if name not in before],
        "removed": [name for name in before if name not in after],
        "changed": [name for name in after if name in before and after[name] != before[name]],
    }
    return "; ".join(f"{label} {first_few(names, MOST_CHANGES)} {kind}" for kind, names in kinds.items() if names)
