"""Scores documents in memory with a loaded model, as a study of them would."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from capprov.attribution.batch_trial import batching_fault
from capprov.attribution.engine import Engine
from capprov.attribution.kronecker import MomentLoop, document_metric, query_metric
from capprov.attribution.modules import model_size, modules_for
from capprov.attribution.passes import GradientPass, Queries, example_windows, mean_vector
from capprov.attribution.projections import Projections
from capprov.attribution.scoring import dots
from capprov.attribution.trial import bf16_agreement, choose_precision, trial_examples, trial_settings
from capprov.corpus.contents import TextFields
from capprov.corpus.documents import Documents, RecordLayout, documents_in
from capprov.corpus.rendering import Renderer
from capprov.corpus.sampling import uniform_sample_key
from capprov.corpus.survey import contents_of, find_text, holds_chats, id_keys
from capprov.evaluation.readers.catalog import shows_a_behaviour
from capprov.files.records import BadRow, ReadPolicy
from capprov.files.records.in_memory import records_in
from capprov.messages import CapprovError, console
from capprov.models.batching import ModelSize
from capprov.models.copies import frozen_copy
from capprov.models.loading import device
from capprov.models.parts import context_length
from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.operations.given_queries import OWN_ROWS, given_queries, rows_in
from capprov.schemas.requests import ATTRIBUTED
from capprov.stages.attribution.method import NOTHING_TO_FIT
from capprov.study.attribution import AttributionSettings, Precision, for_behaviours, sketch_side
from capprov.study.benchmarks import QueryStyle
from capprov.study.corpus import SampleSettings
from capprov.study.draws import priorities
from capprov.study.loading import section_of


def attribute(
    model: Any,
    tokenizer: Any,
    documents: Any,
    queries: Any,
    text_field: str | None = None,
    id_field: str | None = None,
    **attribution: Any,
) -> pa.Table:
    """Each document's score for the queries, in the documents' order. A positive score supports them.

    Both are lists, DataFrames or Datasets, whose records are as in a study's files. Other keywords are those of a
    study's section `attribution`. The model may have an adapter, and is left as it was.
    """
    if section_of(AttributionSettings, attribution).method == "trackstar":
        raise CapprovError("these settings choose `method: trackstar`, which needs a study")
    if not hasattr(tokenizer, "apply_chat_template"):
        raise CapprovError(f"tokenizer: give the model's loaded tokenizer, and not a {type(tokenizer).__name__}")
    found, are_chats = _documents(records_in(documents, "documents"), text_field, id_field)
    rows = rows_in(queries, "queries")
    behaviour, seed = shows_a_behaviour(OWN_ROWS, bool(found.structured.any()), rows), SampleSettings().seed
    settings = section_of(AttributionSettings, for_behaviours(attribution) if behaviour else attribution)
    style = QueryStyle(chat_template=are_chats and "auto")
    asked = given_queries("queries", rows, behaviour, style, tokenizer, settings.query_token_limit)
    context = context_length(model) if hasattr(model, "config") else None
    length = min(settings.max_tokens, context or settings.max_tokens)
    reader = WindowReader(tokenizer, length, seed if settings.window == "random" else None)
    examples = reader.examples(found.ids.to_pylist(), Renderer(lambda: tokenizer).texts(found))
    names = [f"documents:{row}" for row in found.rows]
    _, by_priority = np.unique(priorities(found.ids, uniform_sample_key(seed)), return_index=True)
    assert settings.preconditioner
    sample = by_priority[: settings.preconditioner.docs]
    with torch.inference_mode(False), torch.autocast(device().type, enabled=False):
        engine = _fitted_engine(
            model, tokenizer, settings, [names[at] for at in sample], [examples[at] for at in sample]
        )
        scores, tokens = _scores(engine, settings.method, asked, names, examples)
    return pa.table([found.ids, pa.array(scores, mask=tokens == 0), found.rows - 1, tokens], schema=ATTRIBUTED)


def _documents(records: list[dict[str, Any]], text_field: str | None, id_field: str | None) -> tuple[Documents, bool]:
    """Also says whether they are chats."""

    def refuse(problem: BadRow) -> None:
        message = str(problem).replace("corpus.fields.text", "text_field").partition(". Name the id's")[0]
        raise CapprovError(message) from None

    text = TextFields(text_field) if text_field else find_text(records)
    if not text_field and text.text not in ("text", "messages"):
        console.print(f"The documents are read from {text.named}. Give `text_field` to choose another.")
    contents, _ = contents_of(records, text)
    found_id = id_field or id_keys(records, contents, hashes_any=True).get("corpus.fields.id", "id")
    layout = RecordLayout(found_id, text, hash_missing_ids=not id_field)
    pieces = documents_in("documents", records, layout, ReadPolicy(on_bad_row=refuse))
    return Documents.join(list(pieces)), holds_chats(contents)


def _in_precision(model: Any, precision: Precision) -> Any:
    return frozen_copy(model, torch.bfloat16 if precision == "bf16" else torch.float32)


def _checked(model: Any, tokenizer: Any, settings: AttributionSettings) -> tuple[torch.device, ModelSize]:
    """Refuses a model that a study's `preflight` would."""
    own, trial = _in_precision(model, "fp32"), settings.model_copy(update={"precision": "fp32", "projection_dim": 16})
    if fault := batching_fault(own, tokenizer, trial):
        raise CapprovError(f"the model cannot be scored: {fault}")
    return own.device, model_size(own)


def _fitted_engine(
    model: Any, tokenizer: Any, settings: AttributionSettings, names: list[str], sample: list[Example]
) -> Engine:
    def agreement() -> float:
        examples = trial_examples(tokenizer)
        return bf16_agreement(lambda tried: Engine(_in_precision(model, tried), trial_settings(tried)), examples)

    where, size = _checked(model, tokenizer, settings)
    precision = settings.precision
    if precision == "auto":
        precision = choose_precision(where, size, agreement).precision
    own, settings = _in_precision(model, precision), settings.model_copy(update={"precision": precision})
    loop = MomentLoop(own, modules := modules_for(own, settings.method))
    work = GradientPass("Kronecker factors", "documents", len(sample), loop.totals, lambda rows, sizes: None)
    if not work.run(Engine(own, settings, loop=loop), example_windows(names, sample))["documents"]:
        raise CapprovError(NOTHING_TO_FIT)
    assert settings.preconditioner
    side = sketch_side(settings.projection_dim, len(modules))
    random = Projections.make(modules, settings.projections, side, torch.float32, where)
    folded = loop.whitening(settings.preconditioner.damping).folded(random)
    return Engine(own, settings, Projections.of_sides(folded, modules, settings.projections, own))


def _scores(
    engine: Engine, method: str, queries: Queries, names: list[str], documents: Sequence[Example]
) -> tuple[np.ndarray, np.ndarray]:
    """Each document's score, and how many of its tokens were read."""
    asked = mean_vector(engine, "queries", queries, query_metric(method, engine.modules, "cpu")).to(engine.device)
    reading, scores = document_metric(engine.modules, engine.device), asked.new_zeros(len(documents))

    def score(rows: Tensor, gradients: Tensor) -> None:
        scores[rows] = dots(reading.vectors(gradients), asked[None]).mean((1, 2))

    work = GradientPass("Scoring", "documents", len(documents), {}, score)
    work.run(engine, example_windows(names, documents))
    return scores.cpu().numpy(), work.tokens
