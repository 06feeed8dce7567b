"""Writes a first study, fitted to what the user's files hold."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from glob import glob
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, get_args

from jinja2 import Environment

from capprov.corpus.contents import Content, TextFields
from capprov.corpus.enrichment import estimate_tokens_in_any_script
from capprov.corpus.layouts import Record, leaves
from capprov.corpus.listing import list_corpus
from capprov.corpus.rendering import Renderer, TemplateRefusal
from capprov.corpus.survey import (
    MOST_LABELLED,
    MOST_OWN_LABELS,
    commonest_labels,
    contents_of,
    count_if_few,
    find_text,
    id_keys,
    label_counts,
    label_keys,
    read_some,
    text_keys,
)
from capprov.files.records import field, file_kind
from capprov.files.tokenized import Tokenized
from capprov.messages import CapprovError, console, first_few, suggest
from capprov.messages.advice import fitting_budget
from capprov.models.loading import load_tokenizer
from capprov.models.pins import pin_model
from capprov.stages.findings import is_likely_behaviour
from capprov.study.benchmarks import NOT_ON_THE_HUB, BenchmarkSettings, Kind
from capprov.study.corpus import EMBEDDING_MODEL, ID_FIELDS, LabelSettings, first_docs_per_bin, whole_corpus_quota

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"
_SHOWN_CHARS, _MEASURED_DOCUMENTS = 600, 1000
_UNLESS_SKIPPED = "A run stops there unless you set corpus.skip_bad_rows: true."
_FIRST_LOOK_BYTES, _MANY_FILES = 10e9, 100
_CLUSTERED = 2000
_LEAST_COVERED = 0.5
_FEW_TO_LABEL = 10_000
_SUBJECTS = {"health": "a sprained ankle", "games": "a chess opening", "food_and_dining": "a loaf of rye bread"}
_FRAMES = {
    "faq": "What should I know about {}? Start slowly, ask someone who knows, and check your progress every {} days.",
    "personal_blog": "This week I thought of nothing but {}. My sister laughed for {} days, and then she helped.",
}
_SAMPLE_CORPUS = [
    {"id": f"{topic}-{format}-{days}", "text": frame.format(subject, days), "topic": topic, "format": format}
    for topic, subject in _SUBJECTS.items()
    for format, frame in _FRAMES.items()
    for days in (2, 3, 5)
]
_QUESTIONS = ["What needs rest and ice?", "What begins with moving a pawn?", "What is baked in an oven?"]
_SAMPLE_BENCHMARK = [{"question": q, "choices": [*_SUBJECTS.values()], "answer": at} for at, q in enumerate(_QUESTIONS)]


def starter_files(
    path: Path,
    corpus: list[str],
    model: str | None,
    query_model: str | None,
    benchmarks: dict[str, dict[str, str]],
    encoding: str | None,
    text_field: str | None,
    group_by: Sequence[str],
    clusters: int | None,
) -> tuple[dict[Path, str], list[str]]:
    """The texts of the study and of any made-up corpus or benchmark, and the command that should follow `plan`."""
    if not (model or corpus):
        model = _SMALL_MODEL
    if query_model and not model:
        raise CapprovError("--query-model needs --model, the one that was trained on the corpus")
    folder, samples = path.absolute().parent, dict[str, list[Any]]()
    patterns, sizes, count = [_absolute(pattern) for pattern in corpus], {}, None
    if patterns:
        listed = list_corpus(patterns, text_field or "text", encoding).files
        sizes = {file.name: file.size for file in listed}
        records, bad_rows = read_some(listed, encoding)
        count = None if any("://" in pattern for pattern in patterns) else count_if_few(listed, encoding)
        if bad_rows:  # not an error, since the remedy is a key of the study that is yet to be written
            console.print(f"warning: {bad_rows[0]}. {_UNLESS_SKIPPED}")
    else:
        records = samples["sample_corpus.jsonl"] = _SAMPLE_CORPUS
    if not benchmarks:
        samples["sample_benchmark.jsonl"] = _SAMPLE_BENCHMARK
        benchmarks = {"sample": {"kind": "jsonl", "path": "sample_benchmark.jsonl"}}
    models = {"model": model and _model(model, folder), "query_model": query_model and _model(query_model, folder)}
    fields, contents = _documents(records, text_field, group_by)
    keys = text_keys(fields) | id_keys(records, contents, hashes_any=True)
    documents = list(chain.from_iterable(contents))
    for entry in benchmarks.values():
        settings = BenchmarkSettings.model_validate(entry, context={"folder": str(folder)})
        with suppress(OSError, CapprovError):  # the run names what is wrong with a file
            if is_likely_behaviour(settings, any(one.is_structured for one in documents)):
                entry.setdefault("behaviour", "likely")
    renderer = Renderer(cache(lambda: _tokenizer(model)), has_model=bool(model))
    try:
        if patterns:
            list_corpus(patterns, fields.text, encoding).print_skipped()
            keys |= _show_document(documents[0], fields, renderer)
        texts = (_readable(one, renderer) for one in documents)
        keys |= _chosen_axes(records, list(sizes), texts, group_by, clusters) or label_keys(records)
        budget = _fitting_budget(documents, renderer)
    except ValueError as error:
        raise CapprovError(f"--corpus: {error}") from None
    given = {"corpus.encoding": encoding, "corpus.file_share": _file_share(sizes)}
    keys |= {key: value for key, value in given.items() if value}
    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)  # JSON is YAML
    text = environment.from_string(Path(__file__).with_name("template.yaml").read_text()).render(
        name=(folder.name if path.stem == "study" and folder.name else path.stem)[:100],
        paths=[_from_study(pattern, folder) for pattern in corpus] or ["sample_corpus.jsonl"],
        corpus={key: value for key, value in _section(keys, "corpus").items() if "." not in key},
        fields={"id": "id", "text": "text"} | _section(keys, "corpus.fields"),
        labels=_section(keys, "labels"),
        benchmarks=benchmarks,
        whole=whole_corpus_quota(count, any("behaviour" in entry for entry in benchmarks.values())),
        per_bin=first_docs_per_bin(LabelSettings.model_validate(_section(keys, "labels")).build_taxonomy().size),
        budget=budget,
        **models,
    )
    files = {folder / name: "".join(f"{json.dumps(row)}\n" for row in rows) for name, rows in samples.items()}
    return {path: text, **files}, ["run"] if model else ["mix", "--target", next(iter(benchmarks)), "--tokens", budget]


def _readable(content: Content, renderer: Renderer) -> str:
    return renderer.readable(content.utf8) if content.is_structured else content.utf8.decode()


def _fitting_budget(documents: list[Content], renderer: Renderer) -> str:
    """A budget for the distinct documents that were read."""
    distinct = list(dict.fromkeys(documents))
    measured = [_readable(one, renderer) for one in distinct[:: -(-len(distinct) // _MEASURED_DOCUMENTS)]]
    return fitting_budget(sum(estimate_tokens_in_any_script(measured)) * len(distinct) // len(measured))


def _show_document(content: Content, fields: TextFields, renderer: Renderer) -> dict[str, bool]:
    """Prints a document. If the model's chat template refuses it, the result is the key that turns that off."""
    keys, form, text = {}, "", _readable(content, renderer)
    try:
        text = renderer.for_model(content.utf8) if content.is_structured and renderer.has_model else text
    except TemplateRefusal as error:
        console.print(f"warning: {error} This study does so.")
        keys["corpus.chat_template"] = False
    if isinstance(text, Tokenized):
        form = f", in {len(text.ids):,} tokens"
        form += "" if text.trained is None else f", of which {text.trained.sum():,} carry loss"
    console.print(f"The first document ({fields.named}) as the model will see it{form}:")
    console.print("\n".join(f"  | {line}" for line in text[:_SHOWN_CHARS].split("\n")))
    if len(text) > _SHOWN_CHARS:
        console.print(f"  and {len(text) - _SHOWN_CHARS:,} more characters.")
    return keys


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


