"""A benchmark's items with their content taken out, so that only the prompt's template is left."""

import re
from dataclasses import replace
from os.path import commonprefix

from capprov.evaluation.items import Blank, Item, ItemSet
from capprov.evaluation.prompts import CONCLUSION
from capprov.files.chats import plain_text
from capprov.messages import CapprovError

_KEPT = ("gold", "also_right", "subset", "verbatim", "sampled", "preamble")
# Many fillers, so that what they share outweighs what any one of them says.
_QUESTIONS = (
    "N/A", "What is it?", "Which one?", "...", "Why is that?", "How so?", "None.", "Who was it?",
    "And then?", "Which of these is it?", "X", "What about this?", "Where?", "Is it so?", "Blank", "When was that?",
)  # fmt: skip
_ANSWERS = (
    "something", "that one", "N/A", "it", "a thing", "this", "someone", "either",
    "those", "nothing", "x", "the other", "whichever", "some", "anything", "the same",
)  # fmt: skip


def without_content(data: ItemSet) -> ItemSet:
    """Each filler takes the place of one item, and keeps its subset, its solved examples and its number of choices."""
    if data.items[0].is_text:
        raise CapprovError("texts have no prompt, so no template. Take `template` out of queries.compare_variants.")
    prompts = [item.question for item in data.items if item.verbatim]
    opening, ending = _shared_start(prompts), _shared_start([prompt[::-1] for prompt in prompts])[::-1]
    chat = data.items[0].turns
    system = [turn for turn in chat[:1] if all(item.turns[:1] == (turn,) for item in data.items)]
    system = [turn for turn in system if turn["role"] == "system"]
    items = []
    for number, question in enumerate(_QUESTIONS):
        item = data.items[number * len(data.items) // len(_QUESTIONS)]
        space = item.answer.removesuffix(item.answer.lstrip()) if item.verbatim else ""
        ends = tuple(space + _ANSWERS[(number + at) % len(_ANSWERS)] for at in range(len(item.choices) or 1))
        asked = opening + question + ending if item.verbatim else question
        kept = {name: getattr(item, name) for name in _KEPT}
        answer, choices = (ends[item.gold], ends) if item.choices else (ends[0], ())
        rationale = item.rationale and "It is so." + f"{CONCLUSION} {answer}." * item.sampled
        filler = Item(f"template-{number}", asked, answer, choices, rationale=rationale, **kept)
        if item.blank:
            blank = Blank(f"{question} ", f" {_QUESTIONS[number - 1]}")
            filler = replace(filler, question=blank.filled("___"), blank=blank)
        filler = replace(filler, passage=item.passage and _QUESTIONS[number - 2])
        if item.turns:  # a system message that every chat has is part of the template
            turns = (*system, {"role": "user", "content": asked}, {"role": "assistant", "content": answer})
            filler = replace(filler, turns=turns, passage=plain_text(system))
        items.append(filler)
    return replace(data, items=tuple(items), recorded_metric=None, notes=())


def _shared_start(prompts: list[str]) -> str:
    """In whole words. It stands for the template of prompts that are taken as written."""
    shared = commonprefix(prompts)  # noqa: RUF071  (these are no paths)
    return re.sub(r"\w*\Z", "", shared) if len(set(prompts)) > 1 else ""
