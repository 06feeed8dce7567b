"""The stage that reads the benchmarks and probes, and how later stages load them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from capprov.evaluation.items import ITEM_SET, Benchmark, ItemSet
from capprov.evaluation.prompts import require_letters, with_passage, without_content
from capprov.evaluation.readers import read_items
from capprov.evaluation.readers.doubts import doubts_about_text
from capprov.graph import STUDY, Facts, Input, Inputs, Partitions, Recipe, Setting, Stage, stands_for
from capprov.messages import CapprovError, console
from capprov.schemas.evaluation import BENCHMARK_ITEMS
from capprov.stages.example import ExampleInputs
from capprov.store import Output, fingerprint
from capprov.study.benchmarks import FILE_KINDS, BenchmarkSettings, QueryStyle

_ITEMS_FILE = "items.json"


def query_set_key(name: str) -> str:
    """Gives the partition key of a benchmark or probe. That is its name, unless the name has unsafe characters."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name) and "..." not in name:  # Dagster writes ranges with "..."
        return name
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:40] or 'set'}-{fingerprint(name)[:8]}"


def query_set_name(names: Iterable[str], key: str) -> str:
    for name in names:
        if query_set_key(name) == key:
            return name
    raise CapprovError(f"this study has no benchmark or probe with the partition key {key!r}")


QUERY_SETS = Partitions("query_sets", lambda study: [query_set_key(name) for name in study.query_sets])


def runs_evaluator(benchmark: Benchmark) -> bool:
    """Whether the model is asked the items. It is not if evaluation is off, or if the results were imported."""
    return benchmark.evaluation.enabled and benchmark.data.recorded_metric is None


def _refuse_what_cannot_be_asked(benchmark: Benchmark, style: QueryStyle) -> None:
    """Stops before any long work if there are too few solved examples, or too many choices to list by letter."""
    evaluated = runs_evaluator(benchmark)
    for subset in {item.subset for item in benchmark.items if not item.preamble}:
        benchmark.shots(subset, max(style.shots, (benchmark.evaluation.shots or 0) * evaluated))
    lettered = style.variant == "instruct_cot" or (style.form == "multiple_choice" and style.objective != "text")
    if lettered or (evaluated and benchmark.form == "multiple_choice"):
        for item in (item for item in benchmark.items if not item.verbatim):
            require_letters(benchmark, item)


def _advice(settings: BenchmarkSettings, data: ItemSet) -> Iterator[str]:
    """Tells the user what to check about the items that were read. These notes are printed, and not stored."""
    if settings.kind in (*FILE_KINDS, "hub"):
        yield from doubts_about_text(data, settings.columns, settings.queries.chat_template == "auto")
    if settings.behaviour:
        contrasts = sum(bool(item.preferred) for item in data.items)
        against = f" Unwanted replies that are set against a preferred one: {contrasts:,}." * bool(contrasts)
        yield f"its items are examples of a behaviour, which have no accuracy to judge.{against}"
    if len(data.items) == settings.limit and "limit" not in settings.model_fields_set:
        yield f"{settings.limit} items are drawn. Set its `limit` for more, or to null for all."


class BenchmarkItems(Stage):
    """The benchmarks' questions, as read.

    One row for each item of a benchmark or probe, as read from its files, after `include`, `exclude` and `limit`.
    """

    name = "benchmark_items"
    asset = "benchmarks"
    tables = {"benchmark_items": BENCHMARK_ITEMS}
    partitions = QUERY_SETS
    after = (ExampleInputs,)
    observes = True

    sets = Setting(STUDY.query_sets)
    evaluation = Setting(STUDY.evaluation, changes_result=False)

    @stands_for(sets)
    def _source(self) -> Recipe:
        name = query_set_name(self.sets, self.key)
        later = {"tier", "domain", "capability", "evaluation", "queries", "original"}
        source = {"name": name, "source": self.sets[name].model_dump(mode="json", exclude=later)}
        return source | ({"template": True} if self.sets[name].is_template else {})

    def build(self, out: Path) -> Facts:
        settings = self.sets[name := query_set_name(self.sets, self.key)]
        try:
            data = read_items(settings)
        except CapprovError as error:
            raise CapprovError(f"{name}: {error}") from None
        if settings.is_template:
            data = without_content(data)
        elif settings.variant_of and data.recorded_metric:  # those results are of another model or prompt
            data = replace(data, items=tuple(replace(item, recorded=None) for item in data.items), recorded_metric=None)
        _refuse_what_cannot_be_asked(Benchmark(name, data, settings.evaluation.over(self.evaluation)), settings.queries)
        for note in (*data.notes, *(() if settings.variant_of else _advice(settings, data))):
            console.print(f"{name}: {note}")
        (out / _ITEMS_FILE).write_bytes(ITEM_SET.dump_json(data))
        rows = [{"benchmark": name, **vars(item), "question": with_passage(item, item.question)} for item in data.items]
        self.write_tables(out, benchmark_items=rows)
        notes = {"notes": " ".join(data.notes)} if data.notes else {}
        return {"items": len(data.items), "subsets": len({item.subset for item in data.items}), **notes}


class Benchmarks(Inputs):
    """Lets a stage load any benchmark or probe by name, with its stored items and its evaluation settings."""

    items = Input(BenchmarkItems)
    sets = Setting(STUDY.query_sets)
    evaluation = Setting(STUDY.evaluation)

    def output(self, name: str) -> Output:
        return self.items[query_set_key(name)]

    def __getitem__(self, name: str) -> Benchmark:
        output = self.output(name)

        def load() -> Benchmark:
            data = ITEM_SET.validate_json(output.file(_ITEMS_FILE).read_bytes())
            return Benchmark(name, data, self.sets[name].evaluation.over(self.evaluation))

        return self.items.cached(name, load)
