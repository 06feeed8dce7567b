"""The ways in which a run ends."""

from typing import Literal

StopReason = Literal["forget_perplexity", "guard", "max_steps", "too_few_documents", "diverged", "zero_gradient"]

FAILURES = ("too_few_documents", "diverged", "zero_gradient")
"""Such a run has no adapter and no gamma."""

EXPLANATIONS: dict[str, str] = {
    "forget_perplexity": "forget perplexity reached that of shuffled text",
    "guard": "general accuracy fell below the guard's floor",
    "max_steps": "the step limit came first",
    "too_few_documents": "too few documents to forget or to retain",
    "diverged": "the loss diverged; lower unlearning.trainer.learning_rate",
    "zero_gradient": "the gradient was zero, so there was no direction to move in",
}
