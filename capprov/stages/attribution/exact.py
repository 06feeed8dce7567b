"""The stage that scores each benchmark's strongest documents again, from their whole gradients."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from capprov.attribution.tables import write_extremes
from capprov.graph import STUDY, Facts, Input, Partitions, Recipe, Setting, Stage, Uses, stands_for
from capprov.models.loading import device, load_model, load_tokenizer
from capprov.models.pins import ModelPin
from capprov.models.tokens import Example
from capprov.schemas.attribution import EXACT_SCORES, LONGEST_EXCERPT, TOP_DOCUMENTS
from capprov.stages.attribution.documents import DocumentScores, ScoredTexts
from capprov.stages.attribution.gradients import QueryGradients, encoded_queries
from capprov.stages.attribution.kronecker import WHITENING_FILE, WhitenedProjections, WhitenedSketch
from capprov.stages.attribution.method import Method
from capprov.stages.corpus.rendering import Reading
from capprov.stages.evaluation.items import query_set_key, query_set_name
from capprov.stages.evaluation.results import BenchmarkResults, stored_queries
from capprov.stages.models import ModelPins, pinned_model, scored_modules
from capprov.store import Checkpoints, fingerprint
from capprov.study import Study
from capprov.study.attribution import Precision, PrecisionSetting

CANDIDATES = 3
"""How many documents are scored again for each place in a list, since projections rank many strong ones too low."""


def exact_precision(written: PrecisionSetting) -> Precision:
    """`auto` is fp32 here, since the strongest documents differ by so little that bf16's rounding would order them."""
    return "fp32" if written == "auto" else written


def exact_parts(
    sketch: WhitenedSketch,
    method: Method,
    pins: tuple[ModelPin, ModelPin],
    name: str,
    queries: Mapping[str, Sequence[Example]],
    documents: Mapping[str, Example],
    checkpoints: Checkpoints | None = None,
) -> tuple[np.ndarray, int]:
    """Scores documents without projections. `pins` has the queries' model, and then the documents'.

    Gives each token's part of its document's score, as [documents, tokens], and how many tokens were read.
    """
    import torch
    from safetensors.torch import load_file

    from capprov.attribution.engine import Engine
    from capprov.attribution.exact import DocumentDots, Query, QuerySum
    from capprov.attribution.kronecker import Whitening
    from capprov.attribution.passes import GradientPass, example_windows

    modules, where, precision = scored_modules(sketch.shapes), device(), exact_precision(sketch.written_precision)
    total = [torch.zeros(module.outputs, module.inputs, device=where) for module in modules]
    shared = modules, Whitening(load_file(sketch.fitted.output.file(WHITENING_FILE), where.type)), total
    parts = torch.zeros(len(documents), max((len(one.ids) for one in documents.values()), default=1), device=where)

    def keep(rows: torch.Tensor, dots: torch.Tensor) -> None:
        parts[rows, : dots.shape[1]] = dots / len(queries)

    def run(work: GradientPass, loop: QuerySum | DocumentDots, named: Mapping[str, Example], answers: int = 1) -> int:
        engine = Engine(loop.model, sketch.settings(precision), loop=loop)
        engine.batch_tokens = max(engine.batch_tokens // answers, 1)  # a query brings its distractors into the batch
        windows = example_windows(list(named), list(named.values()))
        return work.run(engine, windows, checkpoints=checkpoints, state=fingerprint(list(named)))["tokens"]

    title, normalize = f"Exact gradients for {name}", bool(method.query_metric().normalization)
    asked = {f"query {id!r} of {name}": Query(one.ids, one.first_label, rest) for id, (one, *rest) in queries.items()}
    work = GradientPass(title, "queries", len(asked), {f"total.{slot}": one for slot, one in enumerate(total)})
    answers = max(map(len, queries.values()))
    tokens = run(work, QuerySum(load_model(pins[0], precision), *shared, normalize), asked, answers)
    read = {f"document {id!r}": example for id, example in documents.items()}
    work = GradientPass(title, "documents", len(read), {"parts": parts}, keep)
    tokens += run(work, DocumentDots(load_model(pins[1], precision), *shared), read)
    return parts.cpu().numpy(), tokens


class ExactScores(Stage):
    """Exact scores for the strongest documents.

    One row for each of the highest and lowest documents in a benchmark's `document_scores`, scored again without
    random projections. `top_documents` is then ranked by these scores.
    """

    name = "exact_scores"
    deferred = True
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
        """The recipe is that of `document_scores`, with this benchmark's name and any precision of its own."""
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
        reader = self.reading.reader(pinned_model(self.pins, "documents"), self.max_tokens)
        ids = [row["doc_id"] for row in documents]
        examples = dict(zip(ids, reader.examples(ids, [row["text"] for row in documents]), strict=True))
        scores, tokens = self._scores(name, examples)
        rows = [
            chosen[row["doc_id"]]
            | {"score": score, "sketched_score": chosen[row["doc_id"]]["score"], "url": row["url"]}
            | {"excerpt": reader.stretch(row["doc_id"], row["text"]).strip()[:LONGEST_EXCERPT]}
            for row, score in zip(documents, scores, strict=True)
        ]
        self.write_tables(out, exact_scores=rows)
        write_extremes(out / "exact_scores.parquet", out / "top_documents.parquet", self.top_k)
        return {"documents": len(rows), "tokens": tokens}

    def _scores(self, name: str, documents: dict[str, Example]) -> tuple[list[float], int]:
        """Gives the exact scores and how many tokens were read. The store remembers each, so none is computed twice."""
        queries = self.gradients.recipe(self.key, without=[QueryGradients.label])
        ref = f"exact/{fingerprint([self.version, queries, self.precision])}"
        known, tokens = self.store.read_ref(ref) or {}, 0
        marks = {doc_id: fingerprint([one.ids, one.labels]) for doc_id, one in documents.items()}
        if new := {doc_id: one for doc_id, one in documents.items() if marks[doc_id] not in known}:
            asking, reading = (pinned_model(self.pins, role) for role in (self.sets[name].model_role, "documents"))
            asked = encoded_queries(stored_queries(self.results[self.key]), load_tokenizer(asking), self.query_tokens)
            scoring = self.sketch, self.method, (asking, reading)
            parts, tokens = exact_parts(*scoring, name, asked, new, self.own.checkpoints)
            known |= {marks[doc_id]: score for doc_id, score in zip(new, parts.sum(1).tolist(), strict=True)}
            self.store.write_ref(ref, known)
        return [known[mark] for mark in marks.values()], tokens
