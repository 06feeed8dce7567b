"""The `benchmarks`, `probes`, `evaluation` and `queries` sections."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from capprov.messages import suggest
from capprov.study.attribution import PrecisionSetting, Role
from capprov.study.base import Encoding, KeyMistake, ModelName, Names, OneOrMany, Settings, StudyPath

Form = Literal["multiple_choice", "cloze"]
AccuracyMetric = Literal["acc_raw", "acc_per_token", "acc_per_char", "acc_uncond"]
Variant = Literal["base", "instruct_direct", "instruct_cot"]
Objective = Literal["answer", "margin", "text"]
ChatTemplate = bool | Literal["auto"]
Tier = Literal["main", "secondary", "control"]
Kind = Literal[
    "jsonl", "csv", "parquet", "hub", "olmes", "lm_eval",
    "socialiqa", "mmlu", "mmlu_social_sciences", "mmlu_stem", "mmlu_moral", "arc_challenge", "gsm8k",
    "arc_easy", "boolq", "hellaswag", "openbookqa", "piqa", "winogrande",
    "bbh", "bbq", "tombench", "simpletom", "pub", "ethics", "morables", "moralexceptqa", "negotiationtom", "stereoset",
]  # fmt: skip
FILE_KINDS = ("jsonl", "csv", "parquet")
IMPORT_KINDS = ("olmes", "lm_eval")
_OWN_KINDS = (*FILE_KINDS, *IMPORT_KINDS, "hub")
NOT_ON_THE_HUB = (*FILE_KINDS, *IMPORT_KINDS, "tombench", "negotiationtom")
_RIVAL_COLUMNS = (("question", "prompt", "text"), ("choices", "fixed_choices", "completion", "text"))
SAMPLING_KEYS = {"repeats", "temperature", "top_p", "max_new_tokens", "seed"}
_DESIGN = {
    "socialiqa": ("social", "reasoning"),
    "mmlu_social_sciences": ("social", "knowledge"),
    "mmlu_stem": ("stem", "knowledge"),
    "arc_challenge": ("stem", "reasoning"),
    "gsm8k": ("stem", "reasoning"),
}


class Overridable(Settings):
    def over(self, defaults: Self) -> Self:
        """`defaults`, with the keys that were written here."""
        return defaults.model_copy(update={key: getattr(self, key) for key in self.model_fields_set})


class EvaluationSettings(Overridable):
    """How accuracy is measured. Nothing here changes a query, so nothing here redoes a gradient."""

    enabled: bool = True
    """`false` skips evaluation, so `correct` is null. A CPU samples solutions only if this or a sampling key is set."""
    form: Form | None = None
    """Rank the letters of listed choices, or the choices' texts. Default: `multiple_choice` for built-in benchmarks,
    `cloze` for your own."""
    shots: NonNegativeInt | None = None
    """Solved examples before each item, at most 64. Default: 5 (GSM8K 8), or as many as the benchmark has."""
    metric: AccuracyMetric | None = None
    """Decides `correct` for items with choices. Default: the one that OLMES uses for the benchmark and form."""
    chat_template: ChatTemplate = False
    """`auto` asks each item as a chat, if the document model has a template. `true` wraps the OLMES prompt in one."""
    precision: PrecisionSetting = "fp32"
    """The precision of the model's matrix products in evaluation. Default: `auto` if `attribution.precision` is."""
    max_tokens: int | None = Field(default=None, ge=2)
    """A longer request loses the start of its prompt. Default: the model's context length."""
    repeats: int = Field(default=8, ge=1, le=1024)
    """Sampled solutions for each GSM8K item."""
    temperature: float = Field(default=0.6, ge=0)
    """The temperature at which solutions are sampled. 0 is greedy."""
    top_p: float = Field(default=0.6, gt=0, le=1)
    """Samples come from the likeliest tokens that hold this much probability."""
    max_new_tokens: PositiveInt = 512
    """The most tokens in a sampled solution."""
    seed: int = 1234
    """The seed with which solutions are sampled."""
    batch_tokens: PositiveInt | None = None
    """Tokens in one pass. It halves if memory runs out. Default: 384 on a CPU, and up to 4,096 on a GPU."""


class QueryStyle(Overridable):
    """How an item becomes the prompt and completion whose gradient is taken."""

    objective: Objective = "answer"
    """The loss: of the gold `answer`, of that less the distractors', or of question and answer as plain `text`."""
    worked: bool = True
    """Under the objective `answer`, an item's worked solution is its answer. Default under `trackstar`: false."""
    variant: Variant = "instruct_direct"
    """`base` asks the document model, `instruct_direct` `model.queries`, as does `instruct_cot`, after reasoning."""
    form: Form = "cloze"
    """The completion is the gold answer's text, or with `multiple_choice` its letter after the listed choices."""
    shots: NonNegativeInt = 0
    """Solved examples in the prompt. 0 is the bare question."""
    chat_template: ChatTemplate = False
    """`auto` writes each query as a chat with loss on its reply, if the document model has a template. `true` wraps
    the OLMES prompt in the template, except for `base` queries."""
    reasoning_tokens: PositiveInt = 256
    """Longest reasoning that the model may write in `instruct_cot`."""

    @property
    def shows_work(self) -> bool:
        """Whether a completion holds the item's rationale, where it has one."""
        return self.variant == "instruct_cot" or (self.worked and self.objective == "answer" and self.form == "cloze")


