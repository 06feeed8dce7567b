"""Scores single texts as the study scored its sample, and splits a score among a text's passages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import orjson
import xxhash
from safetensors.numpy import load_file, save_file

from capprov.files.tokenized import own_ids, own_labels
from capprov.graph import STUDY, Facts, Input, Inputs, Setting, Stage, Uses
from capprov.messages import tracked
from capprov.models.pins import ModelPin
from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.schemas import BENCHMARK, BIN, DOC_ID, Row, table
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
    from torch import Tensor

    from capprov.attribution.engine import Engine

_STAGE, _FILE, _VERSION = "text_scores", "scores.safetensors", 1


class TextScoring(Inputs):
    """All that is needed to give any text the score that `shard_scores` would give it."""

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
        """A query set's mean vector and then that of each group of its queries, as [1 + groups, projections, size]."""
        stored = load_file(self.vectors[query_set_key(name)].file("vectors.safetensors"))
        return np.concatenate([stored["mean"][None], stored["groups"]])

    def score(self, benchmarks: Sequence[str], names: list[str], texts: list[str]) -> dict[str, np.ndarray]:
        """Scores texts against `query_vectors`. The keys are "0", "1" and so on for the benchmarks, and "tokens".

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
                self._publish_scores(output, benchmarks, names, texts)
        return load_file(output.file(_FILE))

    def _publish_scores(self, output: Output, benchmarks: Sequence[str], names: list[str], texts: list[str]) -> None:
        import torch

        from capprov.attribution.passes import score_examples
        from capprov.attribution.scoring import ShardScorer

        engine, each = self.engine(), [self.query_vectors(name) for name in benchmarks]
        queries = torch.from_numpy(np.concatenate(each)).to(engine.device)
        scorer = ShardScorer(self.method.metric(engine.device.type), queries, [(0, 0)] * len(texts))
        examples = replace(self.reader(), seed=None).examples(names, texts)
        tokens, facts = score_examples(engine, scorer, names, examples, output.checkpoints)
        parts = scorer.totals["scores"].cpu().split([len(own) for own in each], 1)
        arrays = {str(at): part.contiguous().numpy() for at, part in enumerate(parts)}
        with self.store.scratch() as folder:
            save_file(arrays | {"tokens": tokens}, folder / _FILE)
            self.store.publish(output, folder, {"facts": facts, "rows": {}})

    def split_score(self, name: str, text: str, example: Example) -> tuple[list[Row], Tensor]:
        """Gives a row for each token of the text's `example`, with its part of the score, and the text's vector."""
        import torch

        from capprov.attribution.passages import token_parts, token_rows

        query, engine = torch.from_numpy(self.query_vectors(name)[0]), self.engine()
        parts, vector = token_parts(engine, self.method.metric(engine.device.type), query.to(engine.device), example)
        return list(token_rows(text, self.reader().token_bounds(text, example), parts.tolist())), vector


class Passages(Stage):
    """The passages that earn a document its score.

    One row for each passage of each benchmark's most supporting documents: its part of the document's score.
    """

    name = "passages"
    deferred = True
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
        from capprov.attribution.passages import passage_rows

        ranked = (self.exact if self.exact.on else self.scores).rows("top_documents")
        top = [row for row in ranked if row["side"] == "top" and row["place"] <= self.documents]
        wanted = {row["doc_id"] for row in top}
        found = self.texts.read("Reading the top documents", lambda row: row["doc_id"] in wanted)
        texts, rows = {row["doc_id"]: row["text"] for row in found}, []
        for row in tracked("Splitting scores", top, "documents"):
            [example] = self.scoring.reader().examples([row["doc_id"]], [texts[row["doc_id"]]])
            tokens, _ = self.scoring.split_score(row["benchmark"], texts[row["doc_id"]], example)
            rows += [row | passage for passage in passage_rows(tokens)]
        self.write_tables(out, passages=rows)
        return {"documents": len(top)}
