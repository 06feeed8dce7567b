"""The items on which damage is measured, and the document model's accuracy on them."""

from dataclasses import replace
from pathlib import Path
from random import Random

from pydantic import TypeAdapter

from capprov.evaluation.items import Benchmark, ItemSet
from capprov.evaluation.readers import read_items
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.errors import CapprovError
from capprov.models.loading import load_model, load_tokenizer, matmul_precision
from capprov.schemas import write_table
from capprov.schemas.unlearning import BASELINE, HELD_OUT_ITEMS
from capprov.stages.evaluation import load_benchmark, query_set_key
from capprov.stages.models import pinned_model
from capprov.stages.unlearning.inputs import guides, precision, section
from capprov.store.recipes import Recipe
from capprov.study import Study

_ITEMS_FILE = "items.json"
_ITEM_SETS = TypeAdapter(dict[str, ItemSet])


class HeldOutItems(Stage):
    """One row for each item on which a guiding benchmark's damage is measured. None of them is among its queries."""

    name = "held_out_items"
    deps = ("benchmark_items",)
    tables = {"held_out_items": HELD_OUT_ITEMS}
    observes = True

    def enabled(self, study: Study) -> bool:
        return study.unlearning is not None and study.unlearning.held_out

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        items = pipeline.stage("benchmark_items")
        keys = sorted(map(query_set_key, guides(pipeline.study)))
        return {"sources": [[items.recipe(pipeline, key), pipeline.output(items.name, key)] for key in keys]}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        sets = {name: _left_out(pipeline, name) for name in sorted(guides(pipeline.study))}
        (out / _ITEMS_FILE).write_bytes(_ITEM_SETS.dump_json(sets))
        rows = [{"benchmark": name, **vars(item)} for name, data in sets.items() for item in data.items]
        write_table(out / "held_out_items.parquet", rows, HELD_OUT_ITEMS)
        return {"items": len(rows)}


def _left_out(pipeline: Pipeline, name: str) -> ItemSet:
    """As many items as there are queries, if so many are left. One that repeats a query's text does not count."""
    settings, queries = pipeline.study.query_sets[name], load_benchmark(pipeline, name).items
    whole = read_items(settings.model_copy(update={"limit": None}))
    asked = {(item.question, item.answer) for item in queries}
    left = [item for item in whole.items if (item.question, item.answer) not in asked]
    if not left:
        raise CapprovError(
            f"unlearning.held_out: all {len(whole.items)} items of {name} are queries, so none is left to evaluate. "
            f"Set benchmarks.{name}.limit to at most half of them."
        )
    chosen = sorted(Random(settings.seed).sample(range(len(left)), min(len(left), len(queries))))
    return replace(whole, items=tuple(left[position] for position in chosen))


def asked_of_document_model(pipeline: Pipeline, name: str) -> Benchmark:
    """Without a chat template that was meant for the query model: the base model seldom has one."""

    def load() -> Benchmark:
        benchmark = load_benchmark(pipeline, name)
        if pipeline.study.model.queries and pipeline.study.query_sets[name].model_role == "queries":
            return replace(benchmark, evaluation=benchmark.evaluation.model_copy(update={"chat_template": False}))
        return benchmark

    return pipeline.cached(("asked of the document model", name), load)


def evaluated_sets(pipeline: Pipeline) -> list[Benchmark]:
    """Every benchmark, and the probes that the `unlearning` section names."""

    def load() -> list[Benchmark]:
        sets = [
            asked_of_document_model(pipeline, name)
            for name in [*pipeline.study.benchmarks, *section(pipeline.study).probes]
        ]
        if "held_out_items" not in pipeline.stages:
            return sets
        held_out = _ITEM_SETS.validate_json(pipeline.output("held_out_items").file(_ITEMS_FILE).read_bytes())
        return [replace(benchmark, data=held_out.get(benchmark.name, benchmark.data)) for benchmark in sets]

    return pipeline.cached("unlearning's benchmarks", load)


def evaluation_recipe(pipeline: Pipeline) -> Recipe:
    return {
        "model": pinned_model(pipeline, "documents"),
        "precision": precision(pipeline.study),
        "benchmarks": {benchmark.name: benchmark for benchmark in evaluated_sets(pipeline)},
    }


class UnlearningBaseline(Stage):
    """One row for each benchmark and each of its subsets: the document model's accuracy before any unlearning."""

    name = "unlearning_baseline"
    deps = ("model_pins", "benchmark_items", "held_out_items")
    tables = {"unlearning_baseline": BASELINE}

    def enabled(self, study: Study) -> bool:
        return study.unlearning is not None

    def uses_gpu(self, study: Study) -> bool:
        return True

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return evaluation_recipe(pipeline)

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.evaluation.evaluator import accuracies

        pin = pinned_model(pipeline, "documents")
        with matmul_precision(precision(pipeline.study)):
            rows = accuracies(evaluated_sets(pipeline), load_model(pin, precision(pipeline.study)), load_tokenizer(pin))
        write_table(out / "unlearning_baseline.parquet", rows, BASELINE)
        return {"items": sum(row["items"] for row in rows if row["subset"] is None)}
