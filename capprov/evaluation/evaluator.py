"""Asks a causal language model a benchmark's items: for likelihoods, sampled solutions or its own reasoning."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from capprov.evaluation.gate import average, last_number, sample_metrics
from capprov.evaluation.generation import Sampling, generate
from capprov.evaluation.items import LONGEST_TEXT, LOSS, Benchmark, Item, Outcome
from capprov.evaluation.likelihood import Likelihood, Scorer
from capprov.evaluation.prompts import Request, evaluation_request, query_template, reasoning_request
from capprov.messages import Advance, CapprovError, progress
from capprov.models.parts import context_length, require_known_tokens
from capprov.models.tokens import Example, encode_query
from capprov.schemas import Row, mean
from capprov.study.benchmarks import QueryStyle

_UNLIMITED = 1 << 30
_NEAR_TIE = {"full": 2e-3, "reduced": 0.25}
"""Log-likelihoods closer than this could swap places through rounding, in fp32 and in fewer bits."""
_TIE_PASS_TOKENS = 1024
"""Near ties are common in fewer bits, and one item cannot fill a GPU. Any other size would round differently."""
_REASONING_STOPS = ("Question:", "</s>", "<|im_end|>", "So the answer is")
"""A blank line is no stop here, since instruct models reason in paragraphs."""


@dataclass(frozen=True)
class Evaluation:
    outcomes: list[Outcome]
    macro: bool

    @property
    def accuracy(self) -> float:
        return average([o.score for o in self.outcomes], [o.subset for o in self.outcomes], self.macro)


@dataclass(frozen=True)
class _Encoded:
    item: Item
    request: Request
    examples: list[Example]
    unconditional: list[Example]
    truncated: bool


_encoded: WeakKeyDictionary[Benchmark, dict[Any, _Encoded]] = WeakKeyDictionary()
"""On a small model tokenising costs as much as the passes do, and unlearning evaluates hundreds of times."""


def evaluate(
    benchmark: Benchmark, model: Any, tokenizer: Any, only: Collection[str] | None = None, all_metrics: bool = False
) -> Evaluation:
    """Evaluates the items whose ids are in `only`, or all. The model runs without dropout and is left as it was.

    The unconditional accuracy costs further passes, so it is computed only if it decides, or with `all_metrics`.
    """
    items = [item for item in benchmark.items if only is None or item.query_id in only]
    unconditional = all_metrics or benchmark.choice_metric == "acc_uncond"
    limit = _context_limit(benchmark, model)
    groups: dict[str, list[_Encoded]] = {}
    remembered = _encoded.setdefault(benchmark, {})
    for item in items:
        key = (tokenizer, limit, unconditional, item.query_id)
        if key not in remembered:
            remembered[key] = _encode(benchmark, item, tokenizer, limit, unconditional)
            ids = [max(example.ids) for example in remembered[key].examples]
            require_known_tokens(model, ids, f"{benchmark.name}, item {item.query_id}")
        request = remembered[key].request
        groups.setdefault(request.context_start(request.shared), []).append(remembered[key])

    modes = {module: module.training for module in model.modules()}
    model.eval()
    outcomes: dict[str, Outcome] = {}
    try:
        total = sum(len(entry.examples) + len(entry.unconditional) for group in groups.values() for entry in group)
        with progress(f"Evaluating {benchmark.name}", total, "requests") as advance:
            for preamble, group in groups.items():
                # The preamble's last tokens may merge with the text that follows.
                prefix = _tokenize(tokenizer, preamble, _UNLIMITED)[:-2] if preamble else []
                outcomes |= _score_items(benchmark, Scorer(model, prefix), group, advance)
        outcomes |= _judge_samples(benchmark, model, tokenizer, [item for item in items if item.sampled], outcomes)
    finally:
        for module, training in modes.items():
            module.training = training
    return Evaluation([outcomes[item.query_id] for item in items], benchmark.data.protocol.macro)


def accuracies(benchmarks: Iterable[Benchmark], model: Any, tokenizer: Any) -> list[Row]:
    """The accuracy and loss on each benchmark, in a row with the subset None, and on each of its subsets."""
    rows = []
    for benchmark in benchmarks:
        whole = evaluate(benchmark, model, tokenizer)
        results: dict[str | None, Evaluation] = {None: whole}
        if len(subsets := sorted({outcome.subset for outcome in whole.outcomes})) > 1:
            results |= {name: Evaluation([o for o in whole.outcomes if o.subset == name], False) for name in subsets}
        for subset, result in results.items():
            loss = mean([-o.gold_log_likelihood for o in result.outcomes if o.gold_log_likelihood is not None])
            measures = {"items": len(result.outcomes), "accuracy": result.accuracy, "loss": loss}
            rows.append({"benchmark": benchmark.name, "subset": subset, **measures})
    return rows


def model_context(model: Any) -> int:
    return context_length(model) or _UNLIMITED


def _context_limit(benchmark: Benchmark, model: Any) -> int:
    """The last token of a request is only predicted, so it need not fit in the model's context."""
    usual = LONGEST_TEXT if benchmark.items[0].is_text else _UNLIMITED
    return min(benchmark.evaluation.max_tokens or usual, model_context(model) + 1)


