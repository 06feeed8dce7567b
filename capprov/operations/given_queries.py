"""Queries that come with a request, and are no benchmark of a study."""

import os
import re
from collections.abc import Sequence
from typing import Any

from capprov.evaluation.items import Benchmark
from capprov.evaluation.prompts import query_rows
from capprov.evaluation.readers.catalog import read_catalogued
from capprov.evaluation.readers.sources import Row, file_rows, find_files, stem, within_limits
from capprov.files.records import field
from capprov.files.records.in_memory import records_in
from capprov.messages import CapprovError, console
from capprov.models.tokens import Example
from capprov.stages.attribution.gradients import encoded_queries
from capprov.study.benchmarks import BenchmarkSettings, QueryStyle

OWN_ROWS = BenchmarkSettings(kind="jsonl", path="queries")


def rows_in(data: Any, name: str) -> list[Row]:
    return [Row(f"{name}:{row}", record) for row, record in enumerate(records_in(data, name), 1)]


def example_rows(examples: Any, prompt: str | None, completion: str | None, encoding: str | None) -> list[Row]:
    """Of a file, of data in memory, or of one prompt and its completion."""
    if (examples is None) == (completion is None) or (prompt is not None and completion is None):
        raise CapprovError("give either a file of examples, or a prompt and its completion")
    if completion is not None:
        # Nobody types the space that a completion starts with.
        space = " " if re.fullmatch(r"[!-~][A-Za-z0-9]", f"{(prompt or '')[-1:]}{completion[:1]}") else ""
        return [Row("the example", {"prompt": prompt or "", "completion": space + completion})]
    if not isinstance(examples, str | os.PathLike):
        return rows_in(examples, "examples")
    files = find_files(os.path.expanduser(examples))
    if not (rows := within_limits(row for file in files for row in file_rows(file, stem(file), encoding))):
        raise CapprovError(f"{examples}: it holds no example")
    return rows


def given_queries(
    name: str, rows: Sequence[Row], behaviour: bool, style: QueryStyle, tokenizer: Any, max_tokens: int
) -> dict[str, list[Example]]:
    """A query that is a chat goes through the template even if the documents are none, such as a trainer's ids."""
    data = read_catalogued(OWN_ROWS.model_copy(update={"behaviour": behaviour}), rows)
    for note in data.notes:
        console.print(f"{name}: {note}")
    if not behaviour and any(field(row.record, "rejected") for row in rows):
        console.print(f"{name}: their `rejected` replies play no part. To trace those, call them `unwanted`.")
    if any(item.turns for item in data.items):
        style = style.model_copy(update={"chat_template": style.chat_template or "auto"})
    if not (queries := encoded_queries(query_rows(Benchmark(name, data), style, tokenizer), tokenizer, max_tokens)):
        raise CapprovError(f"{name}: every one has fewer than two tokens, so none has a gradient")
    return queries
