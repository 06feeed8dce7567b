"""One unlearning run: steps, stopping rules, periodic evaluation and checkpoints."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from random import Random
from typing import Any

import torch

from capprov.messages import CapprovError, progress
from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.schemas import Row
from capprov.store import Checkpoints
from capprov.study.draws import proportional_quotas
from capprov.study.unlearning import TrainerSettings
from capprov.unlearning.adapter import AdaptedModel
from capprov.unlearning.outcomes import StopReason

# The direction is NGDiff's (Bu et al., arXiv 2410.22086).
# The guard and smoothing of the rate are GeN's (arXiv 2407.02772).
_SMOOTHING = 0.9
_LARGEST_CHANGE = 2.0


def update_direction(forget: torch.Tensor, retain: torch.Tensor, settings: TrainerSettings) -> torch.Tensor:
    """The clipped direction that Adam is given, from the gradients of the forget loss and of the retain loss.

    Descending NGDiff's never raises the retain loss or lowers the forget loss, to first order.
    """
    if settings.method == "ngdiff":
        direction = _unit(retain) - _unit(forget)
    else:
        direction = settings.retain_weight * retain - forget
    return direction * (settings.clip / direction.double().norm()).clamp(max=1).item()


def _unit(gradient: torch.Tensor) -> torch.Tensor:
    wide = gradient.double()  # squares of very small or large entries leave fp32's range
    return (wide / wide.norm()).to(gradient.dtype)


def adapted_rate(rate: float, behind: float, here: float, ahead: float) -> float:
    """Moves the rate towards the minimum of the parabola through the losses a step behind, here and a step ahead.

    It stays as it is unless the step goes downhill and the parabola opens upward.
    """
    slope, curvature = behind - ahead, behind - 2 * here + ahead
    if not (0 < slope < math.inf and 0 < curvature < math.inf):
        return rate
    bounded = min(max(rate / 2 * slope / curvature, rate / _LARGEST_CHANGE), rate * _LARGEST_CHANGE)
    return _SMOOTHING * rate + (1 - _SMOOTHING) * bounded


Document = tuple[str, str]
"""An id and a text."""


class DocumentStream:
    """Endless batches. Each epoch draws `per_epoch` texts afresh, in proportion to the strata, and shuffles them."""

    def __init__(
        self, strata: Mapping[str, Sequence[Document]], per_epoch: int, reader: WindowReader, seed: str
    ) -> None:
        self._strata, self._reader, self._seed = strata, reader, seed
        names = sorted(strata)
        sizes = [len(strata[name]) for name in names]
        self.size = min(per_epoch, sum(sizes))
        self._shares = dict(zip(names, proportional_quotas(sizes, self.size), strict=True))
        self.epoch = lru_cache(maxsize=1)(self._draw_epoch)

    def _draw_epoch(self, number: int) -> list[Document]:
        rng = Random(f"{self._seed}/{number}")
        texts = [text for name, share in self._shares.items() for text in rng.sample(self._strata[name], share)]
        rng.shuffle(texts)
        return texts

    def batch(self, step: int, size: int) -> list[Example]:
        """The tokenized documents of one step. A set that is smaller than a batch is given whole, and only once."""
        size = min(size, self.size)
        places = [divmod(position, self.size) for position in range(step * size, (step + 1) * size)]
        doc_ids, texts = zip(*(self.epoch(epoch)[index] for epoch, index in places), strict=True)
        return self._reader.examples(doc_ids, texts)


class UnitAdam:
    """Adam's step per unit rate, apart from the weights, so that a rate can be probed before the step is taken."""

    def __init__(self, like: torch.Tensor) -> None:
        self._moved = torch.zeros_like(like)
        self.optimizer = torch.optim.Adam([self._moved], lr=1.0)

    def step(self, direction: torch.Tensor) -> torch.Tensor:
        self._moved.zero_()
        self._moved.grad = direction
        self.optimizer.step()
        return -self._moved


_CHECKPOINT = "trainer.pt"


@dataclass(frozen=True)
class Guard:
    accuracy: Callable[[Any], float]
    """Measures a model's accuracy on the general questions."""
    floor: float
    """The share of the accuracy at step 0 below which the run stops."""

    def trips(self, accuracy: float, baseline: float) -> bool:
        return round(accuracy - self.floor * baseline, 9) < 0  # in floats, 0.72 is less than 0.9 * 0.8


@dataclass
class History:
    rate: float
    shuffled_loss: float
    """The base model's loss on the token-shuffled forget documents."""
    step: int = 0
    stop_reason: StopReason | None = None
    checks: list[Row] = field(default_factory=list)
    """step, forget_loss, retain_loss, learning_rate and guard_accuracy, from step 0."""
    answers: list[Row] = field(default_factory=list)
    """What `evaluate` gave, each row with its step."""


