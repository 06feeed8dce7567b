"""The stage that measures whether the model has learnt anything, and what a prompt's template alone would score."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from capprov.evaluation.prompts import query_request, without_content
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import tracked
from capprov.models.loading import load_tokenizer, matmul_precision
from capprov.models.pins import ModelPin
from capprov.models.tokens import Example, encode_query
from capprov.schemas.attribution import CONTROLS
from capprov.stages.attribution.gradients import encoded_queries
from capprov.stages.attribution.kronecker import WhitenedSketch
from capprov.stages.attribution.method import Method
from capprov.stages.evaluation.items import Benchmarks, query_set_key
from capprov.stages.evaluation.results import BenchmarkResults, following_documents, stored_queries
from capprov.stages.models import ModelPins, Preflight, pinned_model

TEMPLATES_FILE = "templates.safetensors"
CONTROL_QUERIES = 16


class Controls(Stage):
    """Checks on what the model has learnt.

    One row for each benchmark: the model's loss on some of its queries, beside that of a blind guess. It also keeps
    the gradient of the benchmark's prompt without any content.
    """

    name = "controls"
    deferred = True
    tables = {name: CONTROLS}
    after = (Preflight,)
    gpu = True

    results = Input(BenchmarkResults)
    benchmarks = Uses(Benchmarks)
    names = Setting(STUDY.benchmarks)
    pins = Input(ModelPins)
    max_tokens = Setting(STUDY.attribution.query_token_limit)
    sketch = Uses(WhitenedSketch)
    method = Uses(Method)

    @stands_for(results, benchmarks, names, pins)
    def _asked(self) -> Recipe:
        """The recipe names each benchmark's queries and model, and not how it is evaluated."""
        return {
            "benchmarks": [
                [name, self.results[query_set_key(name)].facts["queries_digest"], self._model(name)]
                for name in sorted(self.names)
            ]
        }

    def _model(self, name: str) -> ModelPin:
        return pinned_model(self.pins, self.benchmarks.sets[name].model_role)

    def build(self, out: Path) -> Facts:
        import torch
        from safetensors.torch import save_file

        from capprov.evaluation.likelihood import Scorer

        rows, templates = [], {}
        for name in tracked("Controls", self.names, "benchmarks"):
            tokenizer, engine = load_tokenizer(self._model(name)), self.sketch.load_engine(self._model(name))
            stored = stored_queries(self.results[query_set_key(name)])
            queries = list(encoded_queries(stored, tokenizer, self.max_tokens).values())
            golds = [gold for gold, *_ in queries[:: -(-len(queries) // CONTROL_QUERIES) or 1]]
            with matmul_precision(engine.precision):
                total = sum(one.total for one in Scorer(engine.model).score(golds))
            loss = -total / max(sum(gold.labelled for gold in golds), 1)
            rows.append({"benchmark": name, "loss": loss, "blind_loss": math.log(len(tokenizer))})
            fillers, metric = self._fillers(name, tokenizer), self.method.query_metric()
            if parts := [part.cpu() for _, part in engine.gradients(fillers, [f"{name}'s template"] * len(fillers))]:
                templates[query_set_key(name)] = metric.vectors(torch.cat(parts)).mean(0)
            del engine  # before another model loads
        save_file(templates, out / TEMPLATES_FILE)
        self.write_tables(out, controls=rows)
        return {"benchmarks": len(rows), "templates": len(templates)}

    def _fillers(self, name: str, tokenizer: Any) -> list[Example]:
        """Encodes the prompt's template without content. Gives nothing for plain texts or the objective `margin`."""
        benchmark, style = self.benchmarks[name], following_documents(self.benchmarks.sets[name].queries, self.pins)
        if benchmark.items[0].is_text or style.objective == "margin":
            return []
        bare = replace(benchmark, data=without_content(benchmark.data))
        requests = (query_request(bare, item, style, tokenizer) for item in bare.items)
        return [encode_query(tokenizer, one.context, one.completion, self.max_tokens) for one in requests]
