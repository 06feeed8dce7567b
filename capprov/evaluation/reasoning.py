"""Chains of thought for items that come without one."""

from dataclasses import replace
from typing import Any

from capprov.evaluation.evaluator import model_context, tokenize_prompt
from capprov.evaluation.generation import Sampling, generate
from capprov.evaluation.items import Benchmark
from capprov.evaluation.prompts import query_template, reasoning_request
from capprov.messages import CapprovError, progress
from capprov.study.benchmarks import QueryStyle

_STOPS = ("Question:", "</s>", "<|im_end|>", "So the answer is")
"""A blank line is no stop here, since instruct models reason in paragraphs."""


def with_reasoning(benchmark: Benchmark, style: QueryStyle, model: Any, tokenizer: Any) -> Benchmark:
    """The benchmark with the model's own greedy reasoning in each item, evaluated after that reasoning."""
    items = [item for item in benchmark.items if item.needs_reasoning]
    if not items:
        return benchmark
    room = model_context(model) - style.reasoning_tokens
    if room < 1:
        raise CapprovError(f"{benchmark.name}: queries.reasoning_tokens leaves no room for the prompt; lower it")
    prompts = {
        item.query_id: tokenize_prompt(tokenizer, reasoning_request(benchmark, item, style, tokenizer).context, room)
        for item in items
    }
    sampling = Sampling(style.reasoning_tokens, stops=_STOPS)
    with progress(f"Reasoning about {benchmark.name}", len(items), "items") as advance:
        texts = generate(model, tokenizer, prompts, sampling, advance=advance)
    reasoned = tuple(
        replace(item, reasoning=texts[item.query_id][0].rstrip()) if item.needs_reasoning else item
        for item in benchmark.items
    )
    same_prompt = benchmark.evaluation.model_copy(update={"shots": style.shots, "chat_template": query_template(style)})
    return Benchmark(benchmark.name, replace(benchmark.data, items=reasoned), same_prompt)
