"""What a benchmark is once it is read, and what comes of evaluating it."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from capprov.files.chats import Turn
from capprov.messages import CapprovError
from capprov.store import fingerprint
from capprov.study.benchmarks import SAMPLING_KEYS, AccuracyMetric, EvaluationSettings, Form, Tier

SHOTS_KEPT = 64
"""The most solved examples that are kept for each subset, since no prompt holds a whole training split."""
LOSS = "loss"
"""The metric of texts, in nats for each token."""
LONGEST_TEXT = 1024
"""Tokens of a text that are evaluated, unless `evaluation.max_tokens` says otherwise."""
MOST_CHOICES = 1000
_PASSAGE_BYTES = 100
"""About 17 words of English. Nobody expects a model to give a longer answer word for word."""
_WHERE_SET = Field(exclude_if=lambda value: not value)
"""Marks a field that the first release lacked. It is stored only where it is used, so that it moves no address."""


@dataclass(frozen=True)
class Blank:
    """The text around a gap. Each choice fills it, and is judged by the likelihood of what follows."""

    before: str
    after: str

    def filled(self, choice: str) -> str:
        return self.before + choice + self.after


@dataclass(frozen=True)
class Outcome:
    """How a model did on one item."""

    query_id: str
    subset: str
    score: float
    """1 or 0, or the share of sampled solutions that are right."""
    prediction: str | None = None
    predicted_index: int | None = None
    gold_log_likelihood: float | None = None
    log_likelihoods: tuple[float, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    samples: tuple[str, ...] = ()
    truncated: bool = False

    @property
    def correct(self) -> bool:
        return self.score >= 0.5


@dataclass(frozen=True)
class Item:
    query_id: str
    question: str
    answer: str
    """The gold choice's text, the gold completion, or the number that solves a problem."""
    choices: tuple[str, ...] = ()
    gold: int = 0
    subset: str = ""
    verbatim: bool = False
    """The question is a whole prompt and the answer a whole completion: no template applies."""
    sampled: bool = False
    """It is judged by the last number in sampled solutions."""
    rationale: str = ""
    """A gold chain of thought. That of a sampled problem ends by stating the answer."""
    reasoning: str | None = None
    """The model's own chain of thought, after which it answers."""
    preamble: str = ""
    """The few-shot text that another harness put before an imported item."""
    recorded: Outcome | None = None
    """The result that another harness logged for an imported item."""
    tags: dict[str, str] = field(default_factory=dict)
    passage: Annotated[str, _WHERE_SET] = ""
    """A text that stands above the question."""
    blank: Annotated[Blank | None, _WHERE_SET] = None
    """The gap that each choice fills, which the question shows as `___`."""
    also_right: Annotated[tuple[int, ...], _WHERE_SET] = ()
    """Right choices besides the gold one, which is the query's."""
    also_accepted: Annotated[tuple[str, ...], _WHERE_SET] = ()
    """Other right answers to a question without choices."""
    turns: Annotated[tuple[Turn, ...], _WHERE_SET] = ()
    """The chat that the item is, through its last reply. The passage, question and answer hold it as plain text."""
    tools: Annotated[tuple[Any, ...], _WHERE_SET] = ()
    """The tools that the chat offers."""
    preferred: Annotated[str, _WHERE_SET] = ""
    """For an example of a behaviour: the reply that the user would have wanted in place of the answer."""

    @property
    def right(self) -> tuple[int, ...]:
        return (self.gold, *self.also_right)

    @property
    def is_text(self) -> bool:
        """It asks nothing: its answer is a text, all of which carries loss."""
        return self.verbatim and not self.question

    @property
    def whole_text(self) -> str:
        """What it says, with its right answer and without the wrong ones."""
        return " ".join([self.passage, self.question, self.rationale, self.answer])

    @property
    def needs_reasoning(self) -> bool:
        """A problem with a gold chain of thought needs none from the model, which reasons in its samples."""
        return not (self.is_text or (self.sampled and self.rationale))


