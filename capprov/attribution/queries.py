"""The gradients of a query set. A query is its gold example, followed by its distractors if it has a margin."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from capprov.attribution.engine import Engine
from capprov.attribution.passes import WINDOW, GradientPass, example_windows, write_part
from capprov.models.tokens import Example
from capprov.store import Checkpoints


def query_gradients(
    engine: Engine, name: str, queries: Mapping[str, Sequence[Example]], parts: Path, checkpoints: Checkpoints | None
) -> dict[str, Any]:
    """Writes a gradient for each query: the gold answer's, less the mean of its distractors'."""
    examples = [example for own in queries.values() for example in own]
    names = [f"query {query_id!r} of {name}" for query_id, own in queries.items() for _ in own]
    title, windows = f"Gradients of {name}", example_windows(names, examples)
    if len(examples) == len(queries):
        work = GradientPass(title, "queries", len(examples), {}, lambda rows, gradients: gradients)
        return work.run(engine, windows, parts, checkpoints)

    owners = torch.tensor([row for row, own in enumerate(queries.values()) for _ in own])
    weights = torch.tensor([-1 / (len(own) - 1) if at else 1 for own in queries.values() for at in range(len(own))])
    margins = torch.zeros(len(queries), *engine.shape)

    def add(rows: Tensor, gradients: Tensor) -> None:
        margins.index_add_(0, owners[rows.cpu()], gradients.cpu() * weights[rows.cpu(), None, None, None])

    facts = GradientPass(title, "answers", len(examples), {"margins": margins}, add).run(
        engine, windows, None, checkpoints
    )
    parts.mkdir()
    for rows in torch.arange(len(queries)).split(WINDOW):
        write_part(parts, rows, margins[rows])
    return facts
