"""The defaults that depend on what a study's corpus and benchmarks hold."""

import os
from contextlib import suppress
from typing import Any

from capprov.corpus.contents import TextFields
from capprov.corpus.listing import FoundFile, choose_files, list_corpus
from capprov.corpus.survey import (
    contents_of,
    count_if_few,
    find_text,
    holds_chats,
    id_keys,
    label_keys,
    names_an_axis,
    read_some,
    text_keys,
)
from capprov.evaluation.readers.catalog import shows_a_behaviour
from capprov.messages import CapprovError, console
from capprov.store import Store, fingerprint
from capprov.study.benchmarks import FILE_KINDS, BenchmarkSettings
from capprov.study.corpus import CorpusSettings, whole_corpus_quota
from capprov.study.loading import Key, Outline, StudyFile

_Section = dict[str, Any]


def findings(file: StudyFile, outline: Outline, store: Store, offline: bool) -> dict[Key, Any]:
    """Values for the keys that the study leaves out, found by looking at its corpus and its benchmarks' files."""
    found, known = _of_the_corpus(file, outline.corpus, store, offline)
    traces_behaviour = False
    for section in ("benchmarks", "probes"):
        for name, settings in getattr(outline, section).items():
            key = section, name, "behaviour"
            if file.leaves_out(key) and _is_or_was_a_behaviour(settings, known.get("chats", False), store):
                found[key] = "likely"
            traces_behaviour |= section == "benchmarks" and bool(settings.behaviour or key in found)
    other_draws = ("tokens_per_bin", "proportional_docs", "until_reliability")
    quota = whole_corpus_quota(known.get("records"), traces_behaviour)
    if quota and all(file.leaves_out(("sample", key)) for key in other_draws):
        found["sample", "docs_per_bin"] = quota
    return found


def is_likely_behaviour(settings: BenchmarkSettings, among_chats: bool) -> bool:
    """Whether a benchmark seems to hold examples of a behaviour to trace. Only the start of local files is read."""
    return settings.kind in FILE_KINDS and "://" not in str(settings.path) and shows_a_behaviour(settings, among_chats)


def _is_or_was_a_behaviour(settings: BenchmarkSettings, among_chats: bool, store: Store) -> bool:
    """`is_likely_behaviour`, or its last answer while the file cannot be read, so that stored results stay readable."""
    last = store.read_ref(ref := f"findings/{fingerprint([settings.path, settings.columns])}")
    with suppress(OSError, CapprovError):
        if (found := is_likely_behaviour(settings, among_chats)) != bool(last):
            last = found
            store.write_ref(ref, found)
    return bool(last)


def _of_the_corpus(
    file: StudyFile, corpus: CorpusSettings, store: Store, offline: bool
) -> tuple[dict[Key, Any], _Section]:
    """The defaults that the corpus gives, and all that was seen of it. The store keeps that until a file changes."""
    if corpus.preset:  # it says where everything is
        return {}, {}
    labels = _labels_to_find(file)
    written = corpus.model_dump(include={"paths", "exclude", "encoding", "fields"}, exclude_unset=True)
    ref = f"findings/{fingerprint([written, corpus.chat_template, labels])}"
    known, is_remote = store.read_ref(ref), any("://" in path for path in corpus.paths)
    if not (is_remote and offline) and not (known and (is_remote or os.environ.get("CAPPROV_CHECK_INPUTS") == "0")):
        try:
            known = _renewed(known, corpus, labels, is_remote)
        except CapprovError:
            if not known:  # otherwise its results stay readable, whatever became of the corpus
                raise
        decides_a_key = known["keys"] or (known.get("records") and file.leaves_out(("sample", "docs_per_bin")))
        if known != store.read_ref(ref) and (decides_a_key or store.is_used):
            with suppress(OSError):  # the reader may have no right to write
                store.write_ref(ref, known)
    found = {tuple(key.split(".")): value for key, value in (known["keys"] if known else {}).items()}
    if not file.leaves_out(("sample", "proportional_docs")):  # it needs every document's labels
        found = {key: value for key, value in found.items() if key[-1] not in ("scope", "max_docs")}
    return found, known or {}


def _labels_to_find(file: StudyFile) -> _Section | None:
    """The study's `labels` as written, if they leave anything to find. None if they name a taxonomy or a model."""
    labels = file.written.get("labels") or {}
    if not isinstance(labels, dict) or labels.get("taxonomy") or labels.get("source") not in (None, "", "fields"):
        return None
    named = {key: value for key, value in labels.items() if value != ""}
    return None if any(isinstance(value, dict | list) for value in named.values()) else named


def _renewed(known: _Section | None, corpus: CorpusSettings, labels: _Section | None, is_remote: bool) -> _Section:
    """Looks at the corpus again, unless its files have the names, sizes and times that they had."""
    listing = list_corpus(corpus.paths, corpus.fields.text, corpus.encoding)
    files = choose_files(listing, corpus.exclude, share=1, seed=0).files
    stamp = None if is_remote else fingerprint([[one.name, one.size, os.stat(one.path).st_mtime_ns] for one in files])
    if known and known["stamp"] == stamp:
        return known
    records = None if is_remote else count_if_few(files, corpus.encoding)
    return {"stamp": stamp, "records": records, **_look(files, corpus, labels)}


def _look(files: list[FoundFile], corpus: CorpusSettings, labels: _Section | None) -> _Section:
    finds_axes = labels is not None and not names_an_axis(labels)
    records, _ = read_some(files, corpus.encoding, briefly=not finds_axes)
    if labels and not finds_axes and label_keys(records, labels):  # they are the corpus's own, and all must be found
        records, _ = read_some(files, corpus.encoding)
    written, keys = corpus.fields, dict[str, Any]()
    fields = TextFields(written.text, tuple(written.prompt), written.system)
    if not written.model_fields_set & {"text", "prompt", "system"}:
        keys |= text_keys(fields := find_text(records))
        if keys:
            console.print(f"The corpus's documents are read from {fields.named}. Set corpus.fields to choose others.")
    contents, _ = contents_of(records, fields)
    if "id" not in written.model_fields_set:
        keys |= id_keys(records, contents)
    if labels is not None:
        keys |= label_keys(records, labels)
    if is_structured := any(content.is_structured for own in contents for content in own):
        keys["corpus.loss"] = "replies"  # as by default, but here the key has an effect
    if holds_chats(contents):
        keys |= dict.fromkeys(["queries.chat_template", "evaluation.chat_template"] * corpus.chat_template, "auto")
    return {"keys": keys, "chats": is_structured}
