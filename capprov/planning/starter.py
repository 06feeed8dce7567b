"""Writes a first study, fitted to what the user's files hold."""

import json
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, get_args

from jinja2 import Environment

from capprov.corpus.listing import list_corpus
from capprov.errors import CapprovError, suggest
from capprov.records import field, file_kind, read_records
from capprov.study.benchmarks import FILE_KINDS, Kind
from capprov.taxonomy import WEB_ORGANIZER

_RECORDS = 2000
_FILES = 20
_MOST_OWN_LABELS = 100
_ID_FIELDS = ("id", "doc_id", "document_id", "_id", "uuid")
_TEXT_FIELDS = ("text", "content", "body", "document", "raw_content")
_SUBJECTS = {"health": "a sprained ankle", "games": "a chess opening", "food_and_dining": "a loaf of rye bread"}
_FRAMES = {
    "faq": "What should I know about {}? Start slowly, ask someone who knows, and check your progress every {} days.",
    "personal_blog": "This week I thought of nothing but {}. My sister laughed for {} days, and then she helped.",
}


def starter_files(
    path: Path, corpus: Sequence[str], model: str, query_model: str | None, benchmarks: Sequence[str]
) -> dict[Path, str]:
    """The study's text, and that of a made-up corpus or benchmark where the user named none."""
    folder, files = path.absolute().parent, {}
    if corpus:
        records = _first_records([_absolute(pattern) for pattern in corpus])
    else:
        records = _sample_corpus()
        files[folder / "sample_corpus.jsonl"] = _json_lines(records)
    entries = _benchmarks(benchmarks, folder)
    if not entries:
        files[folder / "sample_benchmark.jsonl"] = _json_lines(_sample_benchmark())
        entries = {"sample": {"kind": "jsonl", "path": "sample_benchmark.jsonl"}}
    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)  # JSON is YAML
    text = environment.from_string(Path(__file__).with_name("template.yaml").read_text()).render(
        name=(folder.name if path.stem == "study" and folder.name else path.stem)[:100],
        paths=[_from_study(pattern, folder) for pattern in corpus] or ["sample_corpus.jsonl"],
        model=_model(model, folder),
        query_model=query_model and _model(query_model, folder),
        benchmarks=entries,
        **_corpus_settings(records),
    )
    return {path: text, **files}


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _from_study(path: str, folder: Path) -> str:
    return path if "://" in path or os.path.isabs(path) else os.path.relpath(_absolute(path), folder)


def _model(name: str, folder: Path) -> str:
    return os.path.join(".", _from_study(name, folder)) if os.path.isdir(name) else name


def _first_records(patterns: list[str]) -> list[dict[str, Any]]:
    files = list_corpus(patterns).files
    records: list[dict[str, Any]] = []
    for file in files[:: -(-len(files) // _FILES)]:
        if file_kind(file.path) == "text":
            records.append({"id": file.name, "text": ""})
        else:
            records += [record for _, record in islice(read_records(file.path), _RECORDS)]
    if not records:
        raise CapprovError(f"{files[0].path} holds no record")
    return records


def _corpus_settings(records: list[dict[str, Any]]) -> dict[str, Any]:
    def first_present(paths: Sequence[str], share: float = 1) -> str | None:
        present = (p for p in paths if sum(field(r, p, None) is not None for r in records) >= share * len(records))
        return next(present, None)

    text_field, id_field = first_present(_TEXT_FIELDS, 0.5), first_present(_ID_FIELDS)
    if text_field is None:  # the field that holds the most text
        text_field = max(records[0], key=lambda key: sum(len(str(record.get(key) or "")) for record in records))
    labels, taxonomy = {}, dict[str, Any]()
    for axis in (WEB_ORGANIZER.topics, WEB_ORGANIZER.formats):
        dolma3 = "metadata.weborganizer_max" if axis.name == "topic" else "metadata.weborganizer_format_max"
        path = first_present((axis.name, f"metadata.{axis.name}", dolma3), 0.5)
        values = [field(record, path, None) for record in records] if path else []
        seen = sorted({str(value) for value in values if value not in (None, "")})
        own = any(axis.find(value) is None for value in seen)
        labels[axis.name] = None if own and len(seen) > _MOST_OWN_LABELS else path
        taxonomy[axis.name] = seen if own and labels[axis.name] else "weborganizer"
    words = median(len(str(field(record, text_field, "")).split()) for record in records)
    return {
        "id_field": id_field or "id",
        "text_field": text_field,
        "hash_ids": id_field is None,
        "dolma3": first_present(["metadata.weborganizer_max"], 0.01) is not None,
        "labels": labels,
        "taxonomy": taxonomy if any(value != "weborganizer" for value in taxonomy.values()) else None,
        "min_tokens": 64 if words >= 100 else 2,
    }


def _benchmarks(arguments: Sequence[str], folder: Path) -> dict[str, dict[str, str]]:
    """Each argument is a file, a built-in kind, or `kind=path`."""
    kinds = [kind for kind in get_args(Kind) if kind not in (*FILE_KINDS, "hub")]
    entries: dict[str, dict[str, str]] = {}
    for argument in arguments:
        kind, _, path = argument.partition("=")
        if kind in kinds:
            name = kind
        elif os.path.isfile(argument) or "://" in argument:
            name, path = Path(argument).name.split(".")[0] or "mine", argument
            kind = {"json": "jsonl", "parquet": "parquet"}.get(file_kind(path) or "", "csv")
        else:
            raise CapprovError(f"--benchmark {argument} is not a file or a built-in kind. {suggest(kind, kinds)}")
        if name in entries:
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
