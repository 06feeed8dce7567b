"""The stage that trains and evaluates one adapter for each planned run."""

from __future__ import annotations

import gc
import math
import sys
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

import pyarrow.parquet as pq

from capprov.evaluation.items import LOSS
from capprov.files.tokenized import with_ids
from capprov.graph import STUDY, Facts, Input, Partitions, Reader, Recipe, Setting, Stage, Uses, stands_for, when_on
from capprov.messages import CapprovError
from capprov.models.loading import load_fresh_model, load_tokenizer, matmul_precision, release_model
from capprov.schemas import Row, write_table
from capprov.schemas import unlearning as schemas
from capprov.stages.corpus.rendering import Reading
from capprov.stages.unlearning.baseline import Examination, UnlearningBaseline
from capprov.stages.unlearning.plans import UnlearningPlan, sets_table
from capprov.study.unlearning import TrainerSettings
from capprov.unlearning.outcomes import EXPLANATIONS, FAILURES
from capprov.unlearning.plan import training_seed

if TYPE_CHECKING:
    from capprov.unlearning.trainer import Guard, History


def planned_runs(plan: Reader) -> dict[str, Row]:
    """The rows of a plan, by the partition key of their run."""
    return plan.cached("runs", lambda: {row["run"]: row for row in plan.rows(plan.stage.name)})


