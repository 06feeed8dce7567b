"""Items and results from the logs of two other harnesses: OLMES, and lm-evaluation-harness with `--log_samples`."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from capprov.evaluation.gate import last_number, sample_metrics
from capprov.evaluation.items import Item, ItemSet, Outcome, Protocol
from capprov.evaluation.readers.choices import list_in_cell, require_choice_count
from capprov.evaluation.readers.sources import Row, file_name, file_rows, find_files, read_document, within_limits
from capprov.evaluation.readers.special import worked_solution
from capprov.files.records import field
from capprov.files.records.fields import texts_in
from capprov.messages import CapprovError
from capprov.study.benchmarks import AccuracyMetric

_REQUESTS = re.compile(r"requests\.jsonl(\.\w+)?$")
_UNCONDITIONAL_IDS = 1_000_000
"""OLMES adds this to the `doc_id` of an unconditional request."""
_SAMPLES = re.compile(r"samples_(.+?)(?:_\d{4}-\d\d-\d\dT[\d.-]+)?\.jsonl(?:\.\w+)?")
_ACCURACIES = ("acc", "exact_match", "acc_norm", "acc_mutual_info")
"""The first of these that an item of lm-eval has decides whether it is correct."""
_CLOSING_CUE = re.compile(r"\n[^\n]{1,20}:$")
_OPENING = re.compile(r"\s*([^\n:]{1,20}:|\S+ ?\S*|)")
"""A label such as `Question:`, or else the first two words."""
_GAP = "\n\n"


def _add_task(tasks: dict[str, str], task: str, file: str) -> None:
    if tasks.setdefault(task, file) != file:
        raise CapprovError(f"{file}: the task {task!r} is also in {tasks[task]}. Name one of them in `path`.")


def _asked(row: Row, subset: str, context: str, question: Any = None) -> Item:
    """An item with no answer yet. `question` is the end of the logged `context`, if the log says what that is."""
    if not (question and context.endswith(question)):
        question = _bare_question(context, row.record.get("doc"))
    query_id = f"{subset}/" * bool(subset) + str(row.whole_number("doc_id"))
    return Item(query_id, question, "", subset=subset, verbatim=True, preamble=context.removesuffix(question))


def _require_choices(row: Row, contexts: Sequence[Any]) -> None:
    """Refuses an item's requests unless they are one context with a fair number of continuations."""
    if any(context != contexts[0] for context in contexts):
        row.refuse("an item's requests differ in their context, and only choices of continuation can be imported")
    if len(contexts) > 1:
        require_choice_count(row, len(contexts))


def _is_number(answer: str) -> bool:
    return last_number(answer) == answer.replace(",", "")


def read_olmes(path: str) -> ItemSet:
    """Each requests file is a task. Its predictions and metrics files are looked for beside it."""
    found = find_files(path)
    files = [
        file for file in found if _REQUESTS.search(file) or (found == [path] and "predictions" not in file_name(file))
    ]
    if not files:
        raise CapprovError(f"{path}: no requests.jsonl here. OLMES writes it with --save-raw-requests true.")
    items, metrics, tasks = list[Item](), set(), dict[str, str]()
    for file in files:
        documents: dict[int, list[Row]] = {}
        for row in within_limits(file_rows(file)):
            if (doc_id := row.whole_number("doc_id")) < _UNCONDITIONAL_IDS:
                documents.setdefault(doc_id, []).append(row)
        if not documents:
            raise CapprovError(f"{file}: it holds no requests")
        _add_task(tasks, task := next(iter(documents.values()))[0].text("task_name"), file)
        own = {doc_id: _olmes_item(rows, task if len(files) > 1 else "") for doc_id, rows in documents.items()}
        siblings, start = find_files(file.removesuffix(file_name(file)) or "."), _REQUESTS.sub("", file)
        settings = [sibling for sibling in siblings if sibling in (f"{start}metrics.json", f"{start}config.json")]
        metrics.add(metric := _olmes_metric(settings, next(iter(own.values()))))
        predictions = [sibling for sibling in siblings if sibling.startswith(f"{start}predictions.jsonl")]
        items += _with_predictions(own, predictions[0], metric) if predictions else own.values()
    if len(metrics) > 1 or len({item.recorded is None for item in items}) > 1:
        raise CapprovError(f"{path}: its tasks differ in their metric, or only some have predictions. Narrow `path`.")
    cloze_metric: Any = metric if metric in get_args(AccuracyMetric) else "acc_raw"
    protocol = Protocol(form="cloze", cloze_metric=cloze_metric, macro=len(files) > 1)
    return ItemSet(tuple(items), (), protocol, metric if items[0].recorded else None)


