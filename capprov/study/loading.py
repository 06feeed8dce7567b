"""Reads a study file, and points at the line of any mistake in it."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from capprov.messages import CapprovError
from capprov.study.base import DEEPEST_NESTING, MOST_FILE_BYTES, MOST_VALUES, KeyMistake, Settings
from capprov.study.benchmarks import BenchmarkSettings
from capprov.study.corpus import CorpusSettings
from capprov.study.study import ExampleSettings, Name, Study

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_SYNTAX_HINTS = {
    r"\$\{": "Inside [...] or {...}, put quotes around a value with ${VAR}.",
    r"[\s\[,]\*": "Put quotes around a value that starts with *.",
    r'".*\\': "Use single quotes around a value with backslashes.",
    r"^[ \t]*\t": "Indent with spaces.",
    r"^```": "Remove the lines of backticks, which are Markdown.",
}
_PLAIN_MESSAGES = {
    "model_type": "expected a mapping of keys to values",
    "dict_type": "expected a mapping of keys to values",
    "int_parsing": "expected a whole number in plain digits",
    "missing": "this key is required",
}
_MOST_MISTAKES_SHOWN = 20
_Section = TypeVar("_Section", bound=BaseModel)
Key = tuple[str, ...]
"""A key of a study, after the sections that hold it."""
StudySource = str | Path | Mapping[str, Any]
_DICT = "(a dict)"
"""A dict stands for a file of this name in the working folder, from which its relative paths start."""


class _Loader(yaml.SafeLoader):
    """Reads scalars as text, so that `no`, `007`, `1e-5` and a blank mean what each key's type says they mean."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
        if first
    }
    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        f"tag:yaml.org,2002:{tag}": yaml.SafeLoader.construct_yaml_str for tag in ("int", "float", "bool", "timestamp")
    }

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path
        self._depth = self._values = self._characters = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}
        """The values and characters in each finished node, with its aliases written out."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Counts as it goes: a few lines of aliases of aliases can stand for billions of values."""
        event, before = self.peek_event(), (self._values, self._characters)
        where = _place(self._path, event.start_mark)
        if self._depth >= DEEPEST_NESTING:
            raise CapprovError(f"{where}it is nested more than {DEEPEST_NESTING} deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            values, characters = 1, len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        elif node in self._sizes:
            values, characters = self._sizes[node]
        else:
            raise CapprovError(f"{where}this section contains itself")
        self._values, self._characters = self._values + values, self._characters + characters
        if self._values > MOST_VALUES or self._characters > MOST_FILE_BYTES:
            limit = f"{MOST_VALUES:,} values" if self._values > MOST_VALUES else f"{MOST_FILE_BYTES // 2**20} MiB"
            raise CapprovError(f"{where}with its aliases written out, the file passes the limit of {limit}")
        self._sizes[node] = self._values - before[0], self._characters - before[1]
        return node


class _ExampleOnly(Settings):
    example: ExampleSettings | None = None


class Outline(BaseModel):
    name: Name
    corpus: CorpusSettings
    benchmarks: dict[Name, BenchmarkSettings] = {}
    probes: dict[Name, BenchmarkSettings] = {}


class StudyFile:
    """A study as it is written, before any default that depends on its corpus or its store."""

    def __init__(self, source: StudySource, example_folder: Callable[[ExampleSettings], Path] | None = None) -> None:
        """`example_folder` gives the value of `${EXAMPLE}` for a study that has an `example` section."""
        self.path = Path(_DICT if isinstance(source, Mapping) else source).absolute()
        self._root = root = _composed(source) if isinstance(source, Mapping) else _parse(self.path)
        variables, expanded = dict(os.environ), set[yaml.Node]()
        for key, value in root.value:
            if key.value == "example" and example_folder:
                _expand(self.path, value, variables, expanded)
                section = yaml.MappingNode(root.tag, [(key, value)], root.start_mark, root.end_mark)
                if example := _validate(_ExampleOnly, self.path, section).example:
                    variables["EXAMPLE"] = str(example_folder(example))
        _expand(self.path, root, variables, expanded)
        self.written = _construct(self.path, root)

    def leaves_out(self, key: Key) -> bool:
        """Whether the file gives this key no value. A key below a section that is `null` does not count as left out."""
        value = self.written
        for name in key:
            value = value.get(name, "") if isinstance(value, dict) else value
        return bool(value == "")

    def study(self, defaults: Mapping[Key, Any] | None = None) -> Study:
        """`defaults` are for the keys that the file leaves out."""
        data = self.written
        for key, value in (defaults or {}).items():
            data = _with_value(data, key, value) if self.leaves_out(key) else data
        return _validate(Study, self.path, self._root, data)

    def outline(self) -> Outline:
        """The keys from which other defaults follow. The rest cannot be checked until those are known."""
        try:
            return Outline.model_validate(self.written, context={"folder": str(self.path.parent)})
        except ValidationError:
            self.study()  # which names every mistake
            raise


def _with_value(section: Any, key: Key, value: Any) -> Any:
    if section != "" and not isinstance(section, dict):  # a mistake, which is named as it is written
        return section
    section = section or {}
    return section | {key[0]: _with_value(section.get(key[0], ""), key[1:], value) if key[1:] else value}


def load_study(path: str | Path) -> Study:
    """Reads a study file without the defaults that depend on its corpus."""
    return StudyFile(path).study()


def load_section(section: type[_Section], path: Path) -> _Section:
    """Reads another YAML file, with the rules and messages of a study file."""
    return _validate(section, path, _parse(path))


def section_of(section: type[_Section], written: Mapping[str, Any]) -> _Section:
    """Reads a dict, with the rules and messages of a study file."""
    return _validate(section, Path(_DICT), _composed(written))


def _composed(written: Mapping[str, Any]) -> Any:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)

    try:
        text = yaml.safe_dump(json.loads(json.dumps(dict(written), default=plain)), sort_keys=False)
    except (TypeError, ValueError) as error:
        raise CapprovError(f"a study holds only texts, numbers, paths, lists and dicts: {error}") from None
    return _Loader(text, Path(_DICT)).get_single_node()