class QuerySettings(QueryStyle):
    compare_variants: Annotated[list[Literal[Variant, Objective, "template"]], OneOrMany] = []
    """Adds each benchmark again in these variants or with these objectives, as probes named `<benchmark>.<variant>`.
    `template` adds the prompt's template without any content, for probes too."""


class Columns(Overridable):
    """Where an item's parts are. Each is a column, a dotted path, or a template such as `"{story} {question}"`."""

    id: str | None = None
    """A unique id. Default: the column `id`, or else the row's position."""
    question: str | None = None
    """Goes into the OLMES template. Default: the column `question`."""
    prompt: str | None = None
    """In place of `question`: text that is taken as written, or a chat. Default: the column `prompt`."""
    blank: str | None = "auto"
    """What marks a blank that each choice fills, such as `[MASK]`. `auto` finds `_` in a prompt, and `null` nothing."""
    choices: str | list[str] | None = None
    """A column that holds a list, or one column for each choice. Default: `choices`, `options`, or `A`, `B`, ..."""
    fixed_choices: list[str] | None = Field(default=None, min_length=2)
    """In place of `choices`: texts that every item shares."""
    answer: str | None = None
    """Says which choice is right, or lists several. Without choices: true or false. Default: the column `answer`."""
    answer_is: Literal["auto", "index", "one_based", "letter", "text", "share"] = "auto"
    """`auto` takes a 0-based index, a letter or the choice's text. A `share` above 0.5 picks the second choice."""
    shuffle: bool = False
    """Puts each item's choices in a fixed random order, for data that always has the right one first."""
    completion: str | None = None
    """In place of choices and an answer: the gold text. Default: the column `completion`, or a free `answer`."""
    text: str | None = None
    """In place of a question and answer: a plain text, with loss on all of it. Default: a lone column `text`."""
    rationale: str | None = None
    """A worked solution. Default: the column `rationale`, if there is one."""
    subset: str | None = None
    """The subject or category. Default: the column `subset`, or else the file or Hub configuration among several."""

    @model_validator(mode="after")
    def _has_no_rivals(self) -> Self:
        for rivals in _RIVAL_COLUMNS:
            if len(given := [key for key in rivals if getattr(self, key)]) > 1:
                raise ValueError(f"give `{given[0]}` or `{given[1]}`, not both")
        return self

    def over(self, defaults: Self) -> Self:
        """A key also replaces the defaults that stand in its place."""
        replaced = [key for rivals in _RIVAL_COLUMNS if self.model_fields_set & set(rivals) for key in rivals]
        return super().over(defaults.model_copy(update={key: None for key in replaced if getattr(defaults, key)}))


