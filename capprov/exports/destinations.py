"""Refuses to write over a study's inputs, or among them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from capprov.corpus.listing import match_files, would_hold
from capprov.graph import Reader
from capprov.graph.graph import Graph
from capprov.messages import CapprovError
from capprov.stages.corpus.label_models import named_models
from capprov.stages.models import ModelPins, pinned_model


def require_apart_from_inputs(graph: Graph, paths: Sequence[Path]) -> None:
    """A path may not be an input, lie in an input's folder, or be one that an input's glob would match."""
    for what, pattern in _local_inputs(graph):
        clashes = [path for path in paths if would_hold(pattern, path)] or _behind_links(pattern, paths)
        if clashes:
            relation = "is" if os.path.isfile(pattern) else "lies in"
            raise CapprovError(f"{clashes[0]} {relation} {what} ({pattern}). Write it elsewhere.")


def require_new_folder(folder: Path, contents: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CapprovError(f"{folder} exists and is no empty folder. Name a new one for the {contents}.")


def _behind_links(pattern: str, paths: Sequence[Path]) -> list[Path]:
    """An input's folder may hold links to files and folders elsewhere."""
    try:
        files = match_files(pattern)[1]
    except CapprovError:
        return []
    folders = {os.path.dirname(file) for file in files} if os.path.isdir(pattern) else set()
    read = {Path(os.path.realpath(one)) for one in (*files, *folders)}
    return [path for path in paths if not read.isdisjoint([path.resolve(), *path.resolve().parents])]


def _local_inputs(graph: Graph) -> Iterator[tuple[str, str]]:
    study = graph.study
    models = [*study.model_names.values(), *(model for _, _, model in named_models(study.labels))]
    with suppress(CapprovError):  # an adapter's base is known once the study has looked at it
        pins = (pinned_model(Reader(graph, ModelPins), role) for role in ("documents", "queries"))
        models += [pin.base.name for pin in pins if pin.base]
    inputs: dict[str, Iterable[str | None]] = {
        "the study file": [str(graph.file or "")],
        "the study's corpus": study.corpus.paths,
        "the study's model": models,
        "the study that the report is compared with": [study.report.compare_with],
        "the store's results": [str(graph.store.root / "outputs")],
    }
    for name, own in study.query_sets.items():
        inputs[f"the benchmark {name}"] = [own.path, own.shots_path, own.dataset]
    for what, patterns in inputs.items():
        paths = (pattern.removeprefix("file://") for pattern in patterns if pattern)
        yield from ((what, path) for path in paths if os.path.isabs(path))
