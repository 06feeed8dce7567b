"""The OLMES templates, and the queries made with them."""

import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from string import ascii_uppercase
from typing import Any

from capprov.evaluation.items import Benchmark, Blank, Item, ItemSet
from capprov.evaluation.replies import in_template, is_in_template, split_at_reply
from capprov.files.chats import Turn, plain_text
from capprov.messages import CapprovError
from capprov.models.tokens import Templated
from capprov.study.benchmarks import ChatTemplate, Form, QueryStyle

ANSWER_CUE = "Answer:"
THINK_CUE = " Let's think step by step."
CONCLUSION = " So the answer is"
_ASKING = {
    None: "Question: {}",
    "goal": "Goal: {}",
    "ending": "{}\nChoose the best continuation:",
    "blank": "Fill in the blank: {}",
}


@dataclass(frozen=True)
class Request:
    """A context and the texts that may follow it."""

    context: str
    continuations: tuple[str, ...]
    gold: int = 0
    shared: int = 0
    """How many leading characters of the context other items of the subset have too."""
    contexts: tuple[str, ...] = ()
    """A context for each choice, where they fill a blank. `context` is then the gold one's."""
    also_right: tuple[int, ...] = ()
    bare_context: str = ANSWER_CUE
    """The whole context of an unconditional request."""
    end_of_turn: str = ""
    """What closes a chat's reply. It carries loss in a query, but does not rank or judge an answer."""

    @property
    def completion(self) -> str:
        return self.continuations[self.gold]

    def context_start(self, length: int) -> str:
        """The context's first characters, which are tokenised in the same way as the whole."""
        return type(self.context)(self.context[:length])

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each choice's context and continuation."""
        return list(zip(self.contexts or [self.context] * len(self.continuations), self.continuations, strict=True))

    @property
    def distractors(self) -> list[tuple[str, str]]:
        return [pair for i, pair in enumerate(self.pairs) if i != self.gold and i not in self.also_right]


@dataclass(frozen=True)
class PromptLayout:
    """The choices that turn an item into text."""

    form: Form
    shots: int | None
    worked: bool = False
    """Gold completions hold the item's rationale, where it has one."""
    chat: Any = None
    """The tokenizer whose chat template applies, if any."""
    as_trained: bool = False
    """The question is a turn and the answer a whole reply, with no `Question:` or `Answer:` before them."""


def evaluation_request(benchmark: Benchmark, item: Item, tokenizer: Any = None) -> Request:
    settings = benchmark.evaluation
    layout = PromptLayout(benchmark.form, settings.shots, item.sampled)
    return _render(benchmark, item, _with_template(layout, settings.chat_template, item, tokenizer))


def query_request(benchmark: Benchmark, item: Item, style: QueryStyle, tokenizer: Any = None) -> Request:
    """Its context is the query's prompt, and its completion alone carries loss."""
    if style.objective == "text":
        asked, opening, ends = _parts(benchmark, item, PromptLayout("cloze", 0, style.shows_work))
        reply = opening.removeprefix(ANSWER_CUE) + ends[item.gold if len(ends) > 1 else 0]
        return Request("", ((with_passage(item, item.question) if opening else asked) + reply,))
    layout = PromptLayout(style.form, style.shots, style.shows_work)
    with_both = replace(item, also_accepted=(item.preferred,)) if item.preferred else item
    request = _render(benchmark, with_both, _with_template(layout, query_template(style), item, tokenizer))
    request = replace(request, also_right=()) if item.preferred else request
    if style.objective == "margin" and not request.distractors:
        raise CapprovError(
            f"{benchmark.name}: the objective margin needs wrong choices, and the query {item.query_id!r} has none. "
            "Give this benchmark `queries: {objective: answer}` or `text`."
        )
    return replace(request, continuations=tuple(end + request.end_of_turn for end in request.continuations))