def _place(path: Path, mark: Any) -> str:
    """The file and line that a message starts with. A dict has neither."""
    return "" if path.name == _DICT else f"{path}:{mark.line + 1}: "


def _parse(path: Path) -> yaml.MappingNode:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_FILE_BYTES + 1)
        if len(raw) > MOST_FILE_BYTES:
            raise CapprovError(f"{path}: the limit for a study file is {MOST_FILE_BYTES // 2**20} MiB. Is this one?")
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, 16 or 32, as YAML also allows
        # YAML takes one for a letter, and would complain of another line or read a key as part of a value.
        if space := re.search(r"^[ -]*\xa0[\xa0 ]*[^\s#]|^[ -]*[\w\"']+:\xa0", text, re.MULTILINE):
            line = text.count("\n", 0, space.start()) + 1
            raise CapprovError(f"{path}:{line}: replace the no-break spaces with plain ones")
        root = _Loader(text, path).get_single_node()
    except OSError as error:
        raise CapprovError(f"{path}: cannot read the study file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise CapprovError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise CapprovError(f"{path}:{line}: remove the control character U+{error.character:04X}") from None
    except yaml.MarkedYAMLError as error:
        raise _yaml_error(path, error) from None
    if not isinstance(root, yaml.MappingNode):
        raise CapprovError(f"{path}: a study is a mapping with the keys name, corpus, model and benchmarks")
    return root


def _yaml_error(path: Path, error: yaml.MarkedYAMLError) -> CapprovError:
    mark: Any = error.problem_mark
    line = "".join((mark.buffer or "").splitlines()[mark.line : mark.line + 1])
    hint = next((f" {hint}" for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, line)), "")
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return CapprovError(f"{path}:{mark.line + 1}: not valid YAML: {problem}.{hint}")


def _expand(path: Path, node: yaml.Node, variables: Mapping[str, str], done: set[yaml.Node]) -> None:
    """Expands `${VAR}` and `${VAR:-default}` in values, after parsing, so a variable cannot change the structure."""
    if node in done:  # an alias
        return
    done.add(node)

    def lookup(match: re.Match[str]) -> str:
        value = variables.get(match[1]) or match[2]
        if value is None:
            raise CapprovError(f"{_place(path, node.start_mark)}the environment variable {match[1]} is not set")
        return value

    if isinstance(node, yaml.ScalarNode):
        node.value = _VARIABLE.sub(lookup, node.value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _expand(path, item, variables, done)
    else:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise CapprovError(f"{_place(path, key.start_mark)}a key cannot be a list or a mapping")
            if key.value in seen:
                raise CapprovError(f"{_place(path, key.start_mark)}the key {key.value!r} appears twice")
            seen.add(key.value)
            _expand(path, value, variables, done)


def _construct(path: Path, root: yaml.Node) -> Any:
    try:
        return _Loader("", path).construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise _yaml_error(path, error) from None


def _validate(section: type[_Section], path: Path, root: yaml.Node, data: Any = None) -> _Section:
    try:
        return section.model_validate(data or _construct(path, root), context={"folder": str(path.parent)})
    except ValidationError as error:
        messages = dict.fromkeys(_describe(path, root, problem) for problem in error.errors()[:_MOST_MISTAKES_SHOWN])
        raise CapprovError("\n".join(messages)) from None


def _describe(path: Path, root: yaml.Node, problem: ErrorDetails) -> str:
    mistake, given = problem.get("ctx", {}).get("error"), problem["input"]
    message = _PLAIN_MESSAGES.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
    if isinstance(given, str) and given and not (mistake and given in message):
        message += f", not {given!r}"
    mark, keys = _locate(root, [*problem["loc"], *(mistake.keys if isinstance(mistake, KeyMistake) else ())])
    if problem["type"] == "missing":
        keys.append(str(problem["loc"][-1]))
    return f"{_place(path, mark)}{'.'.join(keys)}{': ' if keys else ''}{message}"


def _locate(node: yaml.Node, location: Sequence[Any]) -> tuple[Any, list[str]]:
    """The line and keys of an error's location, less the steps that pydantic adds for unions."""
    mark, keys = node.start_mark, []
    for step in location:
        if isinstance(node, yaml.MappingNode):
            # The last of a name counts, since those merged in with `<<` come first.
            if found := [(key, value) for key, value in node.value if key.value == step]:
                mark, node = found[-1][0].start_mark, found[-1][1]
                keys.append(str(step))
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
            mark, node = node.value[step].start_mark, node.value[step]
            keys.append(str(step))
    return mark, keys
