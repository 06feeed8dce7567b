"""A model's accuracy on each benchmark and on each of its subsets."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from capprov.evaluation.evaluator import evaluate
from capprov.evaluation.items import Benchmark, Outcome
from capprov.unlearning.outcomes import Row, mean


def accuracies(benchmarks: Iterable[Benchmark], model: Any, tokenizer: Any) -> list[Row]:
    """A benchmark's own row has the subset None."""
    rows = []
    for benchmark in benchmarks:
        result = evaluate(benchmark, model, tokenizer)
        rows.append(_row(benchmark, None, result.outcomes, result.accuracy))
        subsets = sorted({outcome.subset for outcome in result.outcomes})
        for subset in subsets if len(subsets) > 1 else ():
            outcomes = [outcome for outcome in result.outcomes if outcome.subset == subset]
            rows.append(_row(benchmark, subset, outcomes, fmean(outcome.score for outcome in outcomes)))
    return rows


def _row(benchmark: Benchmark, subset: str | None, outcomes: Sequence[Outcome], accuracy: float) -> Row:
    loss = mean([-outcome.gold_log_likelihood for outcome in outcomes if outcome.gold_log_likelihood is not None])
    return {"benchmark": benchmark.name, "subset": subset, "items": len(outcomes), "accuracy": accuracy, "loss": loss}
