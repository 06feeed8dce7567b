"""The items on which damage is measured, and the document model's accuracy on them."""

import math
from dataclasses import replace
from pathlib import Path
from random import Random

from pydantic import TypeAdapter

from capprov.evaluation.items import Benchmark, ItemSet
from capprov.evaluation.readers import read_items
from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Stage, Uses, stands_for, when_on
from capprov.messages import CapprovError
from capprov.models.loading import load_model, load_tokenizer, matmul_precision
from capprov.models.pins import ModelPin
from capprov.schemas.unlearning import BASELINE, HELD_OUT_ITEMS
from capprov.stages.evaluation.items import Benchmarks, query_set_key
from capprov.stages.models import ModelPins, Preflight, pinned_model
from capprov.stages.precision import AutoPrecision
from capprov.study.attribution import Precision

_ITEMS_FILE = "items.json"
_ITEM_SETS = TypeAdapter(dict[str, ItemSet])


class HeldOutItems(Stage):
    """The questions that test unlearning.

    With `unlearning.held_out`, a benchmark whose scores choose what is forgotten is tested on items that did not help
    to score the documents. One row for each such item.
    """

    name = "held_out_items"
    asset = "benchmarks"
    tables = {"held_out_items": HELD_OUT_ITEMS}
    observes = True
    only_if = when_on(STUDY.unlearning).held_out

    benchmarks = Uses(Benchmarks)
    guides = Setting(STUDY.unlearning_guides)

    @stands_for(benchmarks, guides)
    def _sources(self) -> Recipe:
        items, keys = self.benchmarks.items, sorted(map(query_set_key, self.guides))
        return {"sources": [[items.recipe(key), items[key]] for key in keys]}

    def build(self, out: Path) -> Facts:
        sets = {name: self._left_out(name) for name in sorted(self.guides)}
        (out / _ITEMS_FILE).write_bytes(_ITEM_SETS.dump_json(sets))
        rows = [{"benchmark": name, **vars(item)} for name, data in sets.items() for item in data.items]
        self.write_tables(out, held_out_items=rows)
        return {"items": len(rows)}

    def _left_out(self, name: str) -> ItemSet:
        """A random draw of the benchmark's items whose text is in no query. It is at most as large as the queries."""
        settings, queries = self.benchmarks.sets[name], self.benchmarks[name].items
        whole = read_items(settings.model_copy(update={"limit": None}))
        asked = {(item.question, item.answer) for item in queries}
        left = [item for item in whole.items if (item.question, item.answer) not in asked]
        if not left:
            raise CapprovError(
                f"unlearning.held_out: all {len(whole.items)} items of {name} are queries, so none is left to "
                f"evaluate. Set benchmarks.{name}.limit to at most half of them."
            )
        chosen = sorted(Random(settings.seed).sample(range(len(left)), min(len(left), len(queries))))
        return replace(whole, items=tuple(left[position] for position in chosen))


class Examination(Inputs):
    """The model that unlearns, and what it is tested on: every benchmark, and the probes that `unlearning` names."""

    pins = Input(ModelPins)
    benchmarks = Uses(Benchmarks)
    held_out = Input(HeldOutItems, optional=True)
    always_asked = Setting(STUDY.benchmarks)
    probes = Setting(when_on(STUDY.unlearning).probes)
    query_model = Setting(when_on(STUDY.model).queries)
    written_precision = Setting(STUDY.unlearning_precision)
    auto = Uses(AutoPrecision)

    @stands_for(pins, benchmarks, held_out, always_asked, probes, query_model, written_precision)
    def _content(self) -> Recipe:
        benchmarks = {benchmark.name: benchmark for benchmark in self.sets}
        return {"precision": self.precision, "model": self.model, "benchmarks": benchmarks}

    @property
    def precision(self) -> Precision:
        return self.auto.resolve(self.written_precision)

    @property
    def model(self) -> ModelPin:
        return pinned_model(self.pins, "documents")

    @property
    def sets(self) -> list[Benchmark]:
        def load() -> list[Benchmark]:
            sets = [self.asked(name) for name in [*self.always_asked, *self.probes]]
            if not self.held_out.on:
                return sets
            held_out = _ITEM_SETS.validate_json(self.held_out.output.file(_ITEMS_FILE).read_bytes())
            return [replace(benchmark, data=held_out.get(benchmark.name, benchmark.data)) for benchmark in sets]

        return self.held_out.cached("sets", load)

    def asked(self, name: str) -> Benchmark:
        """A benchmark as the unlearning model is asked it: without a chat template that was meant for another model."""
        benchmark = self.benchmarks[name]
        asks_another = self.query_model and self.benchmarks.sets[name].model_role == "queries"
        if asks_another and benchmark.evaluation.chat_template != "auto":
            untemplated = benchmark.evaluation.model_copy(update={"chat_template": False})
            return self.held_out.cached(("asked", name), lambda: replace(benchmark, evaluation=untemplated))
        return benchmark


class UnlearningBaseline(Stage):
    """The model's accuracy before unlearning.

    One row for each benchmark and each of its subsets: the document model's accuracy before any unlearning.
    """

    name = "unlearning_baseline"
    tables = {"unlearning_baseline": BASELINE}
    only_if = STUDY.unlearning
    after = (Preflight,)
    gpu = True

    examination = Uses(Examination)

    @stands_for()
    def _positions(self) -> Recipe:
        model = self.examination.model
        return {"reading": model.reading(math.inf)} if model.short_length else {}

    def build(self, out: Path) -> Facts:
        from capprov.evaluation.evaluator import accuracies

        pin, precision = self.examination.model, self.examination.precision
        self.examination.auto.warn_if_slow(precision)
        with matmul_precision(precision):
            rows = accuracies(self.examination.sets, load_model(pin, precision), load_tokenizer(pin))
        self.write_tables(out, unlearning_baseline=rows)
        return {"items": sum(row["items"] for row in rows if row["subset"] is None)}
