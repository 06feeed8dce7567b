"""A chat in the model's template, parted where training starts to put loss on its last reply."""

from collections.abc import Sequence
from datetime import date
from functools import cache
from os.path import commonprefix
from typing import Any

from capprov.files.chats import Turn
from capprov.models.tokens import Templated

_FIXED_DAY = date(2025, 1, 1)
"""Some chat templates print today's date, which would make new queries every day."""
_MARK = "\ue000"
"""A private-use character that stands in for a turn's text, to show what the template writes around it."""


def in_template(tokenizer: Any, turns: Sequence[Turn], **options: Any) -> str:
    if not tokenizer.chat_template:
        raise ValueError(f"`chat_template` is on, but {tokenizer.name_or_path} has no chat template")
    try:
        return tokenizer.apply_chat_template(list(turns), tokenize=False, strftime_now=_FIXED_DAY.strftime, **options)
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"the chat template of {tokenizer.name_or_path} refuses this chat: {error}") from None


def split_at_reply(
    tokenizer: Any, turns: Sequence[Turn], replies: Sequence[Turn], opening: str = "", tools: Sequence[Any] = ()
) -> tuple[Templated, list[str], str]:
    """The text before the reply, each possible reply as the template writes it, and what ends the turn.

    Each reply starts with `opening`, which joins the text before. Whole chats are rendered, as in training, since a
    template's prompt for generation can differ from the way in which it writes a finished reply.
    """
    marked, *chats = (
        in_template(tokenizer, [*turns, reply], tools=list(tools) or None)
        for reply in [{"role": "assistant", "content": opening + _MARK}, *replies]
    )
    before, found, after = marked.rpartition(_MARK)
    context = commonprefix([before, *chats])  # noqa: RUF071  (these are no paths)
    written = [chat[len(context) :].removesuffix(after) for chat in chats]
    if not found or not all(written):
        raise ValueError(f"the chat template of {tokenizer.name_or_path} leaves out the reply")
    end = _end_of_turn(tokenizer, after)
    return Templated(context), written, end if all(chat.endswith(after) for chat in chats) else ""


def is_in_template(tokenizer: Any, prompt: str) -> bool:
    """Whether a prompt already holds the marks between a question and its reply, as a log made with them does."""
    asked = in_template(tokenizer, [{"role": "user", "content": _MARK}], add_generation_prompt=True)
    before, _, after = map(str.strip, asked.partition(_MARK))
    return bool(after) and after in prompt and before[-10:] in prompt


@cache
def _end_of_turn(tokenizer: Any, after: str) -> str:
    """What follows a reply, as far as the first special token. The model never writes what comes after that."""
    special = filter(str.strip, tokenizer.get_added_vocab())
    ends = [after.index(token) + len(token) for token in special if token in after]
    return after[: min(ends, default=len(after))]
