"""The gradients of a query set. A query is its gold example, followed by its distractors if it has a margin."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capprov.attribution.engine import Engine
from capprov.attribution.metric import Metric
from capprov.attribution.passes import WINDOW, GradientPass, Window, example_windows, write_part
from capprov.models.tokens import Example
from capprov.store import Checkpoints

Queries = Mapping[str, Sequence[Example]]


def _windows(name: str, queries: Queries) -> Iterator[Window]:
    names = [f"query {query_id!r} of {name}" for query_id, own in queries.items() for _ in own]
    return example_windows(names, [example for own in queries.values() for example in own])


def _margins(
    engine: Engine, name: str, queries: Queries, checkpoints: Checkpoints | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """Each query's gradient: the gold answer's, less the mean of its distractors'. Also gives the pass's facts."""
    owners = torch.tensor([row for row, own in enumerate(queries.values()) for _ in own])
    weights = torch.tensor([-1 / (len(own) - 1) if at else 1 for own in queries.values() for at in range(len(own))])
    margins = torch.zeros(len(queries), *engine.shape)

    def add(rows: Tensor, gradients: Tensor) -> None:
        margins.index_add_(0, owners[rows.cpu()], gradients.cpu() * weights[rows.cpu(), None, None, None])

    work = GradientPass(f"Gradients of {name}", "answers", len(owners), {"margins": margins}, add)
    return margins, work.run(engine, _windows(name, queries), None, checkpoints)


def query_gradients(
    engine: Engine, name: str, queries: Queries, parts: Path, checkpoints: Checkpoints | None
) -> dict[str, Any]:
    """Writes a gradient for each query."""
    if all(len(own) == 1 for own in queries.values()):
        work = GradientPass(f"Gradients of {name}", "queries", len(queries), {}, lambda rows, gradients: gradients)
        return work.run(engine, _windows(name, queries), parts, checkpoints)
    margins, facts = _margins(engine, name, queries, checkpoints)
    parts.mkdir()
    for rows in torch.arange(len(queries)).split(WINDOW):
        write_part(parts, rows, margins[rows])
    return facts


def mean_vector(engine: Engine, name: str, queries: Queries, metric: Metric) -> Tensor:
    """[projections, D] on the CPU, for queries that are not stored."""
    pairs = list(queries.items())
    windows = (dict(pairs[start : start + WINDOW]) for start in range(0, len(pairs), WINDOW))
    return torch.stack([metric.vectors(_margins(engine, name, own)[0]).sum(0) for own in windows]).sum(0) / len(pairs)
