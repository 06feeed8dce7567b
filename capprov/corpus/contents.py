"""What a record's document is: a text, a chat or token ids. The last two are held as JSON until a model reads them."""

import re
from dataclasses import dataclass
from itertools import compress
from typing import Any

import orjson

from capprov.files.chats import Turn, plain_text, turns_of
from capprov.files.records import field
from capprov.files.records.fields import spelling, unpacked

_ALWAYS_LISTS = {"messages", "conversations", "inputids", "tokenids"}
_WHOLE = re.compile(r"\d{1,10}(\.0)?")
_BARE_NUMBERS = re.compile(r"[\d\s,]+")


@dataclass(frozen=True)
class Content:
    utf8: bytes
    is_structured: bool = False
    """If so it is the JSON of `{messages, tools}` or of `{input_ids}`, however the record spelled it."""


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
    """Without it a chat is a plain text, whatever the model."""

    @property
    def may_be_plain(self) -> bool:
        return not (self.prompt or self.system or names_a_list(self.text))

    @property
    def optional(self) -> tuple[str, ...]:
        """Those that a record may lack."""
        return (*self.prompt, *filter(None, [self.system]))

    @property
    def paths(self) -> list[str]:
        """All that `content` may read."""
        beside = [self._beside("attention_mask"), self._beside("tools")]
        return [self.text, *self.optional, *beside]

    @property
    def named(self) -> str:
        """As the keys of a study's `corpus.fields`."""
        keys = {"system": self.system, "prompt": self.prompt, "text": self.text}
        return ", ".join(f"{key}: {orjson.dumps(value).decode()}" for key, value in keys.items() if value)

    def _beside(self, name: str) -> str:
        parent, dot, _ = self.text.rpartition(".")
        return parent + dot + name

    def content(self, record: dict[str, Any]) -> Content:
        """Raises ValueError with the cause if the record has none."""
        value = _value(record, self.text)
        if value is None:
            raise ValueError(f"{absent(record, self.text)}. Name the text's field in corpus.fields.text")
        if not (self.prompt or self.system):
            if isinstance(value, str | bytes):
                return Content(utf8(value, "text"))
            if not isinstance(value, list):
                kinds = "a string, a list of turns or a list of token ids"
                raise ValueError(f"the field {self.text!r} holds a {type(value).__name__}, and a text must be {kinds}")
            if not value or isinstance(value[0], int | float) or (isinstance(value[0], str) and value[0].isdecimal()):
                return Content(orjson.dumps({"input_ids": self._token_ids(record, value)}), True)
        turns = self._turns(record, value)
        if not self.chat_template:
            return Content(plain_text(turns).encode())
        tools = unpacked(field(record, self._beside("tools")))
        chat = {"messages": turns, "tools": tools if isinstance(tools, list) and tools else None}
        try:
            return Content(orjson.dumps(chat, default=str), True)
        except TypeError as error:
            raise ValueError(f"the chat's tools or their calls cannot be written as JSON ({error})") from None

    def _token_ids(self, record: dict[str, Any], ids: list[Any]) -> list[int]:
        """Without the padding."""
        if (mask := unpacked(field(record, self._beside("attention_mask")))) is not None:
            if not isinstance(mask, list) or len(mask) != len(ids):
                raise ValueError(f"attention_mask is not a list as long as {self.text!r}")
            ids = list(compress(ids, _whole_numbers(mask, "attention_mask", "neither 0 nor 1", 2)))
        return _whole_numbers(ids, self.text, "no token id", 2**32)

    def _turns(self, record: dict[str, Any], value: Any) -> list[Turn]:
        asked: list[Turn] = []
        parts = [(path, _value(record, path)) for path in self.prompt]
        if parts and all(part is None for _, part in parts):
            raise ValueError(f"{absent(record, self.prompt[0])}. Name the prompt's fields in corpus.fields.prompt")
        for path, part in parts:
            turns = turns_of(part, path, "user") if part not in (None, "") else []
            if turns and asked and not isinstance(part, list) and asked[-1]["role"] == "user":
                asked[-1] |= {"content": plain_text([asked[-1], *turns])}
            else:
                asked += turns
        answered = turns_of(value, self.text, "assistant")
        turns = answered if answered[: len(asked)] == asked else asked + answered  # preference data repeats the prompt
        if self.system and (system := field(record, self.system)) and not (turns and turns[0]["role"] == "system"):
            return turns_of(system, self.system, "system") + turns
        return turns


def _whole_numbers(values: list[Any], path: str, otherwise: str, limit: int) -> list[int]:
    """Also as `5.0` or `"5"`, as tables that went through pandas or a spreadsheet have them."""
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) < limit:
        return values
    numbers = [int(float(one)) if isinstance(one, bool) or _WHOLE.fullmatch(str(one)) else -1 for one in values]
    for value, number in zip(values, numbers, strict=True):
        if not 0 <= number < limit:
            raise ValueError(f"the field {path!r} holds {str(value)[:60]}, which is {otherwise}")
    return numbers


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
