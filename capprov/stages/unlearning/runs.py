"""The stages that train and evaluate one adapter for each planned run."""

from __future__ import annotations

import gc
import math
import sys
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow.parquet as pq

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Partitions, Stage
from capprov.messages.errors import CapprovError
from capprov.models.loading import load_fresh_model, load_tokenizer, matmul_precision, release_model
from capprov.schemas import write_table
from capprov.schemas.unlearning import (
    ACCURACIES,
    ACCURACIES_FILE,
    ADAPTER_FOLDER,
    CHECKS,
    CHECKS_FILE,
    RUNS,
    TEXTS_FILE,
)
from capprov.stages.models import pinned_model
from capprov.stages.unlearning.baseline import asked_of_document_model, evaluated_sets, evaluation_recipe
from capprov.stages.unlearning.inputs import followup_experiments, precision, section
from capprov.store.recipes import Recipe
from capprov.study import Study
from capprov.unlearning.outcomes import Row
from capprov.unlearning.stops import EXPLANATIONS, FAILURES

if TYPE_CHECKING:
    from capprov.unlearning.trainer import Guard, History


def _planned(pipeline: Pipeline, plan: str) -> dict[str, Row]:
    return pipeline.cached(plan, lambda: {row["run"]: row for row in pipeline.table(plan).to_pylist()})


def _partitions(name: str, plan: str) -> Partitions:
    return Partitions(name, lambda run: list(_planned(run, plan)), found_by=plan)


