"""Passes of a model over documents or queries, which go on from a checkpoint if they were stopped."""

import json
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from capprov.attribution.engine import Engine
from capprov.attribution.kronecker import MomentLoop, Whitening
from capprov.attribution.modules import Module
from capprov.attribution.projections import Projections
from capprov.attribution.repeats import DIGESTS, passage_digests
from capprov.attribution.scoring import Metric, ShardScorer
from capprov.messages import CapprovError, progress
from capprov.models.batching import read_ahead
from capprov.models.memory import upload
from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.schemas.corpus import stored_documents
from capprov.store import Checkpoints
from capprov.study.attribution import AttributionSettings, sketch_side

WINDOW = 256
"""Examples that are read, tokenised and sorted together."""
NOTHING_TO_FIT = "the preconditioner sample has no document of two tokens or more that carries loss, as a reply does"
_PART_BYTES = 2**24

Window = tuple[list[str], Sequence[Example]]
"""Examples, after the names that an error gives them."""
Update = Callable[[Tensor, Tensor], Tensor | None]


def document_windows(path: Path, reader: WindowReader) -> Iterator[Window]:
    documents = stored_documents(path)
    while records := list(islice(documents, WINDOW)):
        examples = reader.examples([record["id"] for record in records], [record["text"] for record in records])
        yield [f"document {record['id']!r}" for record in records], examples


def example_windows(names: list[str], examples: Sequence[Example]) -> Iterator[Window]:
    for start in range(0, len(names), WINDOW):
        yield names[start : start + WINDOW], examples[start : start + WINDOW]


def write_part(folder: Path, rows: Tensor, values: Tensor) -> None:
    save_file({"rows": rows, "values": values}, folder / f"{int(rows.min()):09d}.safetensors")


