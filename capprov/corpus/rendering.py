"""Chats and records of token ids, as the documents' model reads them and as a labelling model does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from capprov.corpus.documents import Documents
from capprov.files.chats import plain_text
from capprov.files.tokenized import Tokenized
from capprov.messages import CapprovError, console
from capprov.models.tokens import LONG_TEXT_CHARS, all_token_ids

_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{datetime(2025, 1, 1):%{code}}')" for code in "aAbBdHImMpSyY")
    + " | replace('%-d', '1') }}{% endmacro %}\n"
)
"""Some templates write today's date, and a document must be the same on every day."""
_WITHOUT = "To join the turns as plain text instead, set corpus.chat_template: false."


class TemplateRefusal(ValueError):
    """A chat template does not take a chat, such as one with a system message."""


@dataclass(frozen=True)
class Renderer:
    load_tokenizer: Callable[[], Any]
    """Of the documents' model. Plain texts need none."""
    _seen_roles: set[str] = field(default_factory=set)

    def texts(self, documents: Documents) -> list[str]:
        """For the documents' model. Token ids, and chats in a template, are `Tokenized`."""
        return list(self._each(documents, self.for_model))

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
            return Tokenized(self._decode(content["input_ids"], skip_special_tokens=False), content["input_ids"])
        if not (tokenizer.chat_template and content["messages"]):
            return plain_text(content["messages"])
        text = self._in_template(content)
        self._warn_of_lost_turns(content)
        # Neither adds special tokens: the template writes those that its model expects, BOS among them.
        if len(text) > LONG_TEXT_CHARS:
            return Tokenized(text, all_token_ids(tokenizer, text, add_special_tokens=False))
        options = {"return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        return Tokenized(text, self._in_template(content, tokenize=True, **options))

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

    def _warn_of_lost_turns(self, chat: dict[str, Any]) -> None:
        """Many templates pass over a role that they do not know. Each role is tried once, in a chat that has it."""
        if not (roles := {turn["role"] for turn in chat["messages"]} - self._seen_roles):
            return
        self._seen_roles.update(roles)
        marked = [turn | {"content": f"{turn['content']} Said by {turn['role']}."} for turn in chat["messages"]]
        text = self._in_template(chat | {"messages": marked})
        for role in sorted(role for role in roles if f"Said by {role}." not in text):
            console.print(f"warning: the model's chat template leaves out the turns of {role!r}. {_WITHOUT}")
