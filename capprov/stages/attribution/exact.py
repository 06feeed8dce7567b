"""The stage that scores each benchmark's strongest documents again, without the sketch."""

from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from capprov.attribution.tables import write_extremes
from capprov.graph import STUDY, Facts, Input, Partitions, Recipe, Setting, Stage, Uses, stands_for
from capprov.models.loading import device, load_model, load_tokenizer
from capprov.schemas.attribution import EXACT_SCORES, LONGEST_EXCERPT, TOP_DOCUMENTS
from capprov.stages.attribution.documents import DocumentScores, ScoredTexts
from capprov.stages.attribution.gradients import QueryGradients, encoded_queries
from capprov.stages.attribution.kronecker import WHITENING_FILE, WhitenedProjections, WhitenedSketch
from capprov.stages.attribution.method import Method
from capprov.stages.corpus.reading import Reading
from capprov.stages.evaluation.items import query_set_key, query_set_name
from capprov.stages.evaluation.results import BenchmarkResults
from capprov.stages.models import ModelPins, pinned_model, scored_modules
from capprov.study import Study
from capprov.study.attribution import Precision, PrecisionSetting

CANDIDATES = 3
"""For each place in a list, since the sketch puts many of the strongest documents somewhat lower."""


def exact_precision(written: PrecisionSetting) -> Precision:
    """Never bf16 under `auto`: the strongest documents differ by so little that its rounding would order them."""
    return "fp32" if written == "auto" else written


class ExactScores(Stage):
    """Exact scores for the strongest documents.

    One row for each of a benchmark's strongest documents by the sketch, with its score without the sketch.
    `top_documents` is ranked by that.
    """

    name = "exact_scores"
    tables = {name: EXACT_SCORES, "top_documents": TOP_DOCUMENTS}
    refines = ("top_documents",)
    partitions = Partitions("benchmarks", lambda study: [query_set_key(name) for name in study.benchmarks])
    gpu = True

    scores = Input(DocumentScores)
    texts = Uses(ScoredTexts, through=scores)
    sketch = Uses(WhitenedSketch, through=scores)
    method = Uses(Method, through=scores)
    gradients = Input(QueryGradients, through=scores)
    results = Input(BenchmarkResults, through=scores)
    pins = Input(ModelPins, through=scores)
    sets = Setting(STUDY.query_sets, through=scores)
    reading = Uses(Reading, through=scores)
    max_tokens = Setting(STUDY.attribution.max_tokens, through=scores)
    query_tokens = Setting(STUDY.attribution.query_token_limit, through=scores)
    top_k = Setting(STUDY.attribution.top_k, through=scores)

    @stands_for(scores)
    def _of_benchmark(self) -> Recipe:
        own = {} if self.precision == self.sketch.precision else {"precision": self.precision}
        scores = dict(self.scores.recipe())
        scores["benchmarks"] = sorted(scores["benchmarks"])  # those with equal queries are in the study file's order
        return {"scores": scores, "benchmark": query_set_name(self.sets, self.key), **own}

    @property
    def precision(self) -> Precision:
        return exact_precision(self.sketch.written_precision)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return WhitenedProjections.enabled(study)

    def build(self, out: Path) -> Facts:
        name, candidates = self._of_benchmark["benchmark"], out / "top_documents.parquet"
        write_extremes(self.scores.output.file("document_scores.parquet"), candidates, CANDIDATES * self.top_k, name)
        chosen = {row["doc_id"]: row for row in pq.read_table(candidates).to_pylist()}
        documents = list(self.texts.read(f"Reading candidates of {name}", lambda row: row["doc_id"] in chosen))
        exact, tokens = self._score(name, {row["doc_id"]: row["text"] for row in documents})
        reader = self.reading.reader(pinned_model(self.pins, "documents"), self.max_tokens)
        rows = [
            chosen[row["doc_id"]]
            | {"score": score, "sketched_score": chosen[row["doc_id"]]["score"], "url": row["url"]}
            | {"excerpt": reader.stretch(row["doc_id"], row["text"]).strip()[:LONGEST_EXCERPT]}
            for row, score in zip(documents, exact, strict=True)
        ]
        self.write_tables(out, exact_scores=rows)
        write_extremes(out / "exact_scores.parquet", out / "top_documents.parquet", self.top_k)
        return {"documents": len(rows), "tokens": tokens}

    def _score(self, name: str, texts: dict[str, str]) -> tuple[list[float], int]:
        """Also counts the tokens that the models read."""
        import torch
        from safetensors.torch import load_file

        from capprov.attribution.exact import DocumentDots, Query, QuerySum
        from capprov.attribution.kronecker import Whitening
        from capprov.attribution.passes import GradientPass, example_windows

        modules, where = scored_modules(self.sketch.shapes), device()
        whitening = Whitening(load_file(self.sketch.fitted.output.file(WHITENING_FILE), where.type))
        total = [torch.zeros(module.outputs, module.inputs, device=where) for module in modules]
        asking, reading = (pinned_model(self.pins, role) for role in (self.sets[name].model_role, "documents"))
        stored = encoded_queries(self.results[self.key], load_tokenizer(asking), self.query_tokens)
        queries = [Query(gold.ids, gold.first_label, distractors) for gold, *distractors in stored.values()]
        documents = self.reading.reader(reading, self.max_tokens).examples(list(texts), list(texts.values()))
        scores, tokens = torch.zeros(len(documents), device=where), 0

        def keep(rows: torch.Tensor, dots: torch.Tensor) -> None:
            scores[rows] = dots.sum(1) / len(queries)

        query_sum = partial(QuerySum, normalize=bool(self.method.query_metric().normalization))
        for pin, loop, unit, names, examples, update in (
            (asking, query_sum, "queries", [f"query {id!r} of {name}" for id in stored], queries, lambda *_: None),
            (reading, DocumentDots, "documents", [f"document {id!r}" for id in texts], documents, keep),
        ):
            model = load_model(pin, self.precision)
            engine = self.sketch.engine_for(model, loop(model, modules, whitening, total), self.precision)
            if examples is queries:  # each brings its distractors into the batch
                engine.batch_tokens = max(engine.batch_tokens // max(map(len, stored.values())), 1)
            work = GradientPass(f"Exact gradients for {name}", unit, len(examples), {}, update)
            tokens += work.run(engine, example_windows(names, examples))["tokens"]
            del model, engine  # before the other model loads
        return scores.tolist(), tokens
