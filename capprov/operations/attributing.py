"""Scores documents in memory with a loaded model, as a study of them would."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from capprov.attribution.batch_trial import batching_fault
from capprov.attribution.engine import Engine
from capprov.attribution.kronecker import MomentLoop, document_metric, query_metric
from capprov.attribution.modules import model_size, modules_for
from capprov.attribution.passes import GradientPass, example_windows
from capprov.attribution.projections import Projections
from capprov.attribution.scoring import dots
from capprov.attribution.trial import bf16_agreement, choose_precision, trial_examples, trial_settings
from capprov.corpus.documents import Documents, RecordLayout, documents_in
from capprov.corpus.plan import uniform_sample_key
from capprov.corpus.rendering import Renderer
from capprov.corpus.survey import contents_of, find_text, holds_chats, id_keys
from capprov.evaluation.items import Benchmark
from capprov.evaluation.prompts import query_request
from capprov.evaluation.readers.catalog import read_catalogued
from capprov.evaluation.readers.sources import Row
from capprov.files.records.in_memory import records_in
from capprov.messages import CapprovError, console
from capprov.models.copies import frozen_copy
from capprov.models.tokens import Example, encode_query
from capprov.models.windows import WindowReader
from capprov.schemas.requests import ATTRIBUTED
from capprov.stages.attribution.method import NOTHING_TO_FIT
from capprov.study.attribution import AttributionSettings, Precision, sketch_side
from capprov.study.benchmarks import BenchmarkSettings, EvaluationSettings, QueryStyle
from capprov.study.corpus import SampleSettings
from capprov.study.draws import priorities
from capprov.study.loading import section_of


def attribute(model: Any, tokenizer: Any, documents: Any, queries: Any, **attribution: Any) -> pa.Table:
    """Each document's score for the queries, in the documents' order. A positive score supports them.

    Both are lists, DataFrames or Datasets, whose records are as in a study's files. The keywords are those of a
    study's section `attribution`. The model may have an adapter, and is left as it was.
    """
    settings, seed = section_of(AttributionSettings, attribution), SampleSettings().seed
    if settings.method == "trackstar":
        raise CapprovError("`method: trackstar` needs a study")
    found, are_chats = _documents(records_in(documents, "documents"))
    asked = _queries(records_in(queries, "queries"), tokenizer, are_chats, settings.query_token_limit)
    reader = WindowReader(tokenizer, settings.max_tokens, seed if settings.window == "random" else None)
    examples = reader.examples(found.ids.to_pylist(), Renderer(lambda: tokenizer).texts(found))
    names = [f"documents:{row}" for row in found.rows]
    _, by_priority = np.unique(priorities(found.ids, uniform_sample_key(seed)), return_index=True)
    assert settings.preconditioner
    sample = by_priority[: settings.preconditioner.docs]
    with torch.inference_mode(False):
        engine = _fitted_engine(
            model, tokenizer, settings, [names[at] for at in sample], [examples[at] for at in sample]
        )
        scores, tokens = _scores(engine, settings.method, asked, names, examples)
    return pa.table([found.ids, pa.array(scores, mask=tokens == 0), found.rows - 1, tokens], schema=ATTRIBUTED)


def _documents(records: list[dict[str, Any]]) -> tuple[Documents, bool]:
    """Also says whether they are chats."""
    contents, _ = contents_of(records, text := find_text(records))
    keys = id_keys(records, contents, hashes_any=True)
    layout = RecordLayout(keys.get("corpus.fields.id", "id"), text, hash_missing_ids=True)
    return Documents.join(list(documents_in("documents", records, layout))), holds_chats(contents)


def _queries(records: list[dict[str, Any]], tokenizer: Any, as_chats: bool, max_tokens: int) -> dict[str, Example]:
    rows = [Row(f"queries:{row}", record) for row, record in enumerate(records, 1)]
    data = read_catalogued(BenchmarkSettings(kind="jsonl", path="queries"), rows)
    for note in data.notes:
        console.print(f"queries: {note}")
    benchmark, style = Benchmark("queries", data, EvaluationSettings()), QueryStyle(chat_template=as_chats and "auto")
    examples: dict[str, Example] = {}
    for item in data.items:
        request = query_request(benchmark, item, style, tokenizer)
        example = encode_query(tokenizer, request.context, request.completion, max_tokens, item.is_text)
        examples |= {f"query {item.query_id!r}": example} if example.labelled else {}
    if not examples:
        raise CapprovError("queries: every one has fewer than two tokens, so none has a gradient")
    return examples


def _fitted_engine(
    model: Any, tokenizer: Any, settings: AttributionSettings, names: list[str], sample: list[Example]
) -> Engine:
    def in_precision(precision: Precision) -> Any:
        return frozen_copy(model, torch.bfloat16 if precision == "bf16" else torch.float32)

    def trial_engine(precision: Precision) -> Engine:
        return Engine(in_precision(precision), trial_settings(precision))

    own = in_precision("fp32")
    if fault := batching_fault(own, tokenizer, settings.model_copy(update={"precision": "fp32", "projection_dim": 16})):
        raise CapprovError(f"the model cannot be scored: {fault}")
    device, size, modules, precision = (
        own.device,
        model_size(own),
        modules_for(own, settings.method),
        settings.precision,
    )
    del own  # before the trial makes other copies
    if precision == "auto":
        precision = choose_precision(
            device, size, lambda: bf16_agreement(trial_engine, trial_examples(tokenizer))
        ).precision
    own, settings = in_precision(precision), settings.model_copy(update={"precision": precision})
    loop = MomentLoop(own, modules)
    work = GradientPass("Kronecker factors", "documents", len(sample), loop.totals, lambda rows, sizes: None)
    if not work.run(Engine(own, settings, loop=loop), example_windows(names, sample))["documents"]:
        raise CapprovError(NOTHING_TO_FIT)
    assert settings.preconditioner
    side = sketch_side(settings.projection_dim, len(modules))
    random = Projections.make(modules, settings.projections, side, torch.float32, device)
    folded = loop.whitening(settings.preconditioner.damping).folded(random)
    return Engine(own, settings, Projections.of_sides(folded, modules, settings.projections, own))


def _scores(
    engine: Engine, method: str, queries: Mapping[str, Example], names: list[str], documents: Sequence[Example]
) -> tuple[np.ndarray, np.ndarray]:
    """Each document's score, and how many of its tokens were read."""
    asking, reading = (
        query_metric(method, engine.modules, engine.device),
        document_metric(engine.modules, engine.device),
    )
    total = torch.zeros(engine.shape, device=engine.device).flatten(1)
    scores = total.new_zeros(len(documents))

    def add_queries(rows: Tensor, gradients: Tensor) -> None:
        total.add_(asking.vectors(gradients).sum(0))

    def score(rows: Tensor, gradients: Tensor) -> None:
        scores[rows] = dots(reading.vectors(gradients), total[None]).mean((1, 2)) / len(queries)

    asked = example_windows(list(queries), list(queries.values()))
    GradientPass("Gradients", "queries", len(queries), {}, add_queries).run(engine, asked)
    work = GradientPass("Scoring", "documents", len(documents), {}, score)
    work.run(engine, example_windows(names, documents))
    return scores.cpu().numpy(), work.tokens