def _tokenize(tokenizer: Any, prompt: str, max_tokens: int) -> list[int]:
    return encode_query(tokenizer, prompt, "", max_tokens).ids


def _encode(benchmark: Benchmark, item: Item, tokenizer: Any, limit: int, unconditional: bool) -> _Encoded:
    request = evaluation_request(benchmark, item, tokenizer)
    examples = [encode_query(tokenizer, *pair, limit, item.is_text) for pair in request.pairs]
    where = f"{benchmark.name}, item {item.query_id}"
    if not all(example.labelled for example in examples):
        what = "the text is" if item.is_text else "the prompt and the answer make"
        raise CapprovError(f"{where}: {what} a single token, which nothing predicts")
    longest = max(len(example.ids) for example in examples)
    if longest > limit:
        raise CapprovError(f"{where}: an answer alone has {longest - 1} tokens, and a request may have {limit}")
    truncated = longest == limit and any(
        len(encode_query(tokenizer, *pair, limit + 1, item.is_text).ids) > limit for pair in request.pairs
    )
    bare = request.continuations if unconditional and item.choices else ()
    unasked = [encode_query(tokenizer, request.bare_context, text, limit) for text in bare]
    return _Encoded(item, request, examples, unasked, truncated)


def _score_items(benchmark: Benchmark, scorer: Scorer, group: list[_Encoded], advance: Advance) -> dict[str, Outcome]:
    model = scorer.model
    examples = [example for entry in group for example in entry.examples + entry.unconditional]
    scores = iter(scorer.score(examples, benchmark.evaluation.batch_tokens, advance))
    on_gpu, metric = model.device.type != "cpu", benchmark.choice_metric
    reduced = model.dtype.itemsize < 4 or (on_gpu and torch.backends.cuda.matmul.allow_tf32)
    found, tied = {}, {}
    for entry in group:
        key, own = entry.item.query_id, entry.examples + entry.unconditional
        found[key] = [next(scores) for _ in own]
        if not all(math.isfinite(likelihood.total) for likelihood in found[key]):
            raise CapprovError(f"{benchmark.name}, item {key}: the model's output is not finite")
        if entry.item.choices and _nearly_tied(entry, found[key], metric, _NEAR_TIE["reduced" if reduced else "full"]):
            tied[key] = own
    again = scorer.score_apart(list(tied.values()), _TIE_PASS_TOKENS if on_gpu and reduced else 0)
    found.update(zip(tied, again, strict=True))  # so that the batch cannot decide
    return {entry.item.query_id: _judge_likelihoods(benchmark, entry, found[entry.item.query_id]) for entry in group}


def _divisors(entry: _Encoded, metric: str) -> list[int]:
    if metric == "acc_per_token":
        return [example.labelled for example in entry.examples]
    if metric == "acc_per_char":
        return [len(text) for text in entry.request.continuations]  # OLMES counts the leading space
    return [1] * len(entry.examples)


def _choice_scores(entry: _Encoded, found: Sequence[Likelihood], metric: str) -> list[float]:
    count = len(entry.examples)
    if metric == "acc_uncond":
        return [found[i].total - found[count + i].total for i in range(count)]
    return [found[i].total / divisor for i, divisor in enumerate(_divisors(entry, metric))]


def _nearly_tied(entry: _Encoded, found: Sequence[Likelihood], metric: str, tolerance: float) -> bool:
    scores, divisors = _choice_scores(entry, found, metric), _divisors(entry, metric)
    best = scores.index(max(scores))
    return any(
        i != best and scores[best] - score < tolerance / min(divisors[i], divisors[best])
        for i, score in enumerate(scores)
    )


