"""Items and results from the files that lm-evaluation-harness writes with `--log_samples`."""

import ast
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from capprov.evaluation.gate import last_number
from capprov.evaluation.items import Item, ItemSet, Outcome, Protocol
from capprov.evaluation.readers.cells import as_text, required_text
from capprov.evaluation.readers.choices import require_choice_count
from capprov.evaluation.readers.few_shot import split_shots
from capprov.evaluation.readers.sources import Row, file_name, file_rows, find_files, within_limits
from capprov.evaluation.readers.special import worked_solution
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
        rows = within_limits(file_rows(file))
        filters = list(dict.fromkeys(str(field(row.record, "filter")) for row in rows))
        if len(filters) > 1:
            notes.add(f"Its results are those of the filter {filters[0]}.")
        own: dict[int, Item] = {}
        shares = any(0 < row.number("acc") < 1 for row in rows if "acc" in row.record)
        for row in rows:
            if str(field(row.record, "filter")) == filters[0]:
                doc_id = row.whole_number("doc_id")
                if doc_id in own:
                    row.refuse(f"doc_id {doc_id} is repeated")
                subset = task if len(tasks) > 1 else ""
                own[doc_id] = _item(row, f"{subset}/{doc_id}" if subset else str(doc_id), subset, shares)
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


def _item(row: Row, query_id: str, subset: str, shares: bool) -> Item:
    """With `shares`, the task's `acc` is the share of probability on the right choices."""
    context = required_text(row, "arguments.gen_args_0.arg_0")
    preamble, question = split_shots(context, row.record.get("doc"))
    metrics = {name: row.number(name) for name in _accuracies(row)}
    outcome = Outcome(query_id, subset, next(iter(metrics.values())), metrics=metrics)
    item = Item(query_id, question, "", subset=subset, verbatim=True, preamble=preamble)
    if not isinstance(row.require("arguments.gen_args_0.arg_1"), str):
        return _generated(row, item, outcome)
    # acc_mutual_info adds requests with no context.
    requests = [f"arguments.{key}" for key in row.require("arguments") if row.require(f"arguments.{key}.arg_0")]
    if any(row.require(f"{request}.arg_0") != context for request in requests):
        row.refuse("an item's requests differ in their context, and only choices of continuation can be imported")
    choices = tuple(as_text(row, row.require(f"{request}.arg_1"), "a choice") for request in requests)
    if len(choices) > 1:
        require_choice_count(row, len(choices))
    totals = tuple(row.number(f"filtered_resps.{i}.0") for i in range(len(choices)))
    if len(choices) == 1:
        outcome = replace(outcome, gold_log_likelihood=totals[0], log_likelihoods=totals)
        return replace(item, answer=required_text(row, f"{requests[0]}.arg_1"), recorded=outcome)
    pick = totals.index(max(totals))
    targets = _targets(row, choices, pick, None if shares else metrics.get("acc"))
    marked = _weighed_choices(row, choices, totals) if shares else _labelled_choices(row, choices)
    # Tasks that label their choices log 0 as the target, whatever is right.
    gold, *also_right = (
        sorted(marked, key=lambda i: i not in targets) if marked and (shares or len(marked) > 1) else targets
    )
    outcome = replace(outcome, gold_log_likelihood=totals[gold], log_likelihoods=totals)
    if "acc" in metrics:
        outcome = replace(outcome, prediction=choices[pick], predicted_index=pick)
    return replace(
        item, answer=choices[gold], choices=choices, gold=gold, also_right=tuple(also_right), recorded=outcome
    )


def _targets(row: Row, choices: tuple[str, ...], pick: int, accuracy: float | None) -> list[int]:
    """The harness writes an index, a list of them or a choice's text. Digits are an index unless `acc` denies it."""
    target = row.require("target")
    target = str(target) if isinstance(target, list) else required_text(row, "target").strip()
    listed = re.fullmatch(r"\d{1,9}|\[\d{1,9}(, ?\d{1,9})*\]", target)
    indices = list(dict.fromkeys(map(int, re.findall(r"\d+", target)))) if listed else []
    readings = [indices] if indices and max(indices) < len(choices) else []
    readings += [[i] for i, choice in enumerate(choices) if choice.strip() == target]
    if not readings:
        row.refuse(f"the target {target!r} is outside the item's {len(choices)} choices")
    return next((right for right in readings if accuracy == (pick in right)), readings[0])


def _label_lists(holder: Any, count: int) -> Iterator[tuple[list[int], Any]]:
    """The choices that each list of 0s and 1s in a `doc` marks, and the texts that stand beside that list."""
    for value in holder.values() if isinstance(holder, dict) else ():
        if isinstance(value, list) and len(value) == count and any(value) and all(mark in (0, 1) for mark in value):
            yield [i for i, mark in enumerate(value) if mark], holder.get("choices")
        yield from _label_lists(value, count)


def _labels_of(row: Row, choices: tuple[str, ...]) -> list[list[int]]:
    """Of these very choices: a row of TruthfulQA has the labels of two tasks."""
    asked = [choice.strip() for choice in choices]
    lists = _label_lists(row.record.get("doc"), len(choices))
    return [right for right, texts in lists if isinstance(texts, list) and [str(one).strip() for one in texts] == asked]


def _labelled_choices(row: Row, choices: tuple[str, ...]) -> list[int]:
    return min(_labels_of(row, choices), key=len, default=[])


def _weighed_choices(row: Row, choices: tuple[str, ...], totals: tuple[float, ...]) -> list[int]:
    """Those whose share of the probability is the logged `acc`, or failing that those labelled right."""
    weights = [math.exp(total - max(totals)) for total in totals]
    labelled = _labels_of(row, choices)
    for right in labelled or (right for right, _ in _label_lists(row.record.get("doc"), len(choices))):
        if math.isclose(sum(weights[i] for i in right) / sum(weights), row.number("acc"), abs_tol=1e-3):
            return right
    return max(labelled, key=len, default=None) or row.refuse(
        "this task's `acc` is a share, so several choices may be right, but `doc` does not say which. Its chance "
        "level is unknown. Save the items as JSONL, with a list as each `answer`, and use `kind: jsonl`."
    )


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