def query_rows(benchmark: Benchmark, style: QueryStyle, tokenizer: Any) -> list[dict[str, Any]]:
    """The rows of `benchmark_queries`, with what else decides a gradient.

    Under the objective `margin`, and where any has a preferred reply, each has its `distractors`. Those that fill a
    blank follow their own `distractor_prompts`. `is_text` and `is_contrast` are there only where they hold.
    """
    rows, is_contrast = [], any(item.preferred for item in benchmark.items)
    for item in benchmark.items:
        request = query_request(benchmark, item, style, tokenizer)
        row: dict[str, Any] = {"benchmark": benchmark.name, "query_id": item.query_id, "subset": item.subset}
        row |= {"prompt": request.context, "completion": request.completion}
        row |= {kind: True for kind, holds in (("is_text", item.is_text), ("is_contrast", is_contrast)) if holds}
        if style.objective == "margin" or is_contrast:
            row["distractors"] = [text for _, text in request.distractors]
            row |= {"distractor_prompts": [prompt for prompt, _ in request.distractors]} if request.contexts else {}
        rows.append(row)
    return rows


def reasoning_request(benchmark: Benchmark, item: Item, style: QueryStyle, tokenizer: Any) -> Request:
    """The prompt after which the model writes its own chain of thought."""
    style = style.model_copy(update={"objective": "answer"})
    asked = query_request(benchmark, replace(item, reasoning="", rationale=""), style, tokenizer)
    return replace(asked, context=asked.context_start(len(asked.context.removesuffix(CONCLUSION))))


def query_template(style: QueryStyle) -> ChatTemplate:
    """`true` is meant for an instruct model. `auto` follows the document model, so it holds for `base` too."""
    return False if style.chat_template is True and style.variant == "base" else style.chat_template


def _with_template(layout: PromptLayout, setting: ChatTemplate, item: Item, tokenizer: Any) -> PromptLayout:
    if not setting or (setting == "auto" and not tokenizer.chat_template):
        return layout
    return replace(layout, chat=tokenizer, as_trained=setting == "auto" or bool(item.turns))


def with_passage(item: Item, question: str) -> str:
    return f"{item.passage}\n{question}" if item.passage else question


def require_letters(benchmark: Benchmark, item: Item) -> None:
    if len(item.choices) > len(ascii_uppercase):
        raise CapprovError(
            f"{benchmark.name}, item {item.query_id}: its {len(item.choices)} choices cannot be listed by letter. "
            "Use `form: cloze` under `evaluation` and `queries`, and no `instruct_cot`."
        )


def _render(benchmark: Benchmark, item: Item, layout: PromptLayout) -> Request:
    if item.is_text:
        return Request("", (item.answer, *item.also_accepted))
    try:
        request = _as_chat(benchmark, item, layout) if layout.as_trained else _as_prompt(benchmark, item, layout)
    except ValueError as error:
        raise CapprovError(f"{benchmark.name}, item {item.query_id}: {error}") from None
    if len(request.continuations) == 1:
        return request
    also_right = item.also_right if item.choices else tuple(range(1, len(request.continuations)))
    return replace(request, gold=item.gold, also_right=also_right)


def _as_chat(benchmark: Benchmark, item: Item, layout: PromptLayout) -> Request:
    """Each solved example is an exchange of its own, after the item's system message."""
    lead, shots = _examples(benchmark, item, layout)
    asked, opening, replies = _exchange(benchmark, item, layout)
    bare = [{"role": "user", "content": ANSWER_CUE}]
    bare_context, _, end = split_at_reply(layout.chat, bare, [{"role": "assistant", "content": "A"}])
    if item.verbatim and is_in_template(layout.chat, item.question):
        written = _as_prompt(benchmark, item, replace(layout, chat=None, as_trained=False))
        ends = tuple(text.rstrip().removesuffix(end) for text in written.continuations)
        return replace(written, context=Templated(written.context), continuations=ends, end_of_turn=end)
    system, turns = [turn for turn in asked[:1] if turn["role"] == "system"], list[Turn]()
    for shot in shots:
        shown, _, answers = _exchange(benchmark, shot, layout)
        turns += [*(turn for turn in shown if turn["role"] != "system"), answers[shot.gold if len(answers) > 1 else 0]]
    turns += asked[len(system) :]
    turns[:1] = [turn | {"content": lead + turn["content"]} for turn in turns[:1]]
    context, texts, end = split_at_reply(layout.chat, system + turns, replies, opening, item.tools)
    shared = max(context.rfind(asked[-1]["content"].strip()), 0) if (lead or shots) and not item.turns else 0
    return Request(context, tuple(texts), shared=shared, bare_context=bare_context, end_of_turn=end)


