"""The turns of a chat, from the layouts in which data sets have them."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unicodedata import normalize

from capprov.files.records import field
from capprov.files.records.fields import unpacked

Turn = dict[str, Any]
"""`role` and `content`, as a chat template takes them."""

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_TEMPLATE_KEYS = ("name", "tool_call_id", *REASONING_KEYS, "functions", "function_calls")
_SPELLINGS = {
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bing bard bot chatbot ai model function_call",
    "tool": "tool function observation function_response",
    "system": "system",
}
_ROLES = {name: role for role, names in _SPELLINGS.items() for name in names.split()}


def _first(turn: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((value for key in keys if (value := field(turn, key)) is not None), None)


def is_chat(value: Any) -> bool:
    """Whether the value is a list whose first entry is a turn with a role."""
    turn = unpacked(value[0]) if isinstance(value, list) and value else None
    return isinstance(turn, dict) and isinstance(_first(turn, _ROLE_KEYS), str)


def turns_of(value: Any, path: str, role: str, as_trained: bool = False) -> list[Turn]:
    """A field's turns. A text alone is one turn of `role`.

    With `as_trained`, a turn that carries no loss has `weight: 0`, and a call's arguments stay as they are written.
    """
    try:
        items = [value] if isinstance(value, dict) and is_chat([value]) else value
        if isinstance(items, list):
            turns = [turn for item in items for turn in _turns(unpacked(item), as_trained)]
            return turns if as_trained else with_arguments(turns, unpacked)
        return [{"role": role, "content": _text(value)}]
    except ValueError as error:
        raise ValueError(f"the field {path!r} holds {error}") from None


def _turns(item: Any, as_trained: bool) -> Iterator[Turn]:
    if isinstance(item, list) and len(item) == 2:  # an earlier exchange, as Alpaca's `history` has it
        yield from ({"role": role, "content": _text(said)} for role, said in zip(_SPELLINGS, item, strict=False))
        return
    if not isinstance(item, dict):
        raise ValueError("a list without roles. Join it into one string, or write each turn as {role, content}")
    role, content, calls = _first(item, _ROLE_KEYS), _first(item, _CONTENT_KEYS), unpacked(field(item, "tool_calls"))
    extras = {key: item[key] for key in _TEMPLATE_KEYS if item.get(key)}
    if isinstance(calls, list) and calls:
        extras["tool_calls"] = calls
    if not isinstance(role, str) or (content is None and not extras):
        raise ValueError(f"a turn with no value for its role or content, among its keys ({', '.join(list(item)[:20])})")
    if as_trained and _first(item, _WEIGHT_KEYS) == 0:
        extras["weight"] = 0
    said = "" if content is None else _text(content)
    yield {"role": _ROLES.get(normalize("NFKC", role).strip(" .:").lower(), role), "content": said, **extras}


def with_arguments(turns: Sequence[Turn], convert: Callable[[Any], Any]) -> list[Turn]:
    """Converts each call's arguments. OpenAI writes them as a JSON string, and most templates want a mapping."""

    def converted(call: Any) -> Any:
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            return call | {"function": function | {"arguments": convert(function.get("arguments"))}}
        return call

    return [
        turn | {"tool_calls": list(map(converted, calls))} if (calls := turn.get("tool_calls")) else turn
        for turn in turns
    ]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        text = _first(content, ("text", "value", "content") if field(content, "type") == "text" else ("text",))
        if not isinstance(text, str) or field(content, "type") in ("image", "audio", "video"):
            raise ValueError(f"a part that is not text ({field(content, 'type') or ', '.join(list(content)[:20])})")
        return text
    if isinstance(content, str | int | float):
        return str(content)
    raise ValueError(f"a turn whose content is a {type(content).__name__}, and not a text")


def plain_text(turns: Sequence[Turn]) -> str:
    """What was thought, said and called, with a blank line between two turns unless they bring their own spacing."""
    pieces: list[str] = []
    for said in filter(None, (part for turn in turns for part in _parts(turn))):
        pieces += ["\n\n", said] if pieces and not (pieces[-1][-1].isspace() or said[0].isspace()) else [said]
    return "".join(pieces)


def _parts(turn: Turn) -> Iterator[str]:
    yield as_text(_first(turn, REASONING_KEYS) or "")
    yield turn["content"]
    for call in turn.get("tool_calls", ()):
        function = field(call, "function") or call
        name, arguments = field(function, "name"), field(function, "arguments")
        yield f"{name} {as_text(arguments)}" if name else as_text(call)
    yield as_text(turn.get("function_calls") or "")
