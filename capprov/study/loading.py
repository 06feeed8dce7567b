"""Reads a study file, and points at the line of any mistake in it."""

import codecs
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from capprov.errors import CapprovError
from capprov.study.example import ExampleSettings
from capprov.study.study import Study

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_Section = TypeVar("_Section", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """Reads scalars as text, so that `no`, `007` and `1e-5` mean what each key's type says they mean."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _ExampleOnly(BaseModel):
    example: ExampleSettings | None = None


def load_study(path: str | Path, example_folder: Callable[[ExampleSettings], Path] | None = None) -> Study:
    """`example_folder` gives the value of `${EXAMPLE}` for a study that has an `example` section."""
    path = Path(path).absolute()
    root = _parse(path)
    variables = dict(os.environ)
    for key, value in root.value:
        if key.value == "example" and example_folder:
            _expand(path, value, variables)
            section = yaml.MappingNode(root.tag, [(key, value)], root.start_mark, root.end_mark)
            if example := _validate(_ExampleOnly, path, section).example:
                variables["EXAMPLE"] = str(example_folder(example))
    _expand(path, root, variables)
    return _validate(Study, path, root)


def _parse(path: Path) -> yaml.MappingNode:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        root = yaml.compose(text, Loader=_Loader)
    except OSError as error:
        raise CapprovError(f"{path}: cannot read the study file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise CapprovError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    except yaml.YAMLError as error:
        raise _yaml_error(path, error) from None
    if not isinstance(root, yaml.MappingNode):
        raise CapprovError(f"{path}: a study is a mapping with the keys name, corpus, model and benchmarks")
    return root


def _yaml_error(path: Path, error: yaml.YAMLError) -> CapprovError:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return CapprovError(f"{path}: not valid YAML: {error}")
    mark = error.problem_mark
    hint = " Inside [...] or {...}, put quotes around a value with ${VAR}." if "$" in (mark.get_snippet() or "") else ""
    return CapprovError(f"{path}:{mark.line + 1}: not valid YAML: {error.problem}.{hint}")


def _expand(path: Path, node: yaml.Node, variables: Mapping[str, str], parents: tuple[yaml.Node, ...] = ()) -> None:
    """Expands `${VAR}` and `${VAR:-default}` in values, after parsing, so a variable cannot change the structure."""
    where = f"{path}:{node.start_mark.line + 1}"
    if node in parents:
        raise CapprovError(f"{where}: this section contains itself")

    def lookup(match: re.Match[str]) -> str:
        value = variables.get(match[1]) or match[2]
        if value is None:
            raise CapprovError(f"{where}: the environment variable {match[1]} is not set")
        return value

    if isinstance(node, yaml.ScalarNode):
        node.value = _VARIABLE.sub(lookup, node.value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _expand(path, item, variables, (*parents, node))
    else:
        seen = []
        for key, value in node.value:
            if key.value in seen:
                raise CapprovError(f"{path}:{key.start_mark.line + 1}: the key {key.value!r} appears twice")
            seen.append(key.value)
            _expand(path, value, variables, (*parents, node))


def _validate(section: type[_Section], path: Path, root: yaml.Node) -> _Section:
    try:
        return section.model_validate(_Loader("").construct_document(root), context={"folder": str(path.parent)})
    except yaml.YAMLError as error:
        raise _yaml_error(path, error) from None
    except ValidationError as error:
        messages = dict.fromkeys(_describe(path, root, problem) for problem in error.errors())
        raise CapprovError("\n".join(messages)) from None


def _describe(path: Path, root: yaml.Node, problem: ErrorDetails) -> str:
    location: list[Any] = list(problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "unknown_key":
        location.append(problem["ctx"]["key"])
    elif problem["type"] == "model_type":
        message = "expected a mapping of keys to values"
    elif isinstance(problem["input"], str) and problem["input"] not in message:
        message += f", not {problem['input']!r}"
    line, keys = _locate(root, location)
    if problem["type"] == "missing":
        keys, message = [*keys, str(location[-1])], "this key is required"
    return f"{path}:{line}: {'.'.join(keys)}{': ' if keys else ''}{message}"


def _locate(node: yaml.Node, location: Sequence[Any]) -> tuple[int, list[str]]:
    """The line and keys of an error's location, less the steps that pydantic adds for unions."""
    line, keys = node.start_mark.line, []
    for step in location:
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == step:
                    line, node = key.start_mark.line, value
                    keys.append(str(step))
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
            node = node.value[step]
            line = node.start_mark.line
            keys.append(str(step))
    return line + 1, keys