def benchmark_entries(benchmarks: list[str], behaviours: list[str], folder: Path) -> dict[str, dict[str, str]]:
    """The `benchmarks` section of a study in `folder`. Each argument is a file, a built-in kind, or `kind=path`."""
    if missing := next((name for name in behaviours if not os.path.isfile(_absolute(name))), None):
        raise CapprovError(f"--behaviour {missing}: no such file")
    kinds = [kind for kind in get_args(Kind) if kind != "hub"]
    entries: dict[str, dict[str, str]] = {}
    for at, argument in enumerate([*benchmarks, *behaviours]):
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
        entries[name] |= {"behaviour": "true"} if at >= len(benchmarks) else {}
    return entries


def _chosen_axes(
    records: list[Record], files: list[str], texts: Iterable[str], group_by: Sequence[str], clusters: int | None
) -> dict[str, Any]:
    """Values of the keys under `labels`, or none if the user named no axis. Clusters come first, as the topics."""
    if len(set(group_by)) < len(group_by) or len(group_by) + bool(clusters) > 2:
        raise CapprovError("a map has at most two axes: give --group-by for two fields, or for one beside --clusters")
    axes, keys = [_grouped(records, files, path) for path in group_by], dict[str, Any]()
    if clusters:
        axes.insert(0, ({"source": "zero_shot"}, _clusters(texts, clusters), False))
    for name, (source, labels, has_others) in zip(("topic", "format"), axes, strict=False):
        keys |= {f"labels.{name}": source} | ({"labels.skip_unknown": True} if has_others else {})
        keys.setdefault("labels.taxonomy", {})[f"{name}s"] = labels
    if clusters and len(records) > _FEW_TO_LABEL:  # a small corpus's own clusters are worth having for every document
        keys |= {"labels.scope": "sample", "labels.max_docs": MOST_LABELLED}
    return keys


