"""Chats and records of token ids, as the documents' model reads them and as a labelling model does."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import count
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from capprov.corpus.documents import Documents
from capprov.corpus.token_records import without_padding
from capprov.files.chats import REASONING_KEYS, Turn, as_text, plain_text, with_arguments
from capprov.files.records import field as record_field
from capprov.files.records.fields import unpacked
from capprov.files.tokenized import Tokenized
from capprov.messages import CapprovError, console
from capprov.models.tokens import LONG_TEXT_CHARS, all_token_ids

Write = Callable[[Sequence[Turn]], str]
"""Writes turns out as the chat was written. It raises ValueError if it does not take them."""
_MARK = "\U000f0000"
_NO_REPLIES = ("system", "developer", "user", "tool")


def replies(turns: Sequence[Turn]) -> list[int]:
    """The assistant's turns. A dialogue without one is all replies, but for the roles that never are."""
    own = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    return own or [at for at, turn in enumerate(turns) if turn["role"] not in _NO_REPLIES]


def tokens_of_turns(
    tokenizer: Any, encoding: Any, text: str, turns: Sequence[Turn], chosen: Sequence[int], write: Write
) -> np.ndarray:
    """Whether each token of the text's `encoding` is part of a chosen turn, or of the mark that ends it."""
    ids, (starts, ends) = encoding["input_ids"], np.array(encoding["offset_mapping"]).reshape(-1, 2).T
    marks = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    found, reached = np.zeros(len(ids), bool), np.maximum.accumulate(ends)  # an added EOS has no place in the text
    for begin, end in _spans(text, turns, chosen, write):
        first, after = np.searchsorted(reached, [begin, end], "right").tolist()
        after += bool(after < len(ids) and starts[after] < end)  # a token that lies across the end
        while after < len(ids) and ids[after] not in marks and not text[starts[after] : ends[after]].strip():
            after += 1
        found[first : after + (after < len(ids) and ids[after] in marks)] = True
    return found


def _spans(text: str, turns: Sequence[Turn], chosen: Sequence[int], write: Write) -> Iterator[tuple[int, int]]:
    """A turn is the part of the text that changes when something else is said in its place."""
    for at in chosen:
        blank = {"role": turns[at]["role"], "content": _MARK}
        try:
            before, mark, after = write([*turns[:at], blank, *turns[at + 1 :]]).partition(_MARK)
        except ValueError:  # the template wants the call that a later turn answers
            begin = _shared(text, write([*turns[:at], blank]).partition(_MARK)[0])
            yield begin, _shared(text, write(turns[: at + 1]))
        else:
            if mark:
                yield (begin := _shared(text, before)), max(len(text) - _shared(text[::-1], after[::-1]), begin)


def _shared(text: str, start: str) -> int:
    return len(start if text.startswith(start) else os.path.commonprefix([text, start]))  # noqa: RUF071


_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{datetime(2025, 1, 1):%{code}}')" for code in "aAbBdHImMpSyY")
    + " | replace('%-d', '1') }}{% endmacro %}\n"
)
"""Some templates write today's date, and a document must be the same on every day."""
_WITHOUT = "To join the turns as plain text instead, set corpus.chat_template: false."
_OWN_MASK = re.compile(r"\{%-?\s*generation\s*-?%\}")
_CHECKED_CHATS = 100


class TemplateRefusal(ValueError):
    """A chat template does not take a chat, such as one with a system message."""


