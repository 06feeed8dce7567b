"""Writes a first study, fitted to what the user's files hold."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from glob import glob
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from jinja2 import Environment

from capprov.corpus.contents import Content, TextFields
from capprov.corpus.layouts import Record
from capprov.corpus.listing import list_corpus
from capprov.corpus.rendering import Renderer, TemplateRefusal
from capprov.corpus.survey import (
    contents_of,
    count_if_few,
    find_text,
    id_keys,
    label_keys,
    read_some,
    text_keys,
)
from capprov.files.records import file_kind
from capprov.files.tokenized import Tokenized
from capprov.messages import CapprovError, console, suggest
from capprov.models.loading import load_tokenizer
from capprov.models.pins import pin_model
from capprov.stages.findings import is_likely_behaviour
from capprov.starter.axes import chosen_regions
from capprov.study.benchmarks import NOT_ON_THE_HUB, BenchmarkSettings, Kind
from capprov.study.corpus import ID_FIELDS, LabelSettings, first_docs_per_bin, whole_corpus_quota

_SHOWN_CHARS = 600


def show_document(content: Content, fields: TextFields, renderer: Renderer) -> bool:
    """Gives the study's `corpus.chat_template`, which is false if the template refuses the document."""
    chat_template, form = True, ""
    if not content.is_structured:
        text = content.utf8.decode()
    else:
        try:
            text = (renderer.for_model if renderer.has_model else renderer.readable)(content.utf8)
        except TemplateRefusal as error:
            console.print(f"warning: {error} This study does so.")
            chat_template, text = False, renderer.readable(content.utf8)
        if isinstance(text, Tokenized):
            form = f", in {len(text.ids):,} tokens"
            form += "" if text.trained is None else f", of which {text.trained.sum():,} carry loss"
    console.print(f"The first document ({fields.named}) as the model will see it{form}:")
    console.print("\n".join(f"  | {line}" for line in text[:_SHOWN_CHARS].split("\n")))
    if len(text) > _SHOWN_CHARS:
        console.print(f"  and {len(text) - _SHOWN_CHARS:,} more characters.")
    return chat_template


_UNLESS_SKIPPED = "A run stops there unless you set corpus.skip_bad_rows: true."
_FIRST_LOOK_BYTES, _MANY_FILES = 10e9, 100
_SUBJECTS = {"health": "a sprained ankle", "games": "a chess opening", "food_and_dining": "a loaf of rye bread"}
_FRAMES = {
    "faq": "What should I know about {}? Start slowly, ask someone who knows, and check your progress every {} days.",
    "personal_blog": "This week I thought of nothing but {}. My sister laughed for {} days, and then she helped.",
}


def starter_files(
    path: Path,
    corpus: list[str],
    model: str | None,
    query_model: str | None,
    benchmarks: list[str],
    encoding: str | None,
    group_by: Sequence[str] = (),
    clusters: int | None = None,
    text_field: str | None = None,
    behaviours: Sequence[str] = (),
) -> dict[Path, str]:
    """The study's text, and that of a made-up corpus or benchmark where the user named none."""
    folder, files = path.absolute().parent, {}
    patterns, sizes, count = [_absolute(pattern) for pattern in corpus], {}, None
    if patterns:
        listed = list_corpus(patterns, text_field or "text", encoding).files
        sizes = {file.name: file.size for file in listed}
        records, bad_rows = read_some(listed, encoding)
        count = None if any("://" in pattern for pattern in patterns) else count_if_few(listed, encoding)
        if bad_rows:  # not an error, since the remedy is a key of the study that is yet to be written
            console.print(f"warning: {bad_rows[0]}. {_UNLESS_SKIPPED}")
    else:
        files[folder / "sample_corpus.jsonl"] = _json_lines(records := _sample_corpus())
    if missing := next((name for name in behaviours if not os.path.isfile(_absolute(name))), None):
        raise CapprovError(f"--behaviour {missing}: no such file")
    entries = _benchmarks([*benchmarks, *behaviours], folder)
    if not entries:
        files[folder / "sample_benchmark.jsonl"] = _json_lines(_sample_benchmark())
        entries = {"sample": {"kind": "jsonl", "path": "sample_benchmark.jsonl"}}
    models = {"model": model and _model(model, folder), "query_model": query_model and _model(query_model, folder)}
    fields, contents = _documents(records, text_field, group_by)
    keys = text_keys(fields) | id_keys(records, contents, hashes_any=True)
    documents = list(chain.from_iterable(contents))
    for at, entry in enumerate(entries.values()):
        if behaviours and at >= len(benchmarks):
            entry["behaviour"] = "true"
        elif _seems_a_behaviour(entry, folder, any(one.is_structured for one in documents)):
            entry["behaviour"] = "likely"
    whole = whole_corpus_quota(count, any("behaviour" in entry for entry in entries.values()))
    renderer = Renderer(cache(lambda: _tokenizer(model)), has_model=bool(model))
    readable = (renderer.readable(one.utf8) if one.is_structured else one.utf8.decode() for one in documents)
    try:
        if patterns:
            list_corpus(patterns, fields.text, encoding).print_skipped()
            keys |= {} if show_document(documents[0], fields, renderer) else {"corpus.chat_template": False}
        if group_by or clusters:
            keys |= chosen_regions(records, list(sizes), readable, group_by, clusters)
        else:
            keys |= label_keys(records)
    except ValueError as error:
        raise CapprovError(f"--corpus: {error}") from None
    given = {"corpus.encoding": encoding, "corpus.file_share": _file_share(sizes)}
    keys |= {key: value for key, value in given.items() if value}
    labels = LabelSettings.model_validate(_section(keys, "labels"))
    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)  # JSON is YAML
    text = environment.from_string(Path(__file__).with_name("template.yaml").read_text()).render(
        name=(folder.name if path.stem == "study" and folder.name else path.stem)[:100],
        paths=[_from_study(pattern, folder) for pattern in corpus] or ["sample_corpus.jsonl"],
        corpus={key: value for key, value in _section(keys, "corpus").items() if "." not in key},
        fields={"id": "id", "text": "text"} | _section(keys, "corpus.fields"),
        labels=_section(keys, "labels"),
        benchmarks=entries,
        whole=whole,
        per_bin=first_docs_per_bin(labels.build_taxonomy().size),
        **models,
    )
    return {path: text, **files}


