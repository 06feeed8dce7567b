"""Items and results from the files that lm-evaluation-harness writes with `--log_samples`."""

import ast
import re
from contextlib import suppress
from dataclasses import replace

from capprov.evaluation.items import Item, ItemSet, Outcome, Protocol
from capprov.evaluation.metrics import last_number
from capprov.evaluation.readers.columns import required_text
from capprov.evaluation.readers.sources import Row, file_name, file_rows, find_files
from capprov.evaluation.readers.special import split_shots, worked_solution
from capprov.files.records import field
from capprov.messages import CapprovError

_SAMPLES = re.compile(r"samples_(.+?)(?:_\d{4}-\d\d-\d\dT[\d.-]+)?\.jsonl(?:\.\w+)?")
_ACCURACIES = ("acc", "exact_match", "acc_norm", "acc_mutual_info")
"""The first of these that an item has decides whether it is correct."""


def read_lm_eval(path: str) -> ItemSet:
    """Each samples file is a task. Of a task's filters, the first counts."""
    found, tasks = find_files(path), dict[str, str]()
    for file in found:
        if match := _SAMPLES.fullmatch(file_name(file)):
            if match[1] in tasks:
                raise CapprovError(f"{file}: the task {match[1]!r} is also in {tasks[match[1]]}. Name one in `path`.")
            tasks[match[1]] = file
    if not tasks and found != [path]:
        raise CapprovError(f"{path}: no samples_<task>_<time>.jsonl here. lm-eval writes it with --log_samples.")
    items, notes, metrics = [], set(), set()
    for task, file in (tasks or {"": path}).items():
        rows = list(file_rows(file))
        filters = list(dict.fromkeys(str(field(row.record, "filter")) for row in rows))
        if len(filters) > 1:
            notes.add(f"Its results are those of the filter {filters[0]}.")
        own: dict[int, Item] = {}
        for row in rows:
            if str(field(row.record, "filter")) == filters[0]:
                doc_id = row.whole_number("doc_id")
                if doc_id in own:
                    row.refuse(f"doc_id {doc_id} is repeated")
                subset = task if len(tasks) > 1 else ""
                own[doc_id] = _item(row, f"{subset}/{doc_id}" if subset else str(doc_id), subset)
                metrics.add(_accuracies(row)[0])
        items += [own[doc_id] for doc_id in sorted(own)]
    if len(metrics) > 1:
        raise CapprovError(f"{path}: its tasks differ in their metric ({', '.join(sorted(metrics))}). Narrow `path`.")
    protocol = Protocol(form="cloze", cloze_metric="acc_raw")
    return ItemSet(tuple(items), (), protocol, next(iter(metrics), None), tuple(sorted(notes)))


def _accuracies(row: Row) -> list[str]:
    names = [name for name in _ACCURACIES if name in row.record]
    if not names:
        row.refuse(f"this item has none of the metrics {', '.join(_ACCURACIES)}")
    return names


def _item(row: Row, query_id: str, subset: str) -> Item:
    context = required_text(row, "arguments.gen_args_0.arg_0")
    preamble, question = split_shots(context)
    metrics = {name: row.number(name) for name in _accuracies(row)}
    outcome = Outcome(query_id, subset, next(iter(metrics.values())), metrics=metrics)
    item = Item(query_id, question, "", subset=subset, verbatim=True, preamble=preamble)
    if not isinstance(row.require("arguments.gen_args_0.arg_1"), str):
        return _generated(row, item, outcome)
    # acc_mutual_info adds requests with no context.
    requests = [f"arguments.{key}" for key in row.require("arguments") if row.require(f"arguments.{key}.arg_0")]
    if any(row.require(f"{request}.arg_0") != context for request in requests):
        row.refuse("an item's requests differ in their context, and only choices of continuation can be imported")
    choices = tuple(required_text(row, f"{request}.arg_1") for request in requests)
    totals = tuple(row.number(f"filtered_resps.{i}.0") for i in range(len(choices)))
    if len(choices) == 1:
        outcome = replace(outcome, gold_log_likelihood=totals[0], log_likelihoods=totals)
        return replace(item, answer=choices[0], recorded=outcome)
    pick = totals.index(max(totals))
    gold = _gold(row, choices, pick, metrics.get("acc"))
    outcome = replace(outcome, gold_log_likelihood=totals[gold], log_likelihoods=totals)
    if "acc" in metrics:
        outcome = replace(outcome, prediction=choices[pick], predicted_index=pick)
    return replace(item, answer=choices[gold], choices=choices, gold=gold, recorded=outcome)


def _gold(row: Row, choices: tuple[str, ...], pick: int, accuracy: float | None) -> int:
    """The harness writes an index or a choice's text, both as strings. Digits are an index unless `acc` denies it."""
    target = required_text(row, "target").strip()
    readings = [int(target)] if target.isdecimal() and int(target) < len(choices) else []
    readings += [i for i, choice in enumerate(choices) if choice.strip() == target]
    if not readings:
        row.refuse(f"the target {target!r} is outside the item's {len(choices)} choices")
    return next((gold for gold in readings if accuracy == (gold == pick)), readings[0])


def _first_target(row: Row) -> str:
    """A task that accepts several answers, such as TriviaQA, logs them as Python prints a list."""
    target = required_text(row, "target")
    if target.startswith(("['", '["')):
        with suppress(ValueError, SyntaxError):
            return required_text(replace(row, record={"target": ast.literal_eval(target)[0]}), "target")
    return target


def _generated(row: Row, item: Item, outcome: Outcome) -> Item:
    target = _first_target(row)
    answer = target.rpartition("####")[2].strip()
    samples = row.require("resps.0")
    samples = tuple(map(str, samples)) if isinstance(samples, list) else (str(samples),)
    return replace(
        item,
        answer=answer if item.question[-1].isspace() else f" {answer}",
        sampled=last_number(answer) == answer.replace(",", ""),
        rationale=worked_solution(target) if "####" in target else "",
        recorded=replace(outcome, prediction=str(row.require("filtered_resps.0")), samples=samples),
    )