def _grouped(records: list[Record], files: list[str], path: str) -> tuple[Any, list[Any], bool]:
    """The source of an axis, its labels, and whether rarer values were left out."""
    source: Any = path
    try:
        counts = label_counts((field(record, path) for record in records), path)
    except ValueError as error:
        raise CapprovError(f"--group-by: {error}. Name a field that has one.") from None
    if not counts and path == "folder":
        source, counts = {"source": "folder"}, _folders(files)
    elif not counts:
        known = dict.fromkeys(name for record in records[:1000] for name, _ in leaves(record))
        nested = [name for name in known if name.endswith(f".{path}")]
        raise CapprovError(
            f"--group-by: no record has a value for {path!r}. {suggest(path, nested or [*known, 'folder'])}"
        )
    names = commonest_labels(counts)
    if len(names) < 2:
        raise CapprovError(f"--group-by {path}: the documents that were read have only one, so there is nothing to map")
    if cut := len(names) > MOST_OWN_LABELS:
        names = names[:MOST_OWN_LABELS]
        covered = sum(count for _, count in counts.most_common(MOST_OWN_LABELS)) / counts.total()
        account = f"it has {len(counts):,} values, and the {MOST_OWN_LABELS} commonest cover {covered:.0%}"
        if covered < _LEAST_COVERED:
            raise CapprovError(f"--group-by {path}: {account}. Choose a coarser field.")
        console.print(f"{path}: {account}. The rest get no bin.")
    console.print(f"{path} has {len(names)} values: {first_few(names)}.")
    return source, sorted(names), cut


def _folders(files: list[str]) -> Counter[str]:
    """Counts the files in each folder, at the first depth where their folders differ."""
    paths = [parts for name in files if (parts := name.split("/")[:-1])]
    found = Counter[str]()
    for depth in range(1, max(map(len, paths), default=0) + 1):
        if len(found := Counter("/".join(parts[:depth]) for parts in paths)) > 1:
            break
    return found


def _clusters(documents: Iterable[str], count: int) -> list[Any]:
    from capprov.corpus.clusters import cluster_labels
    from capprov.corpus.zero_shot import MAX_TOKENS, Embedder
    from capprov.models.pins import pin_model

    texts = list(dict.fromkeys(text for text in documents if text.strip()))
    texts = Random(0).sample(texts, min(len(texts), _CLUSTERED))
    if len(texts) < 2 * count:
        raise CapprovError(f"--clusters {count} needs {2 * count} different documents, and {len(texts)} were found")
    labels = cluster_labels(texts, Embedder(pin_model(EMBEDDING_MODEL), MAX_TOKENS).embed(texts), count)
    console.print(f"Clusters of {len(texts):,} documents: {'; '.join(label['name'] for label in labels)}.")
    return labels