class BenchmarkSettings(Settings):
    kind: Kind
    """A built-in benchmark, your own file (`jsonl`, `csv`, `parquet`), `hub`, or an import (`olmes`, `lm_eval`)."""
    path: StudyPath | None = None
    """A file, folder or glob. A built-in benchmark without one comes from the Hub."""
    encoding: Encoding | None = None
    """The encoding of files under `path` and `shots_path` that are not Unicode. CSV in Windows-1252 needs none."""
    dataset: ModelName | None = None
    """A Hub data set, `id@revision`, or a folder in the Hub's layout. Built-in benchmarks know theirs."""
    config: Names = []
    """The data set's configurations. Several become subsets."""
    split: Names = []
    """One or more splits, in order. Default: `test`, or `validation` where the test answers are not public."""
    subjects: Names = []
    """For `mmlu`: subjects, or the groups `social_sciences`, `stem` and `moral`. Default: all."""
    columns: Columns = Columns()
    """Maps your own columns, or corrects the mapping of a built-in probe."""
    include: Names = []
    """Keeps only these subsets. `*` matches anything."""
    exclude: Names = []
    """Leaves out these subsets."""
    limit: PositiveInt | None = Field(default_factory=lambda data: None if data.get("kind") in _OWN_KINDS else 100)
    """Keeps a seeded draw of this many items, spread over the subsets. Default: 100 of a built-in kind, or all."""
    seed: int = 1234
    """The seed with which `limit` draws the items."""
    shots_path: StudyPath | None = None
    """A file of solved examples, used in order: in the benchmark's layout, or `{question, choices, answer}` JSONL."""
    shots_split: str | None = None
    """The split of a Hub data set that holds the solved examples."""
    behaviour: bool | Literal["likely"] = False
    """True for examples of a behaviour: they have no accuracy, and are no test items. `likely`, the default for a few
    replies beside a corpus of chats, still keeps them out of training data."""
    tier: Tier | None = None
    """The highest tier that the gate may give."""
    domain: str | None = None
    """Its row in the 2 x 2 design, such as `social` or `stem`. Set for the paper's benchmarks."""
    capability: str | None = None
    """Its column in the 2 x 2 design, such as `reasoning` or `knowledge`."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """Overrides keys of the study's `evaluation`."""
    queries: QueryStyle = QueryStyle()
    """Overrides keys of the study's `queries`."""

    @model_validator(mode="before")
    @classmethod
    def _place_in_design(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data.keys() - cls.model_fields.keys():
            for section, settings in (("evaluation", EvaluationSettings), ("queries", QueryStyle)):
                if key in settings.model_fields:
                    raise KeyMistake(f"unknown key. Did you mean `{section}: {{{key}: ...}}`?", key)
        kind, subjects = str(data.get("kind")), data.get("subjects")
        if kind == "mmlu" and subjects:
            kind += f"_{subjects[0] if isinstance(subjects, list) and len(subjects) == 1 else subjects}"
        return dict(zip(("domain", "capability"), _DESIGN.get(kind, ()), strict=False)) | data

    @field_validator("kind", mode="before")
    @classmethod
    def _known_kind(cls, kind: Any) -> Any:
        if kind not in get_args(Kind):
            raise ValueError(f"unknown kind {kind!r}. {suggest(str(kind), get_args(Kind))}")
        return kind

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.kind == "hub" and not self.dataset:
            raise ValueError("kind hub needs `dataset`, the data set's id on the Hub")
        if self.path and self.dataset:
            raise ValueError("give `path` or `dataset`, not both")
        if self.kind in NOT_ON_THE_HUB and not self.path:
            raise ValueError(f"kind {self.kind} needs `path`")
        if self.path and (self.config or self.shots_split):
            raise ValueError(
                "`config` and `shots_split` are for Hub data sets. With `path`, use `include`, `shots_path`"
            )
        unread = {"columns", "split", "shots_path", "encoding"} if self.kind in IMPORT_KINDS else set()
        unread |= {"columns"} if self.kind in ("bbh", "boolq", "hellaswag", "stereoset") else set()
        for key in sorted(unread):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"`{key}` has no effect on kind {self.kind}")
        if self.encoding and not (self.path or self.shots_path):
            raise ValueError("`encoding` is for the files of `path` or `shots_path`")
        if self.subjects and self.kind != "mmlu":
            raise ValueError("`subjects` is for kind mmlu. Use `include` to choose the subsets of another kind")
        if self.shots_path and self.shots_split:
            raise ValueError("give `shots_path` or `shots_split`, not both")
        return self

    @property
    def model_role(self) -> Role:
        """Which of the study's two models answers this query set and gives its gradients."""
        return "documents" if self.queries.variant == "base" else "queries"

    @property
    def variant(self) -> Variant:
        return self.queries.variant

    @property
    def variant_of(self) -> str | None:
        """The benchmark that this query set repeats, if `queries.compare_variants` added it."""
        return None

    @property
    def is_test(self) -> bool:
        """Whether its items must stay out of training data. A variant only repeats those of its benchmark."""
        return not (self.behaviour is True or self.variant_of)

    @property
    def is_template(self) -> bool:
        return isinstance(self, _Template)


class _Repeat(BenchmarkSettings):
    original: str

    @property
    def variant_of(self) -> str:
        return self.original


class _Template(_Repeat):
    pass


def expand_query_sets(
    benchmarks: dict[str, BenchmarkSettings], probes: dict[str, BenchmarkSettings], queries: QuerySettings
) -> dict[str, BenchmarkSettings]:
    """Every query set, with the study's `queries` filled in. A benchmark is not repeated in its own variant."""
    defaults = QueryStyle(**queries.model_dump(exclude={"compare_variants"}))
    sets = {
        name: settings.model_copy(update={"queries": settings.queries.over(defaults)})
        for name, settings in {**benchmarks, **probes}.items()
    }
    unjudged = {"evaluation": EvaluationSettings(enabled=False)}
    sets |= {name: own.model_copy(update=unjudged) for name, own in sets.items() if own.behaviour}
    taken = {name.casefold() for name in sets}
    for name, own in list(sets.items()):
        for variant in queries.compare_variants:
            key = "objective" if variant in get_args(Objective) else "variant"
            if variant != "template" and (name in probes or variant == getattr(own.queries, key)):
                continue
            repeat = f"{name}.{variant}"
            if repeat.casefold() in taken:
                message = f"it needs the name {repeat!r}, which the study already uses"
                raise KeyMistake(message, "queries", "compare_variants")
            fields: dict[str, Any] = {**dict(own), "original": name}
            if variant == "template":
                fields["evaluation"] = EvaluationSettings(enabled=False)
            else:
                fields["queries"] = own.queries.model_copy(update={key: variant})
            sets[repeat] = (_Template if variant == "template" else _Repeat).model_construct(**fields)
    return sets
