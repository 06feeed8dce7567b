"""Scoring texts outside the graph, as the study scored its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import xxhash
from safetensors.numpy import load_file, save_file

from capprov.attribution.passages import passage_rows, token_rows
from capprov.files.tokenized import own_ids, own_labels
from capprov.graph import STUDY, Facts, Input, Inputs, Setting, Stage, Uses
from capprov.messages import tracked
from capprov.models.pins import ModelPin
from capprov.models.windows import WindowReader
from capprov.schemas import BENCHMARK, BIN, DOC_ID, table
from capprov.schemas.attribution import PLACE
from capprov.schemas.requests import PASSAGE_PARTS
from capprov.stages.attribution.documents import DocumentScores, ScoredTexts
from capprov.stages.attribution.exact import ExactScores
from capprov.stages.attribution.gradients import QueryVectors
from capprov.stages.attribution.method import Method, Sketch
from capprov.stages.corpus.rendering import Reading
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.models import ModelPins, pinned_model
from capprov.store import Output, fingerprint, plain
from capprov.store.migration import as_stored
from capprov.study import Study

if TYPE_CHECKING:
    from capprov.attribution.engine import Engine

_STAGE, _FILE, _VERSION = "text_scores", "scores.safetensors", 1


class TextScoring(Inputs):
    pins = Input(ModelPins)
    vectors = Input(QueryVectors)
    sketch = Uses(Sketch)
    method = Uses(Method)
    reading = Uses(Reading)
    max_tokens = Setting(STUDY.attribution.max_tokens)

    @property
    def pin(self) -> ModelPin:
        return pinned_model(self.pins, "documents")

    def reader(self) -> WindowReader:
        return self.reading.reader(self.pin, self.max_tokens)

    def engine(self) -> Engine:
        return self.sketch.load_engine(self.pin)

    def query_vectors(self, name: str) -> np.ndarray:
        """[1 + groups, projections, D]: the mean of the query set, and then that of each group of its queries."""
        stored = load_file(self.vectors[query_set_key(name)].file("vectors.safetensors"))
        return np.concatenate([stored["mean"][None], stored["groups"]])

    def score(self, benchmarks: Sequence[str], names: list[str], texts: list[str]) -> dict[str, np.ndarray]:
        """The `tokens` read of each text, and by each benchmark's position its scores against `query_vectors`.

        Each text is already cut to its window. The scores are stored under the texts, so a command that was stopped
        pays for nothing twice.
        """
        read = [[own_ids(text), labels] if (labels := own_labels(text)) else own_ids(text) or text for text in texts]
        inputs = self.recipe(without=[TextScoring.pins, TextScoring.vectors, TextScoring.reading]) | {
            "model": self.pin,
            "vectors": [self.vectors[query_set_key(name)] for name in benchmarks],
            "texts": xxhash.xxh3_128_hexdigest(orjson.dumps(read)),
        }
        recipe = {"stage": _STAGE, "version": _VERSION, "inputs": as_stored(_STAGE, plain(inputs))}
        output = Output(self.store, _STAGE, None, recipe, fingerprint(recipe))
        with self.store.building(output):
            if not output.exists:
                with self.store.scratch() as folder:
                    arrays, facts = self._gradient_pass(benchmarks, names, texts, output)
                    save_file(arrays, folder / _FILE)
                    self.store.publish(output, folder, {"facts": facts, "rows": {}})
        return load_file(output.file(_FILE))

    def _gradient_pass(
        self, benchmarks: Sequence[str], names: list[str], texts: list[str], output: Output
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        import torch

        from capprov.attribution.passes import GradientPass, example_windows
        from capprov.attribution.scoring import dots

        engine, each = self.engine(), [self.query_vectors(name) for name in benchmarks]
        queries, metric = (
            torch.from_numpy(np.concatenate(each)).to(engine.device),
            self.method.metric(engine.device.type),
        )
        scores = queries.new_zeros(len(texts), *queries.shape[:2])

        def keep(rows: torch.Tensor, gradients: torch.Tensor) -> None:
            scores[rows] = dots(metric.vectors(gradients), queries)

        work = GradientPass("Scoring", "documents", len(texts), {"scores": scores}, keep)
        examples = replace(self.reader(), seed=None).examples(names, texts)
        facts = work.run(engine, example_windows(names, examples), checkpoints=output.checkpoints)
        parts = scores.cpu().split([len(own) for own in each], 1)
        return {str(at): part.contiguous().numpy() for at, part in enumerate(parts)} | {"tokens": work.tokens}, facts


class Passages(Stage):
    """The passages that earn a document its score.

    One row for each passage of each benchmark's most supporting documents: its part of the document's score.
    """

    name = "passages"
    tables = {name: table(BENCHMARK, PLACE, DOC_ID, *BIN, *PASSAGE_PARTS)}
    gpu = True

    scores = Input(DocumentScores)
    exact = Input(ExactScores, optional=True)
    texts = Uses(ScoredTexts)
    scoring = Uses(TextScoring)
    documents = Setting(STUDY.report.passages)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return bool(study.report.passages and study.report.include_documents)

    def build(self, out: Path) -> Facts:
        import torch

        from capprov.attribution.tokenwise import token_parts

        ranked = (self.exact if self.exact.on else self.scores).rows("top_documents")
        top = [row for row in ranked if row["side"] == "top" and row["place"] <= self.documents]
        wanted = {row["doc_id"] for row in top}
        found = self.texts.read("Reading the top documents", lambda row: row["doc_id"] in wanted)
        texts, reader = {row["doc_id"]: row["text"] for row in found}, self.scoring.reader()
        engine, rows = self.scoring.engine(), []
        metric = self.scoring.method.metric(engine.device.type)
        for row in tracked("Splitting scores", top, "documents"):
            text, query = texts[row["doc_id"]], torch.from_numpy(self.scoring.query_vectors(row["benchmark"])[0])
            [example] = reader.examples([row["doc_id"]], [text])
            parts, _ = token_parts(engine, metric, query.to(engine.device), example)
            tokens = list(token_rows(text, reader.token_bounds(text, example), parts.tolist()))
            rows += [row | passage for passage in passage_rows(tokens)]
        self.write_tables(out, passages=rows)
        return {"documents": len(top)}
