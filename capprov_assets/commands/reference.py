"""The reference of study keys, tables and commands, which is read from the code so that it cannot go out of date."""

import inspect
import json
from collections.abc import Iterator
from textwrap import fill
from typing import Annotated, Any, Literal, get_args, get_origin

import pyarrow as pa
import typer
from pydantic_core import to_jsonable_python

from capprov.messages import CapprovError, console, suggest
from capprov.schemas.requests import ASKED, FORECAST_LOSSES, NEW_SCORES, SELECTED, WEIGHTS
from capprov.stages import all_stages
from capprov.study import Study
from capprov.study.base import Settings

_TYPES = {bool: "true | false", int: "integer", float: "number", str: "text", type(None): "null"}
_OUTPUTS = {"ask": ASKED, "forecast": FORECAST_LOSSES, "mix": WEIGHTS, "score": NEW_SCORES, "select": SELECTED}


def reference(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A section, a key such as sample.seed, a table or a command.")
    ] = None,
) -> None:
    """Describe the keys of a study file, the columns of a table, or a command. Without NAME, list them."""
    keys, program = dict(_keys(Study)), context.find_root()
    tables = {table: stage for stage in all_stages() for table in stage.tables}
    commands = program.command.commands  # type: ignore[attr-defined]
    if name is None:
        for title, names in ("Study keys", Study.model_fields), ("Tables", sorted(tables)), ("Commands", commands):
            print(f"{title}\n{_indented(', '.join(names))}\n")
        console.print("Give one of these names, or a key such as sample.seed, to have it described.")
        return
    found = [text for key, text in keys.items() if f"{key}.".replace(".NAME", "").startswith(f"{name}.")]
    if stage := tables.get(name):
        summary = _indented(inspect.getdoc(stage) or "")
        found.append(f"The table {name}, of the stage {stage.name}\n{summary}\n\n{_columns(stage.tables[name])}")
    if command := commands.get(name):
        found.append(command.get_help(typer.Context(command, program, name)))
        found += [f"\nColumns of its result:\n{_columns(_OUTPUTS[name])}"] if name in _OUTPUTS else []
    if not (found := found or [text for key, text in keys.items() if f".{name}." in f".{key}."]):
        raise CapprovError(f"there is no key, table or command {name!r}. {suggest(name, [*tables, *commands, *keys])}")
    print(*found, sep="\n")


def _keys(section: type[Settings], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each key below a section, as its dotted path and its description."""
    for name, field in section.model_fields.items():
        key, description = f"{prefix}{name}", field.description or ""
        heading = f"{key}: {_type_name(field.annotation)}"
        if field.is_required():
            heading += " (required)"
        elif not (field.default_factory or isinstance(field.default, Settings) or "Default:" in description):
            heading += f" (default: {json.dumps(to_jsonable_python(field.default))})"
        yield key, f"{heading}\n{_indented(description)}".rstrip()
        for inner in _sections_in(field.annotation):
            yield from _keys(inner, f"{key}.NAME." if get_origin(field.annotation) is dict else f"{key}.")


def _sections_in(annotation: Any) -> list[type[Settings]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return [annotation]
    return [section for part in get_args(annotation) for section in _sections_in(part)]


def _type_name(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type_name(parts[0])
    if origin is Literal:
        return " | ".join(map(str, parts))
    if origin in (list, dict):
        return f"{'list of' if origin is list else 'mapping from names to'} {_type_name(parts[-1])}"
    return " | ".join(map(_type_name, parts)) or _TYPES.get(annotation, "section")


def _columns(schema: pa.Schema) -> str:
    return "\n".join(f"{one.name}: {one.type}\n{_indented(one.metadata[b'description'].decode())}" for one in schema)


def _indented(text: str) -> str:
    return fill(" ".join(text.split()), 100, initial_indent="    ", subsequent_indent="    ")