def read_parts(folder: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """What a pass kept, a part at a time: the examples' rows, and one value for each."""
    for path in sorted(folder.glob("*.safetensors")):
        part = load_file(path)
        yield part["rows"], part["values"]


class GradientPass:
    """Feeds each batch's rows and gradients to `update`, which adds them to `totals`."""

    def __init__(
        self, title: str, unit: str, count: int, totals: dict[str, Tensor], update: Update = lambda *_: None
    ) -> None:
        self.title, self.unit, self.count, self.totals, self.update = title, unit, count, totals, update
        self.tokens = np.zeros(count, np.int32)
        """0 until an example has been through the model, and for good if it has no loss."""
        self.digests = np.zeros((count, DIGESTS), np.int64)
        """Hashes of what the model reads of each example, so that repeats can be counted once."""
        self._unwritten: list[tuple[Tensor, Tensor]] = []
        self._saved_parts: dict[str, str] = {}

    def run(
        self,
        engine: Engine,
        windows: Iterable[Window],
        parts: Path | None = None,
        checkpoints: Checkpoints | None = None,
        state: str = "state",
    ) -> dict[str, Any]:
        """Keeps what `update` returns, a value per example, in the folder `parts`. Gives counts and the rate.

        Passes that share their `checkpoints` each need their own name for the `state`.
        """
        self.parts, self.checkpoints, self._state = parts, checkpoints, f"{state}.safetensors"
        if self.parts:
            self.parts.mkdir(parents=True, exist_ok=True)
        self._restore()
        resumed, resumed_tokens = int(np.count_nonzero(self.tokens)), int(self.tokens.sum())
        start = saved = time.monotonic()
        offset = 0
        with progress(self.title, self.count - resumed, self.unit) as advance:
            for names, examples in read_ahead(windows):
                self.digests[offset : offset + len(examples)] = list(map(passage_digests, examples))
                todo = [i for i in range(len(examples)) if not self.tokens[offset + i]]
                for batch, gradients in engine.gradients([examples[i] for i in todo], [names[i] for i in todo]):
                    self._add([offset + todo[i] for i in batch], [examples[todo[i]] for i in batch], gradients)
                    advance(len(batch))
                    if self.checkpoints and time.monotonic() - saved >= engine.checkpoint_seconds:
                        self._save(self.checkpoints)
                        saved = time.monotonic()
                offset += len(examples)
        if offset != self.count:
            raise RuntimeError(f"{self.title}: read {offset} {self.unit} where {self.count} are listed")
        self._write_part()
        done, tokens = int(np.count_nonzero(self.tokens)), int(self.tokens.sum())
        return {
            self.unit: done,
            "excluded": self.count - done,
            "resumed": resumed,
            "tokens": tokens,
            "tokens_per_second": round((tokens - resumed_tokens) / max(time.monotonic() - start, 1e-9), 1),
        }

    def _add(self, rows: list[int], examples: list[Example], gradients: Tensor) -> None:
        kept = self.update(upload(rows, gradients.device), gradients)
        self.tokens[rows] = [len(example.ids) for example in examples]
        if kept is not None:
            self._unwritten.append((torch.tensor(rows), kept.cpu()))
            if sum(values.nbytes for _, values in self._unwritten) >= _PART_BYTES:
                self._write_part()

    def _write_part(self) -> None:
        if self.parts and self._unwritten:
            rows, values = (torch.cat(side).contiguous() for side in zip(*self._unwritten, strict=True))
            write_part(self.parts, rows, values)
            self._unwritten.clear()

    def _save(self, checkpoints: Checkpoints) -> None:
        self._write_part()
        for part in sorted(self.parts.iterdir()) if self.parts else ():
            if part.name not in self._saved_parts:
                # A racing job shares the checkpoints but may cut its parts elsewhere, so names must not collide.
                self._saved_parts[part.name] = f"{uuid.uuid4().hex}.safetensors"
                with checkpoints.saving(self._saved_parts[part.name]) as path:
                    shutil.copyfile(part, path)
        state = self.totals | {"tokens": torch.from_numpy(self.tokens)}
        with checkpoints.saving(self._state) as path:
            save_file(state, path, {"parts": json.dumps(self._saved_parts)})

    def _restore(self) -> None:
        """Takes the checkpoint if all of it is there. Otherwise the pass starts over."""
        if not self.checkpoints or not (path := self.checkpoints.load(self._state)):
            return
        try:
            with safe_open(path, "pt") as file:
                saved_parts = json.loads(file.metadata()["parts"])
                state = {name: file.get_tensor(name) for name in [*self.totals, "tokens"]}
        except (OSError, SafetensorError):
            return
        sources = {name: source for name, saved in saved_parts.items() if (source := self.checkpoints.load(saved))}
        if len(sources) < len(saved_parts):
            return
        for name, source in sources.items():
            assert self.parts
            shutil.copyfile(source, self.parts / name)
        for name, total in self.totals.items():
            total.copy_(state[name])
        self.tokens[:], self._saved_parts = state["tokens"].numpy(), saved_parts


def fit_projections(
    model: Any,
    modules: list[Module],
    settings: AttributionSettings,
    damping: float,
    windows: Iterable[Window],
    count: int,
    checkpoints: Checkpoints | None = None,
) -> tuple[Whitening, dict[str, Tensor], dict[str, Any]]:
    """Fits the whitening on `count` documents. Also gives the projections with it folded in, and the pass's facts."""
    loop, side = MomentLoop(model, modules), sketch_side(settings.projection_dim, len(modules))
    work = GradientPass("Kronecker factors", "documents", count, loop.totals)
    facts = work.run(Engine(model, settings, loop=loop), windows, checkpoints=checkpoints)
    if not facts["documents"]:
        raise CapprovError(NOTHING_TO_FIT)
    whitening = loop.whitening(damping)
    random = Projections.make(modules, settings.projections, side, torch.float32, model.device)
    return whitening, whitening.folded(random), facts


def score_examples(
    engine: Engine, scorer: ShardScorer, names: list[str], examples: list[Example], saved: Checkpoints | None = None
) -> tuple[np.ndarray, dict[str, Any]]:
    """Fills the scorer's totals. Gives how many tokens were read of each document, and the pass's facts."""
    work = GradientPass("Scoring", "documents", len(examples), scorer.totals, scorer.update)
    return work.tokens, work.run(engine, example_windows(names, examples), checkpoints=saved)


Queries = Mapping[str, Sequence[Example]]
"""By its id, each query's gold answer and then any distractors."""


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