def _seems_a_behaviour(entry: dict[str, str], folder: Path, among_chats: bool) -> bool:
    written = {key: value for key, value in entry.items() if value}
    settings = BenchmarkSettings.model_validate(written, context={"folder": str(folder)})
    with suppress(OSError, CapprovError):  # the run names what is wrong with a file
        return is_likely_behaviour(settings, among_chats)
    return False


def _tokenizer(model: str | None) -> Any:
    if not model:
        raise CapprovError("the corpus holds token ids, so give the --model whose tokenizer reads them")
    return load_tokenizer(pin_model(_absolute(model) if os.path.isdir(_absolute(model)) else model))


def _section(keys: dict[str, Any], name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in keys.items() if key.startswith(f"{name}.")}


def _documents(
    records: list[Record], text_field: str | None, group_by: Sequence[str]
) -> tuple[TextFields, list[list[Content]]]:
    if text_field in ID_FIELDS:
        raise CapprovError(
            f"--text-field {text_field} is the id. Name the field with the text, the chat or the token ids."
        )
    fields = TextFields(text_field) if text_field else find_text(records, group_by)
    contents, problems = contents_of(records, fields)
    if not any(contents) and not text_field and fields == TextFields():
        raise CapprovError(
            f"--corpus: no field seems to hold a text, a chat or token ids. The fields are {', '.join(records[0])}. "
            "Name one with --text-field."
        )
    if not any(contents):
        raise CapprovError(f"--corpus: {problems[0].replace('in corpus.fields.text', 'with --text-field')}.")
    if problems:
        count = f"{len(problems):,} of the records read"
        console.print(f"warning: {count} hold no document, such as: {problems[0]}. {_UNLESS_SKIPPED}")
    return fields, contents


def _file_share(sizes: dict[str, int]) -> float | None:
    """For a corpus that is too large for a short first run, and has enough files to choose from."""
    share = _FIRST_LOOK_BYTES / max(sum(sizes.values()), 1)
    return float(f"{share:.1g}") if share <= 0.5 and len(sizes) >= _MANY_FILES else None


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _from_study(path: str, folder: Path) -> str:
    return path if "://" in path or os.path.isabs(path) else os.path.relpath(_absolute(path), folder)


def _model(name: str, folder: Path) -> str:
    if os.path.isdir(_absolute(name)):
        return os.path.join(".", _from_study(name, folder))
    if name.startswith((".", "~", "/")):
        raise CapprovError(f"the model {name}: no such folder")
    return name


def _benchmarks(arguments: list[str], folder: Path) -> dict[str, dict[str, str]]:
    """Each argument is a file, a built-in kind, or `kind=path`."""
    kinds = [kind for kind in get_args(Kind) if kind != "hub"]
    entries: dict[str, dict[str, str]] = {}
    for argument in arguments:
        kind, _, path = argument.partition("=")
        if kind in kinds:
            name = kind
            if path and "://" not in path and not glob(_absolute(path)) and not os.path.exists(_absolute(path)):
                raise CapprovError(f"--benchmark {argument}: no such file or folder")
            if kind in NOT_ON_THE_HUB and not path:
                raise CapprovError(f"--benchmark {kind} needs its files: write {kind}=PATH")
        elif os.path.isfile(_absolute(argument)) or "://" in argument:
            name, path = Path(argument).name.split(".")[0] or "mine", argument
            kind = {"json": "jsonl", "parquet": "parquet", "arrow": "parquet"}.get(file_kind(path) or "", "csv")
        else:
            raise CapprovError(f"--benchmark {argument} is not a file or a built-in kind. {suggest(kind, kinds)}")
        while name.casefold() in map(str.casefold, entries):
            name = f"{name}_{len(entries) + 1}"
        entries[name] = {"kind": kind, "path": path and _from_study(path, folder)}
    return entries


def _sample_corpus() -> list[dict[str, Any]]:
    return [
        {"id": f"{topic}-{format}-{days}", "text": frame.format(subject, days), "topic": topic, "format": format}
        for topic, subject in _SUBJECTS.items()
        for format, frame in _FRAMES.items()
        for days in (2, 3, 5)
    ]


def _sample_benchmark() -> list[dict[str, Any]]:
    questions = ["What needs rest and ice?", "What begins with moving a pawn?", "What is baked in an oven?"]
    return [{"question": text, "choices": list(_SUBJECTS.values()), "answer": i} for i, text in enumerate(questions)]


def _json_lines(records: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
