"""The stages that take the queries' gradients and turn them into vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import CapprovError
from capprov.models.loading import load_tokenizer
from capprov.models.pins import ModelPin
from capprov.models.tokens import Example, encode_query
from capprov.schemas.attribution import GRADIENT_QUERIES, QUERY_VECTORS
from capprov.stages.attribution.method import Method, Sketch
from capprov.stages.evaluation.items import QUERY_SETS, query_set_key, query_set_name
from capprov.stages.evaluation.results import BenchmarkResults, stored_queries
from capprov.stages.models import ModelPins, Preflight, pinned_model
from capprov.store import Output, fingerprint

if TYPE_CHECKING:
    from torch import Tensor


class QueryGradients(Stage):
    """The gradient of each benchmark question.

    One row for each query whose projected gradient is stored. `queries.objective` says which tokens carry the loss.
    """

    name = asset = "query_gradients"
    tables = {"gradient_queries": GRADIENT_QUERIES}
    partitions = QUERY_SETS
    after = (Preflight,)
    gpu = True

    results = Input(BenchmarkResults)
    pins = Input(ModelPins)
    sets = Setting(STUDY.query_sets)
    max_tokens = Setting(STUDY.attribution.query_token_limit)
    sketch = Uses(Sketch)

    @stands_for(sets)
    def label(self) -> Recipe:
        return {"name": query_set_name(self.sets, self.key)}

    @stands_for(results, pins)
    def _queries(self) -> Recipe:
        """The recipe names the queries' texts, so a change in how they are evaluated takes no gradient again."""
        model = self._model.reading(self.max_tokens)
        return {"queries": self.results.output.facts["queries_digest"], "model": model, "code": self.version}

    @property
    def _model(self) -> ModelPin:
        return pinned_model(self.pins, self.sets[self.label["name"]].model_role)

    def build(self, out: Path) -> Facts:
        from capprov.attribution.passes import query_gradients

        name, results = self.label["name"], self.results.output
        queries = encoded_queries(stored_queries(results), load_tokenizer(self._model), self.max_tokens)
        if not queries:
            raise CapprovError(f"{name}: every query has fewer than two tokens, so none has a gradient")
        engine = self.sketch.load_engine(self._model)
        facts = query_gradients(engine, name, queries, out / "gradients", self.own.checkpoints)
        rows = [
            {"benchmark": name, "query_id": query_id, "tokens": len(gold.ids), "labelled_tokens": gold.labelled}
            for query_id, (gold, *_) in queries.items()
        ]
        self.write_tables(out, gradient_queries=rows)
        return facts | {"queries": len(queries), "excluded": results.facts["queries"] - len(queries)}


def encoded_queries(queries: list[dict[str, Any]], tokenizer: Any, max_tokens: int) -> dict[str, list[Example]]:
    """Tokenises each query's gold answer and then any distractors, by its id. A query without loss is left out."""
    encoded = {}
    for query in queries:
        wrong = query.get("distractors", ())
        prompts = [query["prompt"], *query.get("distractor_prompts", [query["prompt"]] * len(wrong))]
        gold, *others = (
            encode_query(tokenizer, prompt, completion, max_tokens, "is_text" in query)
            for prompt, completion in zip(prompts, [query["completion"], *wrong], strict=True)
        )
        others = [_weighted(one, gold) for one in others] if "is_contrast" in query else others
        encoded[query["query_id"]] = [gold, *others]
    return {query_id: own for query_id, own in encoded.items() if all(example.labelled for example in own)}


def _weighted(preferred: Example, unwanted: Example) -> Example:
    """Weighs a preferred reply by its likeness to the unwanted one, since it is there to cancel what they share."""
    first, second = (one.ids[one.first_label :] for one in (preferred, unwanted))
    return replace(preferred, weight=SequenceMatcher(None, first, second, autojunk=False).ratio() ** 2)


def stored_gradients(output: Output) -> Iterator[tuple[Tensor, Tensor]]:
    from capprov.attribution.passes import read_parts

    return read_parts(output.folder("gradients"))


class BenchmarkGradients(Inputs):
    """The benchmarks' gradients, without their names in the recipe, so that renaming one rescores nothing."""

    gradients = Input(QueryGradients)
    benchmarks = Setting(STUDY.benchmarks)

    @stands_for(gradients, benchmarks)
    def _unnamed(self) -> Recipe:
        return {"benchmarks": sorted(self._marks().values())}

    @property
    def names(self) -> list[str]:
        """The benchmarks' names in the order of the stored scores, which renaming one does not change."""
        return sorted(self._marks(), key=self._marks().__getitem__)

    def _marks(self) -> dict[str, str]:
        def mark(name: str) -> str:
            return fingerprint(self.gradients.recipe(query_set_key(name), without=[QueryGradients.label]))

        return self.gradients.cached("marks", lambda: {name: mark(name) for name in self.benchmarks})


class QueryVectors(Stage):
    """Each benchmark's gradients as one vector.

    The mean of a benchmark's or probe's query vectors, which documents are scored against. One row for each projection.
    """

    name = "query_vectors"
    tables = {"query_vectors": QUERY_VECTORS}
    partitions = QUERY_SETS

    gradients = Input(QueryGradients)
    sets = Setting(STUDY.query_sets, through=gradients)
    method = Uses(Method)

    def build(self, out: Path) -> Facts:
        from safetensors.torch import save_file

        from capprov.attribution.scoring import query_groups

        name, count = query_set_name(self.sets, self.key), self.gradients.output.facts["queries"]
        mean, groups = query_groups(stored_gradients(self.gradients.output), self.method.query_metric(), count)
        save_file({"mean": mean, "groups": groups}, out / "vectors.safetensors")
        rows = [
            {"benchmark": name, "projection": index, "queries": count, "length": length}
            for index, length in enumerate(mean.norm(dim=-1).tolist())
        ]
        self.write_tables(out, query_vectors=rows)
        return {"queries": count}
