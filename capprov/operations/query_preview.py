"""Queries with their loss masks, to look at before any evaluation or gradient is paid for."""

from collections.abc import Iterator
from dataclasses import replace

from capprov.evaluation.items import Item
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, NotBuilt, suggest
from capprov.models.loading import load_tokenizer
from capprov.models.tokens import encode_query
from capprov.schemas import Row
from capprov.stages.evaluation.items import Benchmarks, query_set_key
from capprov.stages.evaluation.results import BenchmarkResults, stored_queries
from capprov.stages.models import ModelPins, pinned_model
from capprov.study.attribution import Precision


def preview_queries(pipeline: Pipeline, name: str | None, query_id: str | None, count: int) -> Iterator[Row]:
    """The first `count` queries, or the one with this id, of one query set or of each."""
    names = list(pipeline.study.query_sets)
    if name is not None and name not in names:
        raise CapprovError(f"this study has no benchmark or probe {name!r}. {suggest(name, names)}")
    pipeline.run(until="model_pins")
    chosen, benchmarks = {}, Benchmarks(pipeline)
    for own in [name] if name else names:
        pipeline.build("benchmark_items", query_set_key(own))
        chosen[own] = [item for item in benchmarks[own].items if query_id in (None, item.query_id)][:count]
    if not any(chosen.values()):
        ids = [item.query_id for own in chosen for item in benchmarks[own].items]
        raise CapprovError(f"there is no query with the id {query_id!r}. {suggest(query_id or '', dict.fromkeys(ids))}")
    for own, items in chosen.items():
        for item, (prompt, completion) in zip(items, _texts(pipeline, own, items), strict=True):
            yield _preview(pipeline, own, item, prompt, completion)


def _texts(pipeline: Pipeline, name: str, items: list[Item]) -> list[tuple[str, str]]:
    """The stored queries if there are any, since a model's own reasoning may differ on other hardware."""
    results = BenchmarkResults(pipeline, query_set_key(name))
    precision: Precision | None = None
    try:
        stored = results.own.exists
    except NotBuilt:  # `auto` is undecided, and the machine that previews must not be the one to decide it
        stored, precision = False, "fp32"
    if stored:
        queries = stored_queries(results.own)
    else:
        benchmark = results.benchmarks[name]
        chosen = replace(benchmark, data=replace(benchmark.data, items=tuple(items)))
        _, queries = results.make_queries(chosen, precision)
    by_id = {query["query_id"]: (query["prompt"], query["completion"]) for query in queries}
    return [by_id[item.query_id] for item in items]


def _preview(pipeline: Pipeline, name: str, item: Item, prompt: str, completion: str) -> Row:
    tokenizer = load_tokenizer(pinned_model(Reader(pipeline, ModelPins), pipeline.study.query_sets[name].model_role))
    example = encode_query(tokenizer, prompt, completion, pipeline.study.attribution.query_token_limit, item.is_text)
    ids, first = example.ids, example.first_label
    whole, before = tokenizer.decode(ids), tokenizer.decode(ids[:first])
    # Decoded alone, the labelled tokens would lose their leading space under a SentencePiece tokenizer.
    labelled = whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids[first:])
    uncut = encode_query(tokenizer, prompt, completion, 1 << 30)
    from_start = max(uncut.first_label - first, 0) if prompt or item.is_text else len(uncut.ids) - len(ids)
    return {
        "benchmark": name,
        "query_id": item.query_id,
        "prompt": prompt,
        "completion": completion,
        "is_text": item.is_text,
        "input_ids": ids,
        "loss_mask": [position >= first for position in range(len(ids))],
        "tokens": [tokenizer.decode([token]) for token in ids],
        "text_without_loss": before,
        "text_with_loss": labelled,
        "tokens_cut": len(uncut.ids) - len(ids),
        "tokens_cut_from_start": from_start,
    }
