"""Items and results from the `requests.jsonl` and `predictions.jsonl` files of an OLMES run."""

import re
from dataclasses import replace
from typing import Any, get_args

from capprov.evaluation.gate import last_number, sample_metrics
from capprov.evaluation.items import Item, ItemSet, Outcome, Protocol
from capprov.evaluation.readers.cells import required_text
from capprov.evaluation.readers.choices import require_choice_count
from capprov.evaluation.readers.few_shot import split_shots
from capprov.evaluation.readers.sources import Row, file_name, file_rows, find_files, read_document, within_limits
from capprov.evaluation.readers.special import worked_solution
from capprov.files.records import field
from capprov.messages import CapprovError
from capprov.study.benchmarks import AccuracyMetric

_UNCONDITIONAL_IDS = 1_000_000
"""OLMES adds this to the `doc_id` of an unconditional request."""
_REQUESTS = re.compile(r"requests\.jsonl(\.\w+)?$")


def read_olmes(path: str) -> ItemSet:
    """Each requests file is a task. Its predictions and metrics files are looked for beside it."""
    found = find_files(path)
    files = [
        file for file in found if _REQUESTS.search(file) or (found == [path] and "predictions" not in file_name(file))
    ]
    if not files:
        raise CapprovError(f"{path}: no requests.jsonl here. OLMES writes it with --save-raw-requests true.")
    items: list[Item] = []
    metrics, tasks = set(), dict[str, str]()
    for file in files:
        task, own = _read_requests(file, several=len(files) > 1)
        if task in tasks:
            raise CapprovError(f"{file}: the task {task!r} is also in {tasks[task]}. Name one of them in `path`.")
        tasks[task] = file
        siblings = find_files(file.removesuffix(file_name(file)) or ".")
        start = _REQUESTS.sub("", file)
        metric = _primary_metric([s for s in siblings if s in (f"{start}metrics.json", f"{start}config.json")], own)
        metrics.add(metric)
        predictions = [sibling for sibling in siblings if sibling.startswith(f"{start}predictions.jsonl")]
        items += _join(own, predictions[0], metric) if predictions else own.values()
    recorded = {item.recorded is not None for item in items}
    if len(metrics) > 1 or len(recorded) > 1:
        raise CapprovError(f"{path}: its tasks differ in their metric, or only some have predictions. Narrow `path`.")
    metric = metrics.pop()
    cloze_metric: Any = metric if metric in get_args(AccuracyMetric) else "acc_raw"
    protocol = Protocol(form="cloze", cloze_metric=cloze_metric, macro=len(files) > 1)
    return ItemSet(tuple(items), (), protocol, metric if True in recorded else None)


def _read_requests(file: str, several: bool) -> tuple[str, dict[int, Item]]:
    documents: dict[int, list[Row]] = {}
    for row in within_limits(file_rows(file)):
        if (doc_id := row.whole_number("doc_id")) < _UNCONDITIONAL_IDS:
            documents.setdefault(doc_id, []).append(row)
    if not documents:
        raise CapprovError(f"{file}: it holds no requests")
    task = required_text(next(iter(documents.values()))[0], "task_name")
    subset = task if several else ""
    return task, {i: _item(rows, f"{task}/{i}" if several else str(i), subset) for i, rows in documents.items()}


def _item(rows: list[Row], query_id: str, subset: str) -> Item:
    first = rows[0]
    context = required_text(first, "request.context")
    query = field(first.record, "doc.query")
    if query and context.endswith(query):
        preamble, question = context.removesuffix(query), query
    else:
        preamble, question = split_shots(context, first.record.get("doc"))
    if "generate" in required_text(first, "request_type"):
        return _problem(first, Item(query_id, question, "", subset=subset, verbatim=True, preamble=preamble))
    rows = sorted(rows, key=lambda row: row.whole_number("idx"))
    for position, row in enumerate(rows):
        if row.whole_number("idx") != position:
            row.refuse(f"the request with idx {position} of this item is missing or repeated")
        if row.require("request.context") != context:
            row.refuse("an item's requests differ in their context, and only choices of continuation can be imported")
    choices = tuple(required_text(row, "request.continuation") for row in rows)
    listed = field(first.record, "doc.choices")
    if isinstance(listed, list) and len(listed) > len(choices):
        rows[-1].refuse(f"this item has {len(listed)} choices but {len(choices)} requests")
    gold = first.whole_number("label")
    if not 0 <= gold < len(choices):
        first.refuse(f"the label {gold} is outside the item's {len(choices)} choices")
    if ranked := choices if len(choices) > 1 else ():
        require_choice_count(first, len(ranked))
    return Item(query_id, question, choices[gold], ranked, gold, subset, verbatim=True, preamble=preamble)


def _problem(row: Row, item: Item) -> Item:
    answer = required_text(row, "label")
    solution = field(row.record, "request.continuation") or str(field(row.record, "doc.answer", ""))
    rationale = worked_solution(solution) if "####" in solution else solution.strip()
    return replace(
        item, answer=f" {answer}", sampled=last_number(answer) == answer.replace(",", ""), rationale=rationale
    )


def _primary_metric(files: list[str], items: dict[int, Item]) -> str:
    first = next(iter(items.values()))
    if not first.choices:
        return "pass@1" if first.sampled else "exact_match"
    named = field(read_document(files[0]).record, "task_config.primary_metric") if files else None
    if named in get_args(AccuracyMetric):
        return str(named)
    return "acc_raw" if first.choices[:2] == (" A", " B") else "acc_per_char"


def _join(items: dict[int, Item], file: str, metric: str) -> list[Item]:
    outcomes = {}
    for row in file_rows(file):
        doc_id = row.whole_number("doc_id")
        if doc_id not in items or doc_id in outcomes:
            row.refuse(f"doc_id {doc_id} is repeated, or is not in the requests file")
        outcomes[doc_id] = _outcome(row, items[doc_id], metric)
    if missing := sorted(items.keys() - outcomes.keys()):
        raise CapprovError(f"{file}: {len(missing)} items have no prediction, the first being doc_id {missing[0]}")
    return [replace(item, recorded=outcomes[doc_id]) for doc_id, item in items.items()]


def _outcome(row: Row, item: Item, metric: str) -> Outcome:
    if not item.choices:
        outputs = field(row.record, "model_output") or []
        samples = tuple(text for output in outputs if isinstance(text := field(output, "continuation"), str))
        name = "pass_at_1" if field(row.record, "metrics.pass_at_1") is not None else "exact_match"
        score = row.number(f"metrics.{name}")
        metrics = (sample_metrics(samples, item.answer) if item.sampled else {}) | {metric: score}
        prediction = last_number(samples[0]) if samples and item.sampled else next(iter(samples), None)
        return Outcome(item.query_id, item.subset, score, prediction, metrics=metrics, samples=samples)
    if row.whole_number("label") != item.gold:
        row.refuse("its label differs from that in the requests file, so the two are from different runs")
    names = [
        name for name in get_args(AccuracyMetric) if name == metric or field(row.record, f"metrics.{name}") is not None
    ]
    metrics = {name: row.number(f"metrics.{name}") for name in names}
    totals = tuple(row.number(f"model_output.{i}.sum_logits") for i in range(len(item.choices)))
    pick = row.whole_number(f"metrics.predicted_index_{metric.removeprefix('acc_')}")
    if not 0 <= pick < len(item.choices):
        row.refuse(f"the prediction {pick} is outside the item's {len(item.choices)} choices")
    prediction = item.choices[pick]
    return Outcome(item.query_id, item.subset, metrics[metric], prediction, pick, totals[item.gold], totals, metrics)
