"""Scores documents in memory with a loaded model, as a study of them would."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from capprov.attribution.engine import Engine
from capprov.attribution.kronecker import document_metric, query_metric
from capprov.attribution.modules import model_size, modules_to_score
from capprov.attribution.passes import example_windows, fit_projections, mean_vector, score_examples
from capprov.attribution.preflight import batching_fault
from capprov.attribution.projections import Projections
from capprov.attribution.scoring import ShardScorer
from capprov.attribution.trial import bf16_agreement, choose_precision, trial_examples
from capprov.corpus.contents import TextFields
from capprov.corpus.documents import Documents, RecordLayout, documents_in
from capprov.corpus.rendering import Renderer
from capprov.corpus.sampling import uniform_sample_key
from capprov.corpus.survey import contents_of, find_text, holds_chats, id_keys
from capprov.evaluation.readers.catalog import shows_a_behaviour
from capprov.files.records import BadRow, ReadPolicy
from capprov.files.records.in_memory import records_in
from capprov.messages import CapprovError, console
from capprov.models.loading import device, frozen_copy
from capprov.models.parts import context_length
from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.operations.given_queries import OWN_ROWS, given_queries, rows_in
from capprov.schemas.requests import ATTRIBUTED
from capprov.study.attribution import AttributionSettings, Precision, for_behaviours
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
    if not section_of(AttributionSettings, attribution).choices.whitens:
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
    with torch.inference_mode(False), torch.autocast(device().type, enabled=False):
        engine = _fitted_engine(model, tokenizer, settings, {names[at]: examples[at] for at in by_priority})
        mean = mean_vector(engine, "queries", asked, query_metric(settings.choices, engine.modules, "cpu"))
        metric = document_metric(engine.modules, engine.device)
        scorer = ShardScorer(metric, mean[None].to(engine.device), [(0, 0)] * len(examples))
        tokens, _ = score_examples(engine, scorer, names, examples)
    scores = scorer.totals["scores"].mean((1, 2)).cpu().numpy()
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


def _precision(model: Any, tokenizer: Any, settings: AttributionSettings) -> Precision:
    """Refuses a model that a study's `preflight` would, and resolves `auto` as its `precision_trial` would."""
    own = frozen_copy(model, "fp32")
    if fault := batching_fault(own, tokenizer, settings.model_copy(update={"precision": "fp32"})):
        raise CapprovError(f"the model cannot be scored: {fault}")
    where, size = own.device, model_size(own)
    del own  # a GPU may have room for only one copy
    agreement = partial(bf16_agreement, partial(frozen_copy, model), trial_examples(tokenizer))
    return choose_precision(where, size, agreement).precision if settings.precision == "auto" else settings.precision


def _fitted_engine(model: Any, tokenizer: Any, settings: AttributionSettings, ranked: dict[str, Example]) -> Engine:
    """Fits the whitening on the first of the `ranked` documents."""
    precision, fit = _precision(model, tokenizer, settings), settings.preconditioner
    own, settings = frozen_copy(model, precision), settings.model_copy(update={"precision": precision})
    assert fit
    modules, names = modules_to_score(own, settings.choices), list(ranked)[: fit.docs]
    windows = example_windows(names, [ranked[name] for name in names])
    _, folded, _ = fit_projections(own, modules, settings, fit.damping, windows, len(names))
    return Engine(own, settings, Projections.of_sides(folded, modules, settings.projections, own))
