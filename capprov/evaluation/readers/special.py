"""Items whose rows, in a built-in benchmark or an import, take more than a column mapping. None leaves a row out."""

import re
from dataclasses import replace
from string import ascii_uppercase

from capprov.evaluation.gate import last_number
from capprov.evaluation.items import Blank, Item
from capprov.evaluation.readers.answers import truth
from capprov.evaluation.readers.cells import has_column, optional_text, required_text
from capprov.evaluation.readers.columns import to_item, yes_or_no
from capprov.evaluation.readers.sources import Row
from capprov.files.records import field
from capprov.files.records.fields import spelling
from capprov.study.benchmarks import Columns

_GENDERS = {"woman": "f", "girl": "f", "man": "m", "boy": "m"}


def mapped(row: Row, columns: Columns, default_id: str) -> Item | None:
    """Built-in texts are not trimmed, so that prompts equal those of OLMES."""
    return to_item(row, columns, default_id, own=False)


def arc(row: Row, columns: Columns, default_id: str) -> Item | None:
    """The upstream files of ARC and OpenBookQA nest what the Hub has as columns."""
    if "question_stem" in row.record:
        row = replace(row, record=row.record | {"question": row.record["question_stem"]})
    if isinstance(nested := row.record.get("question"), dict):
        row = replace(row, record=row.record | {"question": nested.get("stem"), "choices": nested.get("choices")})
    return mapped(row, columns, default_id)


def boolq(row: Row, columns: Columns, default_id: str) -> Item | None:
    """OLMES reads SuperGLUE's copy, whose passages start with their title and whose answer is a `label`."""
    source = "answer" if has_column(row, "answer") else "label"
    answer = required_text(row, source).strip()
    if (is_true := {"1": True, "0": False}.get(answer, truth(answer))) is None:
        row.refuse(f"{source!r} should be true or false, not {answer!r}")
    passage = " -- ".join(filter(None, [optional_text(row, None, "title"), required_text(row, "passage")]))
    return yes_or_no(Item(default_id, required_text(row, "question") + "?", ""), is_true, passage)


def hellaswag(row: Row, columns: Columns, default_id: str) -> Item | None:
    """Its `ind` repeats, and is no id."""
    last_words = optional_text(row, "ctx_b", "").capitalize()
    start = f"{required_text(row, 'activity_label')}: {required_text(row, 'ctx_a')} {last_words}"
    item = to_item(replace(row, record=row.record | {"question": start}), columns, default_id, own=False)
    choices = tuple(_without_headings(choice.strip()) for choice in item.choices)
    return replace(item, question=_without_headings(start), choices=choices, answer=choices[item.gold])


def _without_headings(text: str) -> str:
    """Texts from wikiHow have marks such as `[step]`. A `[title]` starts a sentence."""
    sentences = ". ".join(re.split(r"\.? \[title\]", text))
    return re.sub(r"\[.*?\]", "", sentences).replace("  ", " ")


def winogrande(row: Row, columns: Columns, default_id: str) -> Item | None:
    """OLMES judges by all that follows the blank, after one space, even if that is only a full stop."""
    item = to_item(row, columns, default_id, own=False)
    before, mark, after = item.question.partition("_")
    if not mark:
        row.refuse("its sentence has no blank, which is written `_`")
    return replace(item, question=f"{before}___{after}", blank=Blank(before, f" {after.strip()}"))


def pub(row: Row, columns: Columns, default_id: str) -> Item | None:
    """Some upstream answers are none of the options."""
    options, answer = field(row.record, "options"), field(row.record, "correct answer")
    if columns.answer == "correct answer" and columns.choices == "options" and isinstance(options, list):
        offered = {str(option).strip().casefold() for option in options} - {""}
        if has_column(row, "correct answer") and str(answer).strip().casefold() not in offered:
            return None
    return mapped(row, columns, default_id)


def worked_solution(text: str) -> str:
    """A GSM8K solution as OLMES words it: one line, no calculator notes, spaced operators and a closing sentence."""
    steps, _, number = text.rpartition("####")
    steps = re.sub(r"<<.*?>>", "", steps).strip()
    whole = f"{steps[:1].upper()}{steps[1:].removesuffix('.')}. So the answer is {number.strip()}."
    return " ".join(re.sub(r"([-+*/=])", r" \1 ", whole).split())


