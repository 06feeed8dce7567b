"""What a record's document is: a text, a chat or token ids. The last two are held as JSON until a model reads them."""

import re
from dataclasses import dataclass
from typing import Any

import orjson

from capprov.corpus import token_records
from capprov.files.chats import Turn, plain_text, turns_of
from capprov.files.records import field
from capprov.files.records.fields import spelling, unpacked

_ALWAYS_LISTS = {"messages", "conversations", "inputids", "tokenids"}
CHOSEN = (
    "chosen", "chosen_response", "response_chosen", "chosen_answer", "chosen_completion", "chosen_output",
    "preferred_output", "response_j",
)  # fmt: skip
"""The fields in which preference data has the better answer."""
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ")
_BARE_NUMBERS = re.compile(r"[\d\s,]+")


@dataclass(frozen=True)
class Content:
    utf8: bytes
    is_structured: bool = False
    """If so it is the JSON of `{messages, tools}` or of `{input_ids}`, however the record spelled it."""

    @property
    def is_chat(self) -> bool:
        return self.is_structured and self.utf8.startswith(b'{"messages"')


def names_a_list(path: str) -> bool:
    """Whether a string in this field is a list written out, as a CSV cell must have it, and not a text."""
    return spelling(path.rpartition(".")[2]) in _ALWAYS_LISTS


def absent(record: dict[str, Any], path: str) -> str:
    return f"no value for {path!r} among this record's fields ({', '.join(list(record)[:20])})"


def utf8(value: str | bytes, what: str) -> bytes:
    try:
        return (value.decode() if isinstance(value, bytes) else value).encode()
    except UnicodeError:
        raise ValueError(f"the {what} is not UTF-8") from None


@dataclass(frozen=True)
class TextFields:
    """The dotted paths of a record's document."""

    text: str = "text"
    prompt: tuple[str, ...] = ()
    system: str | None = None
    chat_template: bool = True
    """Without it a chat's turns are joined, whatever the model."""
    as_trained: bool = True
    """Whether to read what a record says of loss and packing. Otherwise it is one document, with loss on all of it."""

    @property
    def may_be_plain(self) -> bool:
        return not (self.prompt or self.system or names_a_list(self.text) or self._is_preferred)

    @property
    def _is_preferred(self) -> bool:
        return spelling(self.text.rpartition(".")[2]) in map(spelling, CHOSEN)

    @property
    def optional(self) -> tuple[str, ...]:
        """Those that a record may lack."""
        return (*self.prompt, *filter(None, [self.system]))

    @property
    def paths(self) -> list[str]:
        """All that `contents` may read."""
        return [self.text, *self.optional, *map(self._beside, ("tools", "label", *token_records.COLUMNS, *CHOSEN))]

    @property
    def named(self) -> str:
        """As the keys of a study's `corpus.fields`."""
        keys = {"system": self.system, "prompt": self.prompt, "text": self.text}
        return ", ".join(f"{key}: {orjson.dumps(value).decode()}" for key, value in keys.items() if value)

    def _beside(self, name: str) -> str:
        parent, dot, _ = self.text.rpartition(".")
        return parent + dot + name

    def contents(self, record: dict[str, Any]) -> list[Content]:
        """One, unless the record is packed. Raises ValueError with the cause if it has none."""
        value = _value(record, self.text)
        if value is None:
            raise ValueError(f"{absent(record, self.text)}. Name the text's field in corpus.fields.text")
        if self.as_trained and isinstance(value, str) and _SPEAKER.match(value) and self._is_preferred:
            _, *said = _SPEAKER.split(value)  # a transcript, as HH-RLHF has it
            value = [{"role": role, "content": text} for role, text in zip(said[::2], said[1::2], strict=True)]
        if not (self.prompt or self.system):
            if isinstance(value, str | bytes):
                return [Content(utf8(value, "text"))]
            if not isinstance(value, list):
                kinds = "a string, a list of turns or a list of token ids"
                raise ValueError(f"the field {self.text!r} holds a {type(value).__name__}, and a text must be {kinds}")
            if not value or isinstance(value[0], int | float) or (isinstance(value[0], str) and value[0].isdecimal()):
                return [Content(orjson.dumps(one), True) for one in self._token_documents(record, value)]
        turns = self._turns(record, value)
        if not (self.chat_template or self.as_trained):
            return [Content(plain_text(turns).encode())]
        tools = unpacked(field(record, self._beside("tools")))
        chat = {"messages": turns, "tools": tools if isinstance(tools, list) and tools else None}
        try:
            return [Content(orjson.dumps(chat | ({} if self.chat_template else {"joined": True}), default=str), True)]
        except TypeError as error:
            raise ValueError(f"the chat's tools or their calls cannot be written as JSON ({error})") from None

    def _token_documents(self, record: dict[str, Any], ids: list[Any]) -> list[dict[str, Any]]:
        def column(name: str) -> Any:
            return unpacked(field(record, self._beside(name)))

        if self.as_trained:
            return token_records.as_trained(self.text, ids, column)
        return [token_records.as_written(self.text, ids, column)]

    def _turns(self, record: dict[str, Any], value: Any) -> list[Turn]:
        asked: list[Turn] = []
        parts = [(path, _value(record, path)) for path in self.prompt]
        if parts and all(part is None for _, part in parts):
            raise ValueError(f"{absent(record, self.prompt[0])}. Name the prompt's fields in corpus.fields.prompt")
        for path, part in parts:
            turns = turns_of(part, path, "user", self.as_trained) if part not in (None, "") else []
            if turns and asked and not isinstance(part, list) and asked[-1]["role"] == "user":
                asked[-1] |= {"content": plain_text([asked[-1], *turns])}
            else:
                asked += turns
        answered = turns_of(value, self.text, "assistant", self.as_trained)
        is_preferred = self._is_preferred
        if answered and answered[-1]["role"] == "user":  # preference data may keep the answer beside the chat
            for path in [path for path in map(self._beside, CHOSEN) if field(record, path)][:1]:
                chosen = turns_of(field(record, path), path, "assistant", self.as_trained)
                asked, answered, is_preferred = asked + answered, chosen, True
        turns = answered if asked and asked[-1] in answered else asked + answered  # it may repeat the prompt
        question = turns[: -1 if is_preferred else len(asked)]
        if spelling(self.text) == "completion" and field(record, "label") is False:  # an answer that KTO trains against
            question = turns
        if self.as_trained:
            for at, turn in enumerate(question):
                turns[at] = turn | {"weight": 0} if turn["role"] == "assistant" else turn
        if self.system and (system := field(record, self.system)) and not (turns and turns[0]["role"] == "system"):
            return turns_of(system, self.system, "system") + turns
        return turns


def _value(record: dict[str, Any], path: str) -> Any:
    value = field(record, path)
    if not (isinstance(value, str) and names_a_list(path)):
        return value
    value = value.strip()
    if _BARE_NUMBERS.fullmatch(numbers := value.removeprefix("[").removesuffix("]")):
        return [int(number) for number in numbers.replace(",", " ").split()]
    if isinstance(value := unpacked(value), str) and value.startswith("["):
        raise ValueError(f"the field {path!r} holds a list that is cut short or not JSON. Save it as JSONL or Parquet")
    return value