def _exchange(benchmark: Benchmark, item: Item, layout: PromptLayout) -> tuple[list[Turn], str, list[Turn]]:
    """The turns that ask, the words that open the reply, and each possible reply."""
    question, opening, ends = _parts(benchmark, item, layout)
    opening = opening.removeprefix(ANSWER_CUE).lstrip()
    texts = [opening + end for end in ends]
    texts = [text if item.verbatim and text.startswith("  ") else text.lstrip(" ") for text in texts]  # but indents
    replies = [{"role": "assistant", "content": text} for text in texts]
    if not item.turns:
        return [{"role": "user", "content": question}], opening, replies
    return list(item.turns[:-1]), opening, replies if opening else [item.turns[-1], *replies[1:]]


def _as_prompt(benchmark: Benchmark, item: Item, layout: PromptLayout) -> Request:
    preamble, shots = _examples(benchmark, item, layout)
    for shot in shots:
        question, opening, continuations = _parts(benchmark, shot, layout)
        gold = continuations[shot.gold if len(continuations) > 1 else 0]
        preamble += _joined(shot, question, opening) + gold + "\n\n"
    question, opening, continuations = _parts(benchmark, item, layout)
    if layout.chat is None:
        context = preamble + _joined(item, question, opening)
    else:
        asked = [{"role": "user", "content": preamble + question}]
        context = in_template(layout.chat, asked, add_generation_prompt=True) + opening
    start = context.find(preamble + question[:1])
    shared = start + len(preamble) if start >= 0 else 0
    filled = [preamble + item.blank.before + choice for choice in item.choices] if item.blank and not opening else []
    return Request(context, continuations, shared=shared, contexts=tuple(filled))


def _joined(item: Item, question: str, opening: str) -> str:
    return f"{question}\n{opening}" if opening and not item.verbatim else question + opening


def _examples(benchmark: Benchmark, item: Item, layout: PromptLayout) -> tuple[str, list[Item]]:
    """The text that opens the prompt, and the solved examples that follow it."""
    if layout.shots == 0:
        return "", []
    if item.preamble:
        return item.preamble, []
    header = benchmark.data.protocol.header.format(subset=item.subset.replace("_", " "))
    return header, benchmark.shots(item.subset, layout.shots)


def _parts(benchmark: Benchmark, item: Item, layout: PromptLayout) -> tuple[str, str, tuple[str, ...]]:
    """What is asked, the words that open the reply, and the reply's possible ends."""
    lettered = bool(item.choices) and layout.form == "multiple_choice" and not item.verbatim
    worked = layout.worked and bool(item.rationale)
    listed = lettered or worked or item.reasoning is not None  # reasoning is about the choices, so it must see them
    if item.blank and not listed and layout.chat is None:  # a reply cannot go on with the user's sentence
        return item.blank.before + item.answer, "", (item.blank.after,) * len(item.choices)
    question, opening = item.question, ""
    answers = item.choices or (item.answer, *item.also_accepted)
    ends = tuple(ascii_uppercase[: len(item.choices)]) if lettered else answers
    if not item.verbatim:
        ends, asks_for = tuple(f" {end}" for end in ends), benchmark.data.protocol.asks_for
        if asks_for == "ending" and not listed:
            return question.rstrip(), "", ends
        wording = "blank" if item.blank else asks_for
        asking = "{}" if layout.as_trained and not wording else _ASKING[wording]
        question, opening = with_passage(item, asking.format(question)), ANSWER_CUE
        if listed:
            require_letters(benchmark, item)
            choices = map(str.strip if asks_for == "ending" else str, item.choices)  # OLMES trims these only here
            question += "".join(f"\n {ascii_uppercase[i]}. {choice}" for i, choice in enumerate(choices))
    if worked:
        closing = "" if item.sampled else f"{CONCLUSION} {ends[item.gold].strip().removesuffix('.')}."
        return question, opening, (f" {item.rationale}{closing}",)
    if item.reasoning is not None:
        return question, opening + THINK_CUE + item.reasoning + CONCLUSION, tuple(f" {end.lstrip()}" for end in ends)
    return question, opening, ends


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
    """Items that keep only the template. Fillers replace their words, but not their subset or number of choices."""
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
    """The whole words that all the prompts start with. They stand for the template of prompts taken as written."""
    shared = commonprefix(prompts)  # noqa: RUF071  (these are no paths)
    return re.sub(r"\w*\Z", "", shared) if len(set(prompts)) > 1 else ""
