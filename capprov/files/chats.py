"""The turns of a chat, from the layouts in which data sets have them."""

from collections.abc import Iterator, Sequence
from typing import Any
from unicodedata import normalize

from capprov.files.records import field
from capprov.files.records.fields import unpacked

Turn = dict[str, Any]
"""`role` and `content`, as a chat template takes them."""

_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_TEMPLATE_KEYS = ("name", "tool_call_id", "reasoning", "reasoning_content", "thinking", "functions", "function_calls")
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
    """By its first turn."""
    turn = unpacked(value[0]) if isinstance(value, list) and value else None
    return isinstance(turn, dict) and isinstance(_first(turn, _ROLE_KEYS), str)


def turns_of(value: Any, path: str, role: str) -> list[Turn]:
    """A field's turns. A text alone is one turn of `role`."""
    try:
        if isinstance(value, list):
            return [turn for item in value for turn in _turns(unpacked(item))]
        return [{"role": role, "content": _text(value)}]
    except ValueError as error:
        raise ValueError(f"the field {path!r} holds {error}") from None


def _turns(item: Any) -> Iterator[Turn]:
    if isinstance(item, list) and len(item) == 2:  # an earlier exchange, as Alpaca's `history` has it
        yield from ({"role": role, "content": _text(said)} for role, said in zip(_SPELLINGS, item, strict=False))
        return
    if not isinstance(item, dict):
        raise ValueError("a list without roles. Join it into one string, or write each turn as {role, content}")
    role, content, calls = _first(item, _ROLE_KEYS), _first(item, _CONTENT_KEYS), unpacked(field(item, "tool_calls"))
    extras = {key: item[key] for key in _TEMPLATE_KEYS if item.get(key)}
    if isinstance(calls, list) and calls:
        extras["tool_calls"] = list(map(_tool_call, calls))
    if not isinstance(role, str) or (content is None and not extras):
        raise ValueError(f"a turn with no value for its role or content, among its keys ({', '.join(list(item)[:20])})")
    said = "" if content is None else _text(content)
    yield {"role": _ROLES.get(normalize("NFKC", role).strip(" .:").lower(), role), "content": said, **extras}


def _tool_call(call: Any) -> Any:
    """OpenAI writes the arguments as a JSON string, which a template would quote a second time."""
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        return call | {"function": function | {"arguments": unpacked(function.get("arguments"))}}
    return call


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        if not isinstance(text := field(content, "text"), str) or field(content, "type") in ("image", "audio", "video"):
            raise ValueError(f"a part that is not text ({field(content, 'type') or ', '.join(list(content)[:20])})")
        return text
    if isinstance(content, str | int | float):
        return str(content)
    raise ValueError(f"a turn whose content is a {type(content).__name__}, and not a text")


def plain_text(turns: Sequence[Turn]) -> str:
    """What was said, with a blank line between two turns unless they bring their own spacing."""
    pieces: list[str] = []
    for said in filter(None, (turn["content"] for turn in turns)):
        pieces += ["\n\n", said] if pieces and not (pieces[-1][-1].isspace() or said[0].isspace()) else [said]
    return "".join(pieces)