def _olmes_item(rows: list[Row], subset: str) -> Item:
    first = rows[0]
    item = _asked(first, subset, first.text("request.context"), first.get("doc.query"))
    if "generate" in first.text("request_type"):
        answer, solution = first.text("label"), first.get("request.continuation") or str(first.get("doc.answer") or "")
        rationale = worked_solution(solution) if "####" in solution else solution.strip()
        return replace(item, answer=f" {answer}", sampled=_is_number(answer), rationale=rationale)
    rows = sorted(rows, key=lambda row: row.whole_number("idx"))
    for position, row in enumerate(rows):
        if row.whole_number("idx") != position:
            row.refuse(f"the request with idx {position} of this item is missing or repeated")
    _require_choices(first, [row.require("request.context") for row in rows])
    choices, listed = tuple(row.text("request.continuation") for row in rows), first.get("doc.choices")
    if isinstance(listed, list) and len(listed) > len(choices):
        rows[-1].refuse(f"this item has {len(listed)} choices but {len(choices)} requests")
    if not 0 <= (gold := first.whole_number("label")) < len(choices):
        first.refuse(f"the label {gold} is outside the item's {len(choices)} choices")
    return replace(item, answer=choices[gold], choices=choices if len(choices) > 1 else (), gold=gold)


def _olmes_metric(settings_files: list[str], item: Item) -> str:
    if not item.choices:
        return "pass@1" if item.sampled else "exact_match"
    named = read_document(settings_files[0]).get("task_config.primary_metric") if settings_files else None
    if named in get_args(AccuracyMetric):
        return str(named)
    return "acc_raw" if item.choices[:2] == (" A", " B") else "acc_per_char"


def _with_predictions(items: dict[int, Item], file: str, metric: str) -> list[Item]:
    outcomes = {}
    for row in file_rows(file):
        doc_id = row.whole_number("doc_id")
        if doc_id not in items or doc_id in outcomes:
            row.refuse(f"doc_id {doc_id} is repeated, or is not in the requests file")
        outcomes[doc_id] = _olmes_outcome(row, items[doc_id], metric)
    if missing := sorted(items.keys() - outcomes.keys()):
        raise CapprovError(f"{file}: {len(missing)} items have no prediction, the first being doc_id {missing[0]}")
    return [replace(item, recorded=outcomes[doc_id]) for doc_id, item in items.items()]


def _olmes_outcome(row: Row, item: Item, metric: str) -> Outcome:
    if not item.choices:
        outputs = row.get("model_output") or []
        samples = tuple(text for output in outputs if isinstance(text := field(output, "continuation"), str))
        name = "pass_at_1" if row.get("metrics.pass_at_1") is not None else "exact_match"
        score = row.number(f"metrics.{name}")
        metrics = (sample_metrics(samples, item.answer) if item.sampled else {}) | {metric: score}
        prediction = last_number(samples[0]) if samples and item.sampled else next(iter(samples), None)
        return Outcome(item.query_id, item.subset, score, prediction, metrics=metrics, samples=samples)
    if row.whole_number("label") != item.gold:
        row.refuse("its label differs from that in the requests file, so the two are from different runs")
    names = [name for name in get_args(AccuracyMetric) if name == metric or row.get(f"metrics.{name}") is not None]
    metrics = {name: row.number(f"metrics.{name}") for name in names}
    totals = tuple(row.number(f"model_output.{i}.sum_logits") for i in range(len(item.choices)))
    pick = row.whole_number(f"metrics.predicted_index_{metric.removeprefix('acc_')}")
    if not 0 <= pick < len(item.choices):
        row.refuse(f"the prediction {pick} is outside the item's {len(item.choices)} choices")
    prediction = item.choices[pick]
    return Outcome(item.query_id, item.subset, metrics[metric], prediction, pick, totals[item.gold], totals, metrics)


def read_lm_eval(path: str) -> ItemSet:
    """Each samples file is a task. Of a task's filters, the first counts."""
    found, tasks = find_files(path), dict[str, str]()
    for file in found:
        if match := _SAMPLES.fullmatch(file_name(file)):
            _add_task(tasks, match[1], file)
    if not tasks and found != [path]:
        raise CapprovError(f"{path}: no samples_<task>_<time>.jsonl here. lm-eval writes it with --log_samples.")
    items, notes, metrics = [], set(), set()
    for task, file in (tasks or {"": path}).items():
        rows = within_limits(file_rows(file))
        filters = list(dict.fromkeys(str(row.get("filter")) for row in rows))
        if len(filters) > 1:
            notes.add(f"Its results are those of the filter {filters[0]}.")
        own: dict[int, Item] = {}
        shares = any(0 < row.number("acc") < 1 for row in rows if "acc" in row.record)
        for row in rows:
            if str(row.get("filter")) == filters[0]:
                if (doc_id := row.whole_number("doc_id")) in own:
                    row.refuse(f"doc_id {doc_id} is repeated")
                own[doc_id] = _lm_eval_item(row, task if len(tasks) > 1 else "", shares)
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