def _judge_likelihoods(benchmark: Benchmark, entry: _Encoded, found: Sequence[Likelihood]) -> Outcome:
    item, gold, metric = entry.item, entry.request.gold, benchmark.choice_metric
    totals = tuple(likelihood.total for likelihood in found[: len(entry.examples)])
    outcome = Outcome(item.query_id, item.subset, 0.0, None, None, totals[gold], totals, truncated=entry.truncated)
    loss = {LOSS: -totals[0] / entry.examples[0].labelled}
    if item.is_text:
        return replace(outcome, metrics=loss)
    if not item.choices:
        answers = zip((item.answer, *item.also_accepted), found, strict=False)
        given = next((answer for answer, likelihood in answers if likelihood.greedy), None)
        hit = float(given is not None)
        metrics = (loss if benchmark.continues_passages else {}) | {"exact_match": hit}
        return replace(outcome, score=hit, prediction=given, metrics=metrics)
    picks = {}
    for name in ["acc_raw", "acc_per_token", "acc_per_char"] + ["acc_uncond"] * bool(entry.unconditional):
        scores = _choice_scores(entry, found, name)
        picks[name] = scores.index(max(scores))
    metrics = {name: float(pick in item.right) for name, pick in picks.items()}
    pick = picks[metric]
    return replace(outcome, score=metrics[metric], prediction=item.choices[pick], predicted_index=pick, metrics=metrics)


def _judge_samples(
    benchmark: Benchmark, model: Any, tokenizer: Any, items: list[Item], scored: dict[str, Outcome]
) -> dict[str, Outcome]:
    """Judges problems by sampled solutions. `scored` already has their gold solutions' likelihoods."""
    if not items:
        return {}
    settings = benchmark.evaluation
    if (room := _context_limit(benchmark, model) - settings.max_new_tokens) < 1:
        raise CapprovError(f"{benchmark.name}: evaluation.max_new_tokens leaves no room for the prompt; lower it")
    contexts = {item.query_id: evaluation_request(benchmark, item, tokenizer).context for item in items}
    prompts = {key: _tokenize(tokenizer, context, room) for key, context in contexts.items()}
    sampling = Sampling(settings.max_new_tokens, settings.temperature, settings.top_p, settings.repeats, settings.seed)
    with progress(f"Sampling solutions to {benchmark.name}", len(items), "items") as advance:
        solutions = generate(model, tokenizer, prompts, sampling, settings.batch_tokens, advance)
    outcomes = {}
    for item in items:
        samples = solutions[item.query_id]
        metrics = sample_metrics(samples, item.answer)
        numbers = Counter(number for sample in samples if (number := last_number(sample)))
        outcomes[item.query_id] = replace(
            scored[item.query_id],
            score=metrics["pass@1"],
            prediction=numbers.most_common(1)[0][0] if numbers else None,
            metrics=metrics,
            samples=tuple(samples),
            truncated=len(_tokenize(tokenizer, contexts[item.query_id], _UNLIMITED)) > room,
        )
    return outcomes


def with_reasoning(benchmark: Benchmark, style: QueryStyle, model: Any, tokenizer: Any) -> Benchmark:
    """The benchmark with the model's own greedy reasoning in each item that needs it, to be evaluated after that."""
    if (room := model_context(model) - style.reasoning_tokens) < 1:
        raise CapprovError(f"{benchmark.name}: queries.reasoning_tokens leaves no room for the prompt; lower it")
    prompts = {
        item.query_id: _tokenize(tokenizer, reasoning_request(benchmark, item, style, tokenizer).context, room)
        for item in benchmark.items
        if item.needs_reasoning
    }
    sampling = Sampling(style.reasoning_tokens, stops=_REASONING_STOPS)
    with progress(f"Reasoning about {benchmark.name}", len(prompts), "items") as advance:
        texts = generate(model, tokenizer, prompts, sampling, advance=advance)
    reasoned = tuple(
        replace(item, reasoning=texts[item.query_id][0].rstrip()) if item.needs_reasoning else item
        for item in benchmark.items
    )
    same_prompt = benchmark.evaluation.model_copy(update={"shots": style.shots, "chat_template": query_template(style)})
    return Benchmark(benchmark.name, replace(benchmark.data, items=reasoned), same_prompt)
