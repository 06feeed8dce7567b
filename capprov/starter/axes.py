"""The axes of a first study, where its user names them: values of a field, folders, or clusters."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from capprov.corpus.layouts import Record, leaves
from capprov.corpus.survey import MOST_LABELLED, MOST_OWN_LABELS, commonest_labels, label_counts
from capprov.files.records import field
from capprov.messages import CapprovError, console, first_few, suggest
from capprov.study.corpus import EMBEDDING_MODEL

_CLUSTERED = 2000
_LEAST_COVERED = 0.5
_FEW_TO_LABEL = 10_000


@dataclass(frozen=True)
class Region:
    source: Any
    """The value of the axis's key under `labels`."""
    labels: Sequence[Any]
    cut: bool = False
    """Whether rarer values were left out."""


def chosen_regions(
    records: list[Record], files: list[str], texts: Iterable[str], group_by: Sequence[str], clusters: int | None
) -> dict[str, Any]:
    """Values of the keys under `labels`. Clusters come first, as the topics."""
    if len(set(group_by)) < len(group_by) or len(group_by) + bool(clusters) > 2:
        raise CapprovError("a map has at most two axes: give --group-by for two fields, or for one beside --clusters")
    regions = [_grouped(records, files, path) for path in group_by]
    if clusters:
        regions.insert(0, _clustered(texts, clusters))
    axes = dict(zip(("topic", "format"), regions, strict=False))
    keys = {f"labels.{axis}": region.source for axis, region in axes.items()}
    keys |= {"labels.skip_unknown": True} if any(region.cut for region in regions) else {}
    if clusters and len(records) > _FEW_TO_LABEL:  # a small corpus's own clusters are worth having for every document
        keys |= {"labels.scope": "sample", "labels.max_docs": MOST_LABELLED}
    return keys | {"labels.taxonomy": {f"{axis}s": region.labels for axis, region in axes.items()}}


def _grouped(records: list[Record], files: list[str], path: str) -> Region:
    source: Any = path
    try:
        counts = label_counts((field(record, path) for record in records), path)
    except ValueError as error:
        raise CapprovError(f"--group-by: {error}. Name a field that has one.") from None
    if not counts and path == "folder":
        source, counts = {"source": "folder"}, _folders(files)
    elif not counts:
        known = dict.fromkeys(name for record in records[:1000] for name, _ in leaves(record))
        nested = [name for name in known if name.endswith(f".{path}")]
        raise CapprovError(
            f"--group-by: no record has a value for {path!r}. {suggest(path, nested or [*known, 'folder'])}"
        )
    names = commonest_labels(counts)
    if len(names) < 2:
        raise CapprovError(f"--group-by {path}: the documents that were read have only one, so there is nothing to map")
    if cut := len(names) > MOST_OWN_LABELS:
        names = names[:MOST_OWN_LABELS]
        covered = sum(count for _, count in counts.most_common(MOST_OWN_LABELS)) / counts.total()
        account = f"it has {len(counts):,} values, and the {MOST_OWN_LABELS} commonest cover {covered:.0%}"
        if covered < _LEAST_COVERED:
            raise CapprovError(f"--group-by {path}: {account}. Choose a coarser field.")
        console.print(f"{path}: {account}. The rest get no bin.")
    console.print(f"{path} has {len(names)} values: {first_few(names)}.")
    return Region(source, sorted(names), cut)


def _folders(files: list[str]) -> Counter[str]:
    """At the first depth where they differ."""
    paths = [parts for name in files if (parts := name.split("/")[:-1])]
    found = Counter[str]()
    for depth in range(1, max(map(len, paths), default=0) + 1):
        if len(found := Counter("/".join(parts[:depth]) for parts in paths)) > 1:
            break
    return found


def _clustered(documents: Iterable[str], count: int) -> Region:
    from capprov.corpus.clusters import cluster_labels
    from capprov.corpus.zero_shot import MAX_TOKENS, Embedder
    from capprov.models.pins import pin_model

    texts = list(dict.fromkeys(text for text in documents if text.strip()))
    texts = Random(0).sample(texts, min(len(texts), _CLUSTERED))
    if len(texts) < 2 * count:
        raise CapprovError(f"--clusters {count} needs {2 * count} different documents, and {len(texts)} were found")
    labels = cluster_labels(texts, Embedder(pin_model(EMBEDDING_MODEL), MAX_TOKENS).embed(texts), count)
    console.print(f"Clusters of {len(texts):,} documents: {'; '.join(label['name'] for label in labels)}.")
    return Region({"source": "zero_shot"}, labels)