class UnlearningRuns(Stage):
    """The models that forgot a part of the corpus.

    One row for each unlearning run: why it stopped, and its perplexity on the documents to forget and on those to
    retain, before and after. The LoRA adapter that it trained is stored beside the table.
    """

    name = "unlearning_runs"
    tables = {name: schemas.RUNS}
    partitions = Partitions(name, lambda plan: list(planned_runs(plan)), UnlearningPlan)
    after = (UnlearningBaseline,)
    gpu = True

    plan = Input(UnlearningPlan)
    examination = Uses(Examination)
    reading = Uses(Reading)
    written_trainer = Setting(when_on(STUDY.unlearning).trainer)
    guard = Setting(when_on(STUDY.unlearning).guard)
    retain_docs = Setting(when_on(STUDY.unlearning).retain_docs)
    min_docs = Setting(when_on(STUDY.unlearning).min_docs)

    @stands_for(plan, written_trainer, guard, retain_docs, min_docs)
    def _training(self) -> Recipe:
        """The recipe holds this run's own documents and not the whole plan, so adding other runs does not redo it."""
        planned, guard = planned_runs(self.plan)[self.key], self.guard
        reading = (model := self.examination.model).reading(self.trainer.max_tokens)
        return {
            "run": self.key,
            "sets": planned["digest"],
            **({} if training_seed(planned) == planned["seed"] else {"seed": training_seed(planned)}),
            "trained": min(planned["forget_docs"], planned["retain_docs"]) >= self.min_docs,
            "retain_docs": min(self.retain_docs, planned["retain_docs"]),
            "trainer": self.trainer.result_settings(),
            "guard": guard and [self.examination.asked(guard.benchmark), guard.items, guard.floor],
        } | ({} if reading == model.fingerprint else {"reading": reading})

    @property
    def trainer(self) -> TrainerSettings:
        written = self.written_trainer
        return written.model_copy(update={"precision": self.examination.precision}) if written.precision else written

    def build(self, out: Path) -> Facts:
        summary: Row = {"run": self.key, "steps": 0, "stop_reason": "too_few_documents"}
        checks, answers = list[Row](), list[Row]()
        if self._training["trained"]:
            history = self._train_and_free_memory(out)
            checks, answers = [row | _perplexities(row) for row in history.checks], history.answers
            summary |= {
                "steps": history.step,
                "stop_reason": history.stop_reason,
                "shuffled_perplexity": _perplexity(history.shuffled_loss),
                **{f"{name}_before": value for name, value in _perplexities(history.checks[0]).items()},
                **_perplexities(history.checks[-1]),
            }
        self.write_tables(out, **{self.name: [summary]})
        write_table(out / "checks.parquet", checks, schemas.CHECKS)
        write_table(out / "accuracies.parquet", answers, schemas.ACCURACIES)
        steps, reason = summary["steps"], summary["stop_reason"]
        (out / "summary.md").write_text(f"Stopped at step {steps}: {EXPLANATIONS[reason]}.\n")
        return {"steps": steps, "stop_reason": reason}

    def _texts(self) -> dict[str, dict[str, list[tuple[str, str]]]]:
        """The id and text of each of this run's documents, under `forget` or `retain` and then under its topic."""
        with self.plan.output.file(f"{sets_table(self.plan.stage)}.parquet").open("rb") as file:
            members = pq.read_table(file, filters=[("run", "=", self.key)])
        with self.plan.output.file(schemas.TEXTS_FILE).open("rb") as file:
            found = pq.read_table(file, filters=[("doc_id", "in", members["doc_id"].to_pylist())]).to_pydict()
        tokens = (found.get(name) or [None] * len(found["text"]) for name in ("input_ids", "labels"))
        texts = dict(zip(found["doc_id"], map(with_ids, found["text"], *tokens), strict=True))
        strata: dict[str, dict[str, list[tuple[str, str]]]] = {"forget": defaultdict(list), "retain": defaultdict(list)}
        for member in members.to_pylist():
            strata[member["role"]][member["topic"]].append((member["doc_id"], texts[member["doc_id"]]))
        return strata

    def _train_and_free_memory(self, out: Path) -> History:
        import torch

        self.examination.auto.warn_if_slow(self.examination.precision)
        try:
            with matmul_precision(self.examination.precision):
                return self._train(out)
        except torch.OutOfMemoryError:
            pass  # its traceback holds the model, and so would an error raised here, while the next runs need the GPU
        finally:
            gc.collect()  # peft's wrappers form cycles
        raise CapprovError(
            "the GPU ran out of memory. Lower unlearning.trainer.batch_tokens or evaluation.batch_tokens, and the run "
            "resumes. If that is not enough, set unlearning.trainer.precision to bf16 or lower its max_tokens."
        )

    def _train(self, out: Path) -> History:
        from capprov.evaluation.evaluator import accuracies, model_context
        from capprov.unlearning.adapter import AdaptedModel
        from capprov.unlearning.trainer import DocumentStream, Trainer

        planned, texts, pin = planned_runs(self.plan)[self.key], self._texts(), self.examination.model
        tokenizer, benchmarks, seed = load_tokenizer(pin), self.examination.sets, training_seed(planned)
        release_model()
        base = load_fresh_model(pin, self.examination.precision)
        reader = self.reading.reader(pin, min(self.trainer.max_tokens, model_context(base)))
        model = AdaptedModel(base, self.trainer, seed)
        trainer = Trainer(
            model,
            DocumentStream(texts["forget"], planned["forget_docs"], reader, f"{seed}/forget"),
            DocumentStream(texts["retain"], self.retain_docs, reader, f"{seed}/retain"),
            self.trainer,
            seed,
            evaluate=lambda adapted: accuracies(benchmarks, adapted, tokenizer),
            guard=self._make_guard(tokenizer),
        )
        history = trainer.train(self.own.checkpoints)
        if history.stop_reason not in FAILURES:
            model.save(out / schemas.ADAPTER_FOLDER, pin.name, pin.commit)
        return history

    def _make_guard(self, tokenizer: Any) -> Guard | None:
        from capprov.evaluation.evaluator import evaluate
        from capprov.unlearning.trainer import Guard

        if self.guard is None:
            return None
        benchmark = self.examination.asked(self.guard.benchmark)
        if benchmark.metric == LOSS:
            raise CapprovError(f"unlearning.guard: {benchmark.name} is plain texts, which have no accuracy to guard")
        ids = [item.query_id for item in benchmark.items]
        asked = Random(0).sample(ids, min(self.guard.items, len(ids)))
        return Guard(lambda model: evaluate(benchmark, model, tokenizer, asked).accuracy, self.guard.floor)


def _perplexity(loss: float) -> float | None:
    """The perplexity that goes with a mean loss, or None if the loss is not a number or the result would overflow."""
    return math.exp(loss) if loss < math.log(sys.float_info.max) else None


def _perplexities(check: Row) -> Row:
    return {f"{role}_perplexity": _perplexity(check[f"{role}_loss"]) for role in ("forget", "retain")}