@dataclass(frozen=True)
class Renderer:
    load_tokenizer: Callable[[], Any]
    """Of the documents' model. Plain texts need none."""
    as_trained: bool = True
    """Whether a document says which of its tokens carry loss, and loses its padding."""
    marks_replies: bool = True
    """False for a reader that only counts a chat's tokens."""
    has_model: bool = True
    """Without one, a chat is its turns as plain text."""
    _chats: Iterator[int] = field(default_factory=count)
    _lost: set[str] = field(default_factory=set)

    def texts(self, documents: Documents) -> list[str]:
        """For the documents' model. Token ids and chats are `Tokenized`."""
        return list(self._each(documents, self.for_model if self.has_model else self.readable))

    def for_labels(self, documents: Documents) -> Documents:
        """Without a template's markup or special tokens, which say nothing of a topic."""
        if not documents.structured.any():
            return documents
        texts = pa.array(self._each(documents, self.readable), pa.large_string())
        return replace(documents, texts=texts, structured=np.zeros(len(documents), bool))

    def _each(self, documents: Documents, render: Callable[[str], str]) -> Iterator[str]:
        for at, (text, structured) in enumerate(zip(documents.texts.to_pylist(), documents.structured, strict=True)):
            try:
                yield render(text) if structured else text
            except ValueError as error:
                raise CapprovError(f"{documents.files[at].path}:{documents.rows[at]}: {error}") from None

    def readable(self, structured: str | bytes) -> str:
        content = orjson.loads(structured)
        if "messages" in content:
            return plain_text(content["messages"])
        return self._decode(content["input_ids"], skip_special_tokens=True)

    def for_model(self, structured: str | bytes) -> str:
        content, tokenizer = orjson.loads(structured), self.load_tokenizer()
        if "input_ids" in content:
            ids, trained = content["input_ids"], content.get("trained")
            kept = without_padding(tokenizer, ids, trained) if self.as_trained else slice(None)
            return Tokenized(self._decode(ids[kept], skip_special_tokens=False), ids[kept], trained and trained[kept])
        marks = self.as_trained and self.marks_replies and content["messages"]
        if content.get("joined") or not (tokenizer.chat_template and content["messages"]):
            text = plain_text(turns := content["messages"])
            if not marks:
                return text
            ids = all_token_ids(tokenizer, text)
            return Tokenized(text, ids, self._of_turns(text, len(ids), turns, _trained(turns), plain_text))
        chat, text = self._suited_to_template(content)
        self._warn_of_lost_parts(chat, text)
        # A template writes the special tokens that its model expects, BOS among them.
        ids = all_token_ids(tokenizer, text, add_special_tokens=False)
        return Tokenized(text, ids, self._replies_in_template(chat, text, len(ids)) if marks else None)

    def _suited_to_template(self, chat: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """Calls' arguments go in as they are written, unless the template refuses that, or does not write them so."""
        turns, refusals = chat["messages"], []
        for form in (turns, with_arguments(turns, unpacked), with_arguments(turns, as_text)):
            try:
                text = self._in_template(chat | {"messages": form})
            except TemplateRefusal as refusal:
                refusals.append(refusal)
                continue
            calls = [call for turn in form for call in turn.get("tool_calls", ())]
            strings = [one for call in calls if unpacked(one := record_field(call, "function.arguments")) != one]
            if form is not turns or all(one in text and json.dumps(one) not in text for one in strings):
                return chat | {"messages": form}, text
        raise refusals[0]

    def _replies_in_template(self, chat: dict[str, Any], text: str, tokens: int) -> np.ndarray:
        def of_turns(chosen: Sequence[int]) -> np.ndarray:
            return self._of_turns(text, tokens, turns, chosen, lambda own: self._in_template(chat | {"messages": own}))

        turns, template = chat["messages"], self.load_tokenizer().get_chat_template(tools=chat["tools"])
        if not _OWN_MASK.search(template) or len(text) > LONG_TEXT_CHARS:
            return of_turns(_trained(turns))
        options = {"return_assistant_tokens_mask": True, "return_dict": True, "tokenizer_kwargs": {"verbose": False}}
        own = np.array(self._in_template(chat, tokenize=True, **options)["assistant_masks"], bool)
        if not (untrained := [at for at, turn in enumerate(turns) if turn.get("weight") == 0]):
            return own
        runs = np.cumsum(np.diff(own, prepend=False))  # each reply is one run of the mask
        return own & ~np.isin(runs, runs[of_turns(untrained)])

    def _of_turns(self, text: str, tokens: int, turns: list[Turn], chosen: Sequence[int], write: Write) -> np.ndarray:
        """Only the start of a very long chat is searched, since places in a text take much memory."""
        tokenizer, head, found = self.load_tokenizer(), text[:LONG_TEXT_CHARS], np.zeros(tokens, bool)
        encoding = tokenizer(head, add_special_tokens=write is plain_text, return_offsets_mapping=True, verbose=False)
        own = tokens_of_turns(tokenizer, encoding, text, turns, chosen, write)[:tokens]
        found[: len(own)] = own
        return found

    def _decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        tokenizer = self.load_tokenizer()
        if ids and tokenizer.convert_ids_to_tokens(max(ids)) is None:  # `decode` would pass over it
            raise ValueError(
                f"the tokenizer of {tokenizer.name_or_path} has no token {max(ids)}, so another one made these ids."
            )
        return tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def _in_template(self, chat: dict[str, Any], tokenize: bool = False, **options: Any) -> Any:
        tokenizer = self.load_tokenizer()
        try:
            template = tokenizer.get_chat_template(tools=chat["tools"])
            template = _FIXED_DATE + template if "strftime_now" in template else template
            return tokenizer.apply_chat_template(
                chat["messages"], tools=chat["tools"], chat_template=template, tokenize=tokenize, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).rstrip(".")
            raise TemplateRefusal(
                f"the chat template of {tokenizer.name_or_path} refuses this chat: {cause}. {_WITHOUT}"
            ) from None

    def _warn_of_lost_parts(self, chat: dict[str, Any], text: str) -> None:
        """Many templates pass over a role that they do not know, over reasoning or over calls."""
        turns, lost = chat["messages"], set[str]()
        for at, turn in enumerate(turns if next(self._chats) < _CHECKED_CHATS else ()):
            if not all(word in text for word in re.findall("[A-Za-z]+", turn["content"][:200])):
                lost.add(f"words from the turns of {turn['role']!r}")
            for key in turn.keys() & {*REASONING_KEYS, "tool_calls"}:
                bare = {name: value for name, value in turn.items() if name != key}
                with suppress(TemplateRefusal):
                    if self._in_template(chat | {"messages": [*turns[:at], bare, *turns[at + 1 :]]}) == text:
                        lost.add(f"the field {key!r}")
        for part in sorted(lost - self._lost):
            console.print(f"warning: the model's chat template leaves out {part}, so that is not scored. {_WITHOUT}")
        self._lost.update(lost)


def _trained(turns: Sequence[Turn]) -> list[int]:
    return [at for at in replies(turns) if turns[at].get("weight") != 0]
