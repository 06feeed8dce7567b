"""The `unlearning` section."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from capprov.messages import CapprovError, suggest
from capprov.study.attribution import PrecisionSetting
from capprov.study.base import KeyMistake, Names, OneOrMany, Settings
from capprov.study.benchmarks import BenchmarkSettings
from capprov.study.taxonomy import Taxonomy

Experiment = Literal["single_topic", "topic_group", "null_control", "within_topic", "within_group", "global_top"]
Region = tuple[str, str | None]
RANKED_EXPERIMENTS = ("topic_group", "within_topic", "within_group")
"""The experiments that take a guide's leading topics."""


def parse_region(text: str, taxonomy: Taxonomy) -> Region:
    """The slugs of a topic, or of a bin written `topic/format`."""
    topics, formats = taxonomy.topics, taxonomy.formats
    if topics.find(text) is not None or "/" not in text:
        return topics.slugs[topics.index(text)], None
    topic, _, format = text.rpartition("/")
    return topics.slugs[topics.index(topic.strip())], formats.slugs[formats.index(format.strip())]


def _require_known(key: str, names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            hint = suggest(name, known) if known else "It has none."
            raise KeyMistake(f"the study has no {kind} {name!r}. {hint}", "unlearning", *key.split("."))


class TrainerSettings(Settings):
    method: Literal["ngdiff", "gradient_difference"] = "ngdiff"
    """`gradient_difference` is the baseline: it minimises `retain_weight` * retain loss - forget loss."""
    retain_weight: float = Field(default=1.0, ge=0)
    """The weight of the retain loss under `gradient_difference`."""
    learning_rate: PositiveFloat = 1e-5
    """Adam's rate at the start. Small models need more, such as 2e-3."""
    adapt_rate_every: PositiveInt | None = 10
    """Steps between adjustments of the rate. `null` keeps it fixed."""
    clip: PositiveFloat = 1.0
    """Longest update direction that Adam is given."""
    batch_size: PositiveInt = 16
    """Forget documents in a step, and retain documents too."""
    max_tokens: int = Field(default=2048, ge=2)
    """How many tokens of a document are read, up to the model's context length."""
    max_steps: PositiveInt = 5000
    """A run stops here at the latest."""
    check_every: PositiveInt = 10
    """Steps between checks of the perplexity rule and the guard. Each evaluation has one too."""
    check_docs: PositiveInt = 64
    """Perplexities are measured on this many forget documents and this many retain documents."""
    evaluate_every: PositiveInt = 250
    """Steps between evaluations of every benchmark. There is also one at the end."""
    lora_rank: PositiveInt = 8
    """Rank of the adapter."""
    lora_alpha: PositiveInt = 16
    """The adapter is scaled by alpha over rank."""
    lora_dropout: float = Field(default=0.05, ge=0, lt=1)
    """The share of the adapter's inputs that dropout sets to zero."""
    lora_modules: Names = []
    """Names of the layers to adapt. Default: the attention projections Q, K, V and O, or in Mamba `in_proj`."""
    precision: PrecisionSetting | None = None
    """The precision of the frozen model. The adapter is always fp32. Default: `attribution.precision`."""
    gradient_checkpointing: bool | None = None
    """Recomputes activations to save memory. It changes no result. Default: only when memory is short."""
    batch_tokens: PositiveInt = 4096
    """Tokens in one pass; a step accumulates as many passes as it needs. It changes no result."""
    checkpoint_seconds: float = Field(default=300, ge=0)
    """How much work a killed run can lose."""

    def result_settings(self) -> dict[str, Any]:
        """The settings that change the adapter or its measurements."""
        unused = {"retain_weight"} if self.method == "ngdiff" else set()
        return self.model_dump(exclude={"gradient_checkpointing", "batch_tokens", "checkpoint_seconds", *unused})


class GuardSettings(Settings):
    benchmark: str
    """The benchmark or probe that stands for general capability. The paper uses MMLU."""
    items: PositiveInt = 100
    """How many of its items are asked at each check."""
    floor: float = Field(default=0.9, gt=0, le=1)
    """A run stops when accuracy on them falls below this share of the baseline's."""


class UnlearningSettings(Settings):
    experiments: Annotated[list[Experiment], OneOrMany] = ["single_topic"]
    """Which experiments to run. The null control always runs, since every outcome is net of it."""
    null_control: Literal["other_topics", "all_topics"] = "other_topics"
    """Where null controls draw documents. `all_topics`, the paper's way, also forgets a part of the tested region."""
    seeds: Annotated[list[NonNegativeInt], OneOrMany, Field(min_length=1)] = [0]
    """Every experiment runs once for each seed, which draws its random sets, first adapter weights and batches."""
    guides: Names = []
    """The benchmarks whose scores choose the topics and documents of groups and guided experiments. Default: all."""
    topics: Names = []
    """For `single_topic`: topics, or bins as `topic/format`. Default: all topics."""
    top_topics: PositiveInt | None = None
    """In place of all topics: each benchmark's this many topics of the highest marginal z."""
    group_sizes: Annotated[list[PositiveInt], OneOrMany, Field(min_length=1)] = [3, 5, 7]
    """For `topic_group` and `within_group`: a group is this many of a guide's leading topics."""
    guided_topics: PositiveInt = 3
    """For `within_topic`: how many of each guide's leading topics."""
    rank_topics_by: Literal["attribution", "damage"] = "attribution"
    """What makes a topic lead in groups and in `within_topic`: marginal z, or its `single_topic` outcome."""
    topic_order: dict[str, Names] = {}
    """Gives a guide's leading topics by name, in place of that ranking."""
    top_k: PositiveInt = 200
    """Documents in each arm of a guided experiment, up to a third of those it chooses from."""
    forget_docs: PositiveInt = 1000
    """Most documents forgotten from one topic."""
    retain_docs: PositiveInt = 9000
    """Retain documents drawn for each epoch."""
    min_docs: PositiveInt = 2
    """A run with a smaller forget or retain set is not trained, and ends as `too_few_documents`."""
    probes: Names = []
    """Probes to evaluate beside the benchmarks."""
    held_out: bool = False
    """Evaluates each guide on items that its `limit` left out, so that none helped to score the documents."""
    guard: GuardSettings | None = None
    """Stops a run that harms general capability."""
    trainer: TrainerSettings = TrainerSettings()
    """How each run is trained."""

    @field_validator("topics", mode="before")
    @classmethod
    def _all_is_the_default(cls, topics: Any) -> Any:
        return [] if topics == "all" else topics

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key in ("experiments", "seeds", "guides", "group_sizes", "probes"):
            values = getattr(self, key)
            if repeated := [value for value in values if values.count(value) > 1]:
                raise ValueError(f"{key} lists {repeated[0]} twice")
        if self.rank_topics_by == "damage" and "single_topic" not in self.experiments:
            raise ValueError("rank_topics_by: damage needs single_topic among the experiments")
        if (self.topics or self.top_topics) and "single_topic" not in self.experiments:
            raise ValueError("topics and top_topics are for single_topic, which is not among the experiments")
        return self

    @property
    def leading_topics_needed(self) -> int:
        grouped = {"topic_group", "within_group"} & set(self.experiments)
        return max([self.guided_topics * ("within_topic" in self.experiments), *(self.group_sizes if grouped else ())])

    @property
    def followup_experiments(self) -> list[str]:
        """The experiments that wait for the single-topic outcomes."""
        return [name for name in self.experiments if name in RANKED_EXPERIMENTS and self.rank_topics_by == "damage"]

    def check_names(
        self, taxonomy: Taxonomy, benchmarks: Mapping[str, BenchmarkSettings], query_sets: Collection[str]
    ) -> None:
        """Raises KeyMistake for a name that the rest of the study does not define, or a guide that it cannot use."""
        _require_known("guides", self.guides, benchmarks, "benchmark")
        for name in self.guides or benchmarks:
            # Refused now, because a limit that is set later changes the queries and so has the corpus scored again.
            if self.held_out and benchmarks[name].limit is None:
                message = (
                    f"all items of {name} are queries, so none is left to evaluate. Set benchmarks.{name}.limit to at "
                    "most half of them, or name other benchmarks in unlearning.guides."
                )
                raise KeyMistake(message, "unlearning", "held_out")
        _require_known("topic_order", self.topic_order, self.guides or benchmarks, "guide")
        _require_known("probes", self.probes, [name for name in query_sets if name not in benchmarks], "probe")
        if self.guard:
            _require_known("guard.benchmark", [self.guard.benchmark], query_sets, "benchmark or probe")
        keys = ["topics"]
        try:
            for text in self.topics:
                parse_region(text, taxonomy)
            for guide, topics in self.topic_order.items():
                keys = ["topic_order", guide]
                if len({taxonomy.topics.index(topic) for topic in topics}) < len(topics):
                    raise CapprovError("a topic is listed twice")
                if len(topics) < self.leading_topics_needed:
                    raise CapprovError(f"the experiments need {self.leading_topics_needed} topics, not {len(topics)}")
        except CapprovError as error:
            raise KeyMistake(str(error), "unlearning", *keys) from None