class _Runs(Stage):
    plan: ClassVar[str]
    sets_table: ClassVar[str]

    def uses_gpu(self, study: Study) -> bool:
        return True

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        """It holds this run's own sets and not the plan, so adding an experiment or a seed redoes no run."""
        settings, planned = section(pipeline.study), _planned(pipeline, self.plan)[key]
        guard = settings.guard
        return {
            "run": key,
            "sets": planned["digest"],
            "trained": self._has_enough(pipeline, key),
            "retain_docs": min(settings.retain_docs, planned["retain_docs"]),
            "trainer": settings.trainer.result_settings(),
            "guard": guard and [asked_of_document_model(pipeline, guard.benchmark), guard.items, guard.floor],
            **evaluation_recipe(pipeline),
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        summary: Row = {"run": key, "steps": 0, "stop_reason": "too_few_documents"}
        checks, answers = list[Row](), list[Row]()
        if self._has_enough(pipeline, key):
            history = self._train_and_free_memory(pipeline, key, out)
            checks, answers = [row | _perplexities(row) for row in history.checks], history.answers
            summary |= {
                "steps": history.step,
                "stop_reason": history.stop_reason,
                "shuffled_perplexity": _perplexity(history.shuffled_loss),
                **{f"{name}_before": value for name, value in _perplexities(history.checks[0]).items()},
                **_perplexities(history.checks[-1]),
            }
        write_table(out / f"{self.name}.parquet", [summary], RUNS)
        write_table(out / CHECKS_FILE, checks, CHECKS)
        write_table(out / ACCURACIES_FILE, answers, ACCURACIES)
        (out / "summary.md").write_text(
            f"Stopped at step {summary['steps']}: {EXPLANATIONS[summary['stop_reason']]}.\n"
        )
        return {"steps": summary["steps"], "stop_reason": summary["stop_reason"]}

    def _has_enough(self, pipeline: Pipeline, key: str) -> bool:
        planned = _planned(pipeline, self.plan)[key]
        return min(planned["forget_docs"], planned["retain_docs"]) >= section(pipeline.study).min_docs

    def _texts(self, pipeline: Pipeline, key: str) -> dict[str, dict[str, list[str]]]:
        """By role, then by topic."""
        plan = pipeline.output(self.plan)
        with plan.file(f"{self.sets_table}.parquet").open("rb") as file:
            members = pq.read_table(file, filters=[("run", "=", key)])
        with plan.file(TEXTS_FILE).open("rb") as file:
            found = pq.read_table(file, filters=[("doc_id", "in", members["doc_id"].to_pylist())]).to_pydict()
        texts = dict(zip(found["doc_id"], found["text"], strict=True))
        strata: dict[str, dict[str, list[str]]] = {"forget": defaultdict(list), "retain": defaultdict(list)}
        for member in members.to_pylist():
            strata[member["role"]][member["topic"]].append(texts[member["doc_id"]])
        return strata

    def _train_and_free_memory(self, pipeline: Pipeline, key: str, out: Path) -> History:
        import torch

        try:
            with matmul_precision(precision(pipeline.study)):
                return self._train(pipeline, key, out)
        except torch.OutOfMemoryError:
            pass  # its traceback holds the model, and so would an error raised here, while the next runs need the GPU
        finally:
            gc.collect()  # peft's wrappers form cycles
        raise CapprovError(
            "the GPU ran out of memory. Lower unlearning.trainer.batch_tokens or evaluation.batch_tokens, and the run "
            "resumes. If that is not enough, set unlearning.trainer.precision to bf16 or lower its max_tokens."
        )

    def _train(self, pipeline: Pipeline, key: str, out: Path) -> History:
        from capprov.evaluation.evaluator import accuracies, model_context
        from capprov.unlearning.adapter import AdaptedModel
        from capprov.unlearning.batches import DocumentStream
        from capprov.unlearning.trainer import Trainer

        settings, planned, texts = (
            section(pipeline.study),
            _planned(pipeline, self.plan)[key],
            self._texts(pipeline, key),
        )
        pin, seed = pinned_model(pipeline, "documents"), planned["seed"]
        tokenizer, benchmarks = load_tokenizer(pin), evaluated_sets(pipeline)
        release_model()
        base = load_fresh_model(pin, precision(pipeline.study))
        max_tokens = min(settings.trainer.max_tokens, model_context(base))
        model = AdaptedModel(base, settings.trainer, seed)
        trainer = Trainer(
            model,
            DocumentStream(texts["forget"], planned["forget_docs"], tokenizer, max_tokens, f"{seed}/forget"),
            DocumentStream(texts["retain"], settings.retain_docs, tokenizer, max_tokens, f"{seed}/retain"),
            settings.trainer,
            seed,
            evaluate=lambda adapted: accuracies(benchmarks, adapted, tokenizer),
            guard=_guard(pipeline, tokenizer),
        )
        history = trainer.train(pipeline.output(self.name, key).checkpoints)
        if history.stop_reason not in FAILURES:
            model.save(out / ADAPTER_FOLDER, pin.name, None if pin.is_local else pin.revision)
        return history


class UnlearningRuns(_Runs):
    """One row for each unlearning run: why it stopped, and its perplexities. Its LoRA adapter lies beside it."""

    name = "unlearning_runs"
    plan, sets_table = "unlearning_plan", "unlearning_sets"
    deps = (plan, "unlearning_baseline")
    partitions = _partitions(name, plan)
    tables = {name: RUNS}

    def enabled(self, study: Study) -> bool:
        return study.unlearning is not None


class FollowupRuns(_Runs):
    """One row for each unlearning run whose topics came from the single-topic outcomes."""

    name = "followup_runs"
    plan, sets_table = "followup_plan", "followup_sets"
    deps = (plan, "unlearning_baseline")
    partitions = _partitions(name, plan)
    tables = {name: RUNS}

    def enabled(self, study: Study) -> bool:
        return bool(followup_experiments(study))


def _guard(pipeline: Pipeline, tokenizer: Any) -> Guard | None:
    from capprov.evaluation.evaluator import evaluate
    from capprov.unlearning.trainer import Guard

    settings = section(pipeline.study).guard
    if settings is None:
        return None
    benchmark = asked_of_document_model(pipeline, settings.benchmark)
    ids = [item.query_id for item in benchmark.items]
    asked = Random(0).sample(ids, min(settings.items, len(ids)))
    return Guard(lambda model: evaluate(benchmark, model, tokenizer, asked).accuracy, settings.floor)


def _perplexity(loss: float) -> float | None:
    """None for a loss that is not a number, or too large to have one."""
    return math.exp(loss) if loss < math.log(sys.float_info.max) else None


def _perplexities(check: Row) -> Row:
    return {f"{role}_perplexity": _perplexity(check[f"{role}_loss"]) for role in ("forget", "retain")}