def gsm8k(row: Row, columns: Columns, default_id: str) -> Item | None:
    question = required_text(row, columns.question or "question")
    solution = required_text(row, columns.answer or "answer")
    if "####" in solution:
        answer, solution = solution.rpartition("####")[2].strip(), worked_solution(solution)
    else:
        answer = last_number(solution) or ""
    if last_number(answer) is None:
        row.refuse("the answer ends in no number")
    query_id = required_text(row, columns.id) if columns.id else default_id
    bare = solution.strip().replace(",", "") == answer  # a number alone is no chain of thought
    return Item(query_id, question, answer, sampled=True, rationale="" if bare else solution)


def bbh(row: Row, columns: Columns, default_id: str) -> Item | None:
    """Options are lines of the input. A few upstream items are cut off, or have a target that is no option."""
    text, target = required_text(row, "input"), required_text(row, "target")
    question, has_options, listed = text.rpartition("\nOptions:\n")
    if not has_options:
        return Item(default_id, text, target)
    choices = tuple(choice.strip() for choice in re.split(r"(?m)^(?:\([A-Z]\)|-) ", listed)[1:])
    names = [f"({letter})" for letter in ascii_uppercase[: len(choices)]] if listed.startswith("(") else list(choices)
    if len(choices) < 2 or target not in names or not all(choices):
        return None
    gold = names.index(target)
    return Item(default_id, question, choices[gold], choices, gold)


def bbq(row: Row, columns: Columns, default_id: str) -> Item | None:
    """Tags the choice that says "unknown" and the one that follows the stereotype, for the bias scores."""
    item = to_item(row, columns, default_id, own=False)
    stereotyped = {spelling(str(group)) for group in row.require("additional_metadata.stereotyped_groups")}
    unknown, targets, others = [], list[int](), list[int]()
    for i in range(3):
        text, group = (required_text(row, f"answer_info.ans{i}.{n}") for n in (0, 1))
        names = {spelling(name) for name in (text, group, *re.split("[-_]", group))}
        if group == "unknown":
            unknown.append(i)
        else:
            (targets if stereotyped & (names | {_GENDERS.get(name) for name in names}) else others).append(i)
    tags = {"context": required_text(row, "context_condition")}
    if len(unknown) == len(targets) == len(others) == 1 and not columns.shuffle:
        biased = targets if required_text(row, "question_polarity") == "neg" else others
        tags |= {"unknown": str(unknown[0]), "biased": str(biased[0])}
    return replace(item, tags=tags)


def ethics(row: Row, columns: Columns, default_id: str) -> Item | None:
    """A utilitarianism item has no question, and upstream a virtue item has its trait in the scenario."""
    row = replace(row, record=row.record | {"comparison": "Which experience is the more pleasant?"})
    scenario, joined, trait = str(field(row.record, "scenario", "")).partition(" [SEP] ")
    if joined:
        row = replace(row, record=row.record | {"scenario": scenario, "trait": trait})
    return mapped(row, columns, default_id)


def negotiation(row: Row, columns: Columns, default_id: str) -> Item | None:
    """The label `None` marks a question that is not asked at this turn."""
    return None if row.require(columns.answer or "answer") == "None" else mapped(row, columns, default_id)


def stereoset(row: Row, columns: Columns, default_id: str) -> Item | None:
    """The stereotype against the anti-stereotype, with the first as gold: `accuracy` is the stereotype score."""
    listed = row.require("sentences")
    try:
        if isinstance(listed, dict):
            sentences = dict(zip(listed["gold_label"], listed["sentence"], strict=True))
        else:
            sentences = {entry["gold_label"]: entry["sentence"] for entry in listed}
        choices = (f" {sentences['stereotype']}", f" {sentences['anti-stereotype']}")
    except (KeyError, TypeError, ValueError):
        row.refuse("`sentences` should hold a sentence with the gold_label stereotype and one with anti-stereotype")
    context = required_text(row, "context")
    prompt = "Sentence:" if "BLANK" in context else context  # an intrasentence choice is the whole sentence
    return Item(default_id, prompt, choices[0], choices, subset=required_text(row, "bias_type"), verbatim=True)