def _lm_eval_item(row: Row, subset: str, shares: bool) -> Item:
    """With `shares`, the task's `acc` is the share of probability on the right choices."""
    item = _asked(row, subset, row.text("arguments.gen_args_0.arg_0"))
    metrics = {name: row.number(name) for name in _accuracies(row)}
    outcome = Outcome(item.query_id, subset, next(iter(metrics.values())), metrics=metrics)
    if not isinstance(row.require("arguments.gen_args_0.arg_1"), str):
        return _generated(row, item, outcome)
    # acc_mutual_info adds requests with no context.
    requests = [f"arguments.{key}" for key in row.require("arguments") if row.require(f"arguments.{key}.arg_0")]
    _require_choices(row, [row.require(f"{request}.arg_0") for request in requests])
    choices = tuple(row.as_text(row.require(f"{request}.arg_1"), "a choice") for request in requests)
    totals = tuple(row.number(f"filtered_resps.{i}.0") for i in range(len(choices)))
    if len(choices) == 1:
        outcome = replace(outcome, gold_log_likelihood=totals[0], log_likelihoods=totals)
        return replace(item, answer=row.text(f"{requests[0]}.arg_1"), recorded=outcome)
    pick = totals.index(max(totals))
    targets = _targets(row, choices, pick, None if shares else metrics.get("acc"))
    marked = _marked_in_doc(row, choices, totals, shares)
    # Tasks that label their choices log 0 as the target, whatever is right.
    gold, *others = sorted(marked, key=lambda i: i not in targets) if shares or len(marked) > 1 else targets
    outcome = replace(outcome, gold_log_likelihood=totals[gold], log_likelihoods=totals)
    if "acc" in metrics:
        outcome = replace(outcome, prediction=choices[pick], predicted_index=pick)
    return replace(item, answer=choices[gold], choices=choices, gold=gold, also_right=tuple(others), recorded=outcome)


def _targets(row: Row, choices: tuple[str, ...], pick: int, accuracy: float | None) -> list[int]:
    """The harness writes an index, a list of them or a choice's text. Digits are an index unless `acc` denies it."""
    target = row.require("target")
    target = str(target) if isinstance(target, list) else row.text("target").strip()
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


def _marked_in_doc(row: Row, choices: tuple[str, ...], totals: tuple[float, ...], shares: bool) -> list[int]:
    """The choices that `doc` labels right. With `shares`, the labels that explain the logged `acc` come first."""
    asked, lists = [choice.strip() for choice in choices], list(_label_lists(row.record.get("doc"), len(choices)))
    # A row of TruthfulQA has the labels of two tasks.
    own = [right for right, texts in lists if isinstance(texts, list) and [str(one).strip() for one in texts] == asked]
    if not shares:
        return min(own, key=len, default=[])
    weights = [math.exp(total - max(totals)) for total in totals]
    for right in own or (right for right, _ in lists):
        if math.isclose(sum(weights[i] for i in right) / sum(weights), row.number("acc"), abs_tol=1e-3):
            return right
    return max(own, key=len, default=None) or row.refuse(
        "this task's `acc` is a share, so several choices may be right, but `doc` does not say which. Its chance "
        "level is unknown. Save the items as JSONL, with a list as each `answer`, and use `kind: jsonl`."
    )


def _generated(row: Row, item: Item, outcome: Outcome) -> Item:
    """A task that accepts several answers, such as TriviaQA, logs them as Python prints a list."""
    target = row.text("target")
    if target.startswith(("['", '["')) and (listed := list_in_cell(target)):
        target = row.with_columns(target=listed[0]).text("target")
    answer, samples = target.rpartition("####")[2].strip(), row.require("resps.0")
    samples = tuple(map(str, samples)) if isinstance(samples, list) else (str(samples),)
    return replace(
        item,
        answer=answer if item.question[-1].isspace() else f" {answer}",
        sampled=_is_number(answer),
        rationale=worked_solution(target) if "####" in target else "",
        recorded=replace(outcome, prediction=str(row.require("filtered_resps.0")), samples=samples),
    )


def _bare_question(context: str, document: Any) -> str:
    """A logged prompt without its solved examples. It has none unless an earlier block has the same closing cue.

    Both a solution and a question may have several paragraphs. The question starts at the first one after the last
    solution's cue that opens as a question does, or that holds a text of `document`, the item's logged row.
    """
    cue = _CLOSING_CUE.search(context)
    *solved, last = context[: cue.start()].split(cue[0]) if cue else [context]
    paragraphs = last.split(_GAP)[1:]
    if not (cue and solved and paragraphs):
        return context
    texts = [words for text in texts_in(document) if len(words := _words(text, 6)) > 5]  # not a number or a label
    is_own = [any(text in _words(paragraph) for text in texts) for paragraph in paragraphs]
    openings = [_opening(paragraph) for paragraph in solved[0].split(_GAP)]
    if not any(is_own):  # a paragraph above a label may then be the item's passage, unless some example has none
        after_solutions = {_opening(part.partition(_GAP)[2]) for part in solved[1:]}
        openings = [openings[0], *after_solutions.intersection(openings)]
    start = next((i for i, paragraph in enumerate(paragraphs) if is_own[i] or _opening(paragraph) in openings), 0)
    return _GAP.join(paragraphs[start:]) + context[cue.start() :]


def _opening(paragraph: str) -> str:
    return _OPENING.findall(paragraph)[0]


def _words(text: str, count: int | None = None) -> str:
    return " ".join(re.findall(r"\w+", text.casefold())[:count])