@dataclass(frozen=True)
class Protocol:
    """How a kind of benchmark is evaluated unless the study says otherwise."""

    form: Form = "multiple_choice"
    cloze_metric: AccuracyMetric = "acc_per_char"
    shots: int = 5
    header: str = ""
    """Opens a few-shot prompt. `{subset}` stands for the item's subset in words."""
    macro: bool = False
    """Subsets count equally, whatever their size."""
    direct_answer: bool = True
    tier: Tier = "main"
    asks_for: Annotated[Literal["goal", "ending"] | None, _WHERE_SET] = None
    """Items are goals to reach or texts to continue, not questions, and OLMES words them so."""


@dataclass(frozen=True)
class ItemSet:
    """Everything that is read from a benchmark's files."""

    items: tuple[Item, ...]
    shots: tuple[Item, ...] = ()
    protocol: Protocol = Protocol()
    recorded_metric: str | None = None
    """Set when the items come with another harness's results."""
    notes: tuple[str, ...] = ()
    """What was left out or replaced in reading."""
    unread_columns: Annotated[tuple[str, ...], Field(exclude=True)] = ()
    """Columns of long texts that no item holds. They are not stored, since they change no result."""


ITEM_SET = TypeAdapter(ItemSet)


@dataclass(frozen=True, eq=False)
class Benchmark:
    name: str
    data: ItemSet
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)

    @property
    def items(self) -> tuple[Item, ...]:
        return self.data.items

    @cached_property
    def is_sampled(self) -> bool:
        return any(item.sampled for item in self.items)

    @property
    def waits_for_a_gpu(self) -> bool:
        """Whether a CPU skips its evaluation. Sampling is so slow there that the study must ask for it by a key."""
        return self.is_sampled and self.evaluation.model_fields_set.isdisjoint({"enabled", *SAMPLING_KEYS})

    @cached_property
    def form(self) -> Form:
        if all(item.verbatim for item in self.items):  # a prompt that is taken as written has no choices to letter
            return "cloze"
        return self.evaluation.form or self.data.protocol.form

    @property
    def choice_metric(self) -> AccuracyMetric:
        default: AccuracyMetric = self.data.protocol.cloze_metric if self.form == "cloze" else "acc_raw"
        return self.evaluation.metric or default

    @cached_property
    def continues_passages(self) -> bool:
        """Its completions are held-out text after a lead-in, which only a likelihood can judge."""
        if self.data.recorded_metric or any(item.choices or item.sampled or item.is_text for item in self.items):
            return False
        return median(len(item.answer.encode()) for item in self.items) >= _PASSAGE_BYTES

    @property
    def metric(self) -> str:
        """The name of what `accuracy` averages, or for texts of what stands in its place."""
        if self.items[0].is_text or self.continues_passages:
            return LOSS
        if any(item.choices for item in self.items):
            return self.choice_metric
        return "pass@1" if self.is_sampled else "exact_match"

    @cached_property
    def fingerprint(self) -> str:
        """Covers everything that `evaluate` depends on, besides the model and its precision."""
        ignored = {"enabled", "precision", "batch_tokens", "form", "metric"}
        if not self.is_sampled:
            ignored |= SAMPLING_KEYS
        data = ITEM_SET.dump_python(self.data, warnings=False)
        return fingerprint([data, self.form, self.choice_metric, self.evaluation.model_dump(exclude=ignored)])

    def shots(self, subset: str, count: int | None) -> list[Item]:
        """The first solved examples of a subset, or of all if it has none. None asks for the usual number."""
        pool = [shot for shot in self.data.shots if shot.subset == subset] or list(self.data.shots)
        if count is not None and count > max(len(pool), SHOTS_KEPT):
            raise CapprovError(f"{self.name}: {count} shots are asked for, and the most is {SHOTS_KEPT}")
        if count is not None and count > len(pool):
            raise CapprovError(
                f"{self.name}: {count} shots are asked for, but it has {len(pool)} solved examples. "
                "Name a file of them in `shots_path`, or lower `shots`."
            )
        return pool[: self.data.protocol.shots if count is None else count]
