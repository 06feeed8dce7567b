"""Says so when stored results are of older inputs, and names what changed."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from weakref import WeakSet

from capprov.graph.graph import Graph
from capprov.messages import CapprovError, NotBuilt, console, describe_error, first_few, raise_if_interrupted
from capprov.messages.advice import on_this_study
from capprov.operations.inputs import MOST_CHANGES, look, named_paths, observed, quiet_unless_slow, read_only
from capprov.operations.status import why_missing
from capprov.stages import study_on

_being_read: WeakSet[Graph] = WeakSet()


@contextmanager
def reading(graph: Graph, stages: Iterable[str] | None = None) -> Iterator[None]:
    """Wraps one request for the results of these stages, or of all, and warns once if their inputs have changed."""
    if graph in _being_read:
        yield
        return
    for warning in _warnings(graph, list(graph.stages if stages is None else stages)):
        console.print(on_this_study(f"warning: {warning}", graph.file, graph.store.files.url))
    _being_read.add(graph)
    try:
        yield
    except NotBuilt as error:
        error.args = (f"{error}{why_missing(graph, error.stage)}",)
        raise
    finally:
        _being_read.discard(graph)
    with suppress(OSError, CapprovError):  # the reader may have no right to write
        if graph.store.is_used:
            graph.ledger.register()


def _warnings(graph: Graph, stages: list[str]) -> Iterator[str]:
    if not stages or os.environ.get("CAPPROV_CHECK_INPUTS") == "0":
        return
    if edit := _edit_of_the_file(graph):
        yield f"{graph.file} {edit} since it was opened, and these results are of the study as it was. Open it again."
    needed = {name for stage in stages for name in graph.order(stage)}
    names = [name for name in graph.stages if name in needed]
    view = read_only(graph)
    earlier = list(observed(view, names))
    if [one.fingerprint for one in earlier] != [one.fingerprint for one in observed(graph, names)]:
        graph.refresh()  # another process has run the study since
    changes, unchecked = [], []
    with quiet_unless_slow():
        for output in earlier:
            named = named_paths(view, output.stage, output.key or "")
            paths = [path for path in named if os.path.isabs(path) or path.startswith("file://")]
            what = f"{output} ({first_few(paths, MOST_CHANGES)})" if paths else output
            compare = partial(look, view, output.stage, output.key or "", output)
            try:
                # A server is asked once for each opened study: its listing can take minutes.
                change = (compare() if paths else graph.cached(("look", str(output)), compare)).change
            except Exception as error:  # a stored result stays readable, whatever became of its inputs
                raise_if_interrupted(error)
                unchecked.append(f"\n  {what}: {describe_error(error)}")
            else:
                changes += [f"\n  {what}: {change}"] if change else []
    if changes:
        yield f"these results are of older inputs, and `capprov run` renews them. What changed:{''.join(changes)}"
    if unchecked:
        yield f"these results may be of older inputs, since some cannot be read now:{''.join(unchecked)}"


def _edit_of_the_file(graph: Graph) -> str | None:
    """How the study file has changed since it was opened, as it may have under a running notebook."""
    if not graph.file or not graph.file.is_file():
        return None
    try:
        now = study_on(graph.store, graph.file).study
    except CapprovError:
        return "has changed"
    sections = [section for section, settings in now if settings != getattr(graph.study, section)]
    return f"has changed under {first_few(sections)}" if sections else None