class Trainer:
    def __init__(
        self,
        model: AdaptedModel,
        forget: DocumentStream,
        retain: DocumentStream,
        settings: TrainerSettings,
        seed: int,
        evaluate: Callable[[Any], list[Row]],
        guard: Guard | None = None,
    ) -> None:
        self._model, self._forget, self._retain, self._settings, self._seed = model, forget, retain, settings, seed
        self._evaluate, self._guard = evaluate, guard
        self._adam = UnitAdam(model.weights)
        self._forget_sample = forget.batch(0, settings.check_docs)
        self._retain_sample = retain.batch(0, settings.check_docs)

    def train(self, checkpoints: Checkpoints) -> History:
        settings = self._settings
        history = self._resume(checkpoints) or self._start()
        saved = time.monotonic()
        with progress("Unlearning", settings.max_steps - history.step, "steps") as advance:
            while history.stop_reason is None:
                history.stop_reason = self._step(history) or self._check_and_evaluate(history)
                if history.stop_reason is None and time.monotonic() - saved >= settings.checkpoint_seconds:
                    self._save(history, checkpoints)
                    saved = time.monotonic()
                advance(1)
        return history

    def _start(self) -> History:
        rng = Random(f"{self._seed}/shuffle")
        shuffled = [_shuffled(document, rng) for document in self._forget_sample]
        history = History(self._settings.learning_rate, self._model.loss(shuffled))
        history.checks.append(self._measure(history))
        return history

    def _step(self, history: History) -> StopReason | None:
        """Moves the weights, or says why it cannot."""
        settings, model = self._settings, self._model
        dropout = Random(f"{self._seed}/dropout/{history.step}")
        retain_batch = self._retain.batch(history.step, settings.batch_size)
        forget = model.gradient(self._forget.batch(history.step, settings.batch_size), dropout)
        retain = model.gradient(retain_batch, dropout)
        if not (forget.isfinite().all() and retain.isfinite().all()):
            return "diverged"
        if not forget.any() or (settings.method == "ngdiff" and not retain.any()):
            return "zero_gradient"
        if not (direction := update_direction(forget, retain, settings)).any():
            return "zero_gradient"
        weights, unit_step = model.weights, self._adam.step(direction)
        history.step += 1
        if settings.adapt_rate_every and history.step % settings.adapt_rate_every == 0:
            losses = [self._loss_at(weights + side * history.rate * unit_step, retain_batch) for side in (1, 0, -1)]
            history.rate = adapted_rate(history.rate, *losses)
        model.weights = weights - history.rate * unit_step
        return None

    def _loss_at(self, weights: torch.Tensor, batch: list[Example]) -> float:
        self._model.weights = weights
        return self._model.loss(batch)

    def _check_and_evaluate(self, history: History) -> StopReason | None:
        """Checks the stopping rules and evaluates the benchmarks, each when it is due. A check always comes first."""
        settings = self._settings
        evaluation_due = history.step % settings.evaluate_every == 0
        if not (evaluation_due or history.step % settings.check_every == 0 or history.step == settings.max_steps):
            return None
        try:
            reason = self._check(history)
            if (reason or evaluation_due) and reason != "diverged":
                history.answers += [{"step": history.step, **row} for row in self._evaluate(self._model.model)]
        except CapprovError:  # the base model answered the same items, so what is refused is a non-finite output
            return "diverged"
        return reason

    def _check(self, history: History) -> StopReason | None:
        now = self._measure(history)
        history.checks.append(now)
        # A model that finds ordinary text as unlikely as shuffled text is broken, whatever it has forgotten.
        broken = max(history.shuffled_loss, 2 * history.checks[0]["retain_loss"])
        if not (math.isfinite(now["forget_loss"]) and now["retain_loss"] < broken):
            return "diverged"
        if self._guard and self._guard.trips(now["guard_accuracy"], history.checks[0]["guard_accuracy"]):
            return "guard"
        if now["forget_loss"] >= history.shuffled_loss:
            return "forget_perplexity"
        return "max_steps" if history.step == self._settings.max_steps else None

    def _measure(self, history: History) -> Row:
        forget, retain = self._model.loss(self._forget_sample), self._model.loss(self._retain_sample)
        usable = math.isfinite(forget + retain)
        return {
            "step": history.step,
            "forget_loss": forget,
            "retain_loss": retain,
            "learning_rate": history.rate,
            "guard_accuracy": self._guard.accuracy(self._model.model) if self._guard and usable else None,
        }

    def _save(self, history: History, checkpoints: Checkpoints) -> None:
        state = {"history": asdict(history), "weights": self._model.weights, "adam": self._adam.optimizer.state_dict()}
        with checkpoints.saving(_CHECKPOINT) as path:
            torch.save(state, path)

    def _resume(self, checkpoints: Checkpoints) -> History | None:
        path = checkpoints.load(_CHECKPOINT)
        if path is None:
            return None
        state = torch.load(path, map_location="cpu", weights_only=True)
        self._model.weights = state["weights"]
        self._adam.optimizer.load_state_dict(state["adam"])
        return History(**state["history"])


def _shuffled(document: Example, rng: Random) -> Example:
    """The document with those of its tokens that carry loss in a random order."""
    ids, places = list(document.ids), document.label_places
    for place, token in zip(places, rng.sample([ids[place] for place in places], len(places)), strict=True):
        ids[place] = token
    return replace(document, ids=ids)
