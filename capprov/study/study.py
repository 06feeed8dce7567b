"""The top level of a study file."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator, model_validator

from capprov.messages import suggest
from capprov.study.attribution import AttributionSettings, ModelSettings, PrecisionSetting, for_behaviours
from capprov.study.base import MOST_BINS, MOST_DRAWN_BINS, MOST_MAPS, KeyMistake, Names, Settings, StudyPath
from capprov.study.benchmarks import BenchmarkSettings, EvaluationSettings, QuerySettings, expand_query_sets
from capprov.study.corpus import CorpusSettings, LabelSettings, SampleSettings, first_docs_per_bin
from capprov.study.mixing import MixtureSettings
from capprov.study.operations import ComputeSettings, ScheduleSettings
from capprov.study.taxonomy import Taxonomy
from capprov.study.unlearning import UnlearningSettings


class AnalysisSettings(Settings):
    draws: int = Field(default=1000, ge=100)
    """Bootstrap draws and permutations behind every interval and test."""
    seed: NonNegativeInt = 0
    """Seeds those draws."""
    top_bins: PositiveInt = 20
    """How many of a map's strongest bins are checked for rank consistency and profiled. At most a quarter of them."""
    consensus: Names | None = None
    """The benchmarks and probes that vote on consensus bins. Default: those of the main tier."""
    lexical_docs_per_bin: PositiveInt = 50
    """Documents of each bin that lexical profiles read."""
    rank_corpus: bool = False
    """Adds the stage `word_scores`, so that a cluster ranks the whole corpus. Otherwise `select` does so by itself."""


class ReportSettings(Settings):
    include_documents: bool = True
    """`false` leaves all document text, ids, URLs and hosts out of the report and its figures, for publishing."""
    documents_per_cell: int = Field(default=3, ge=1, le=20)
    """Supporting documents, and as many opposing ones, that a cell of a map lists."""
    excerpt_chars: int = Field(default=300, ge=20, le=10_000)
    """How much of each is shown."""
    passages: int = Field(default=3, ge=0, le=20)
    """How many of each benchmark's top documents get shaded passages, at one gradient each. Under `trackstar`: 0."""
    compare_with: StudyPath | None = None
    """The file of another study of the same sample, which has run in the same store. The report shows what moved."""


class ExampleSettings(Settings):
    seed: NonNegativeInt = 0
    """Draws the documents, the benchmark items and the model's first weights."""
    topics: int = Field(default=24, ge=4, le=24)
    """How many topics get documents, the four planted ones first. Fewer are quicker, but need more epochs to learn."""
    epochs: PositiveInt = 5
    """Passes over the corpus in training."""


Name = Annotated[str, Field(min_length=1, max_length=100)]


class Study(Settings):
    name: Name
    """The study's name in the UI and the report. It changes no result."""
    corpus: CorpusSettings
    labels: LabelSettings = LabelSettings()
    """Where each document's topic and format come from."""
    model: ModelSettings | None = None
    """Without one there are no gradients and no maps, and only forecasts and mixtures for a new model."""
    sample: SampleSettings = Field(default=SampleSettings(), validate_default=True)
    """Which documents are drawn for scoring."""
    benchmarks: dict[Name, BenchmarkSettings] = Field(min_length=1)
    """Query sets that shape the preconditioner and get a score for every document."""
    probes: dict[Name, BenchmarkSettings] = {}
    """Query sets scored from the stored bin sums, with no pass over the corpus."""
    attribution: AttributionSettings = Field(default=AttributionSettings(), validate_default=True)
    evaluation: EvaluationSettings = Field(default=EvaluationSettings(), validate_default=True)
    queries: QuerySettings = Field(default=QuerySettings(), validate_default=True)
    """How a benchmark's item becomes a query."""
    analysis: AnalysisSettings = AnalysisSettings()
    report: ReportSettings = Field(default=ReportSettings(), validate_default=True)
    unlearning: UnlearningSettings | None = None
    """The causal tests, in which the model forgets regions. Without this section there are none."""
    mixtures: dict[Name, MixtureSettings] = {}
    """Training mixtures to make, by name."""
    compute: ComputeSettings = ComputeSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    example: ExampleSettings | None = None
    """Generates the synthetic corpus, model and benchmarks, in the folder that `${EXAMPLE}` names."""

    @field_validator("sample")
    @classmethod
    def _suits_the_bins(cls, sample: SampleSettings, info: ValidationInfo) -> SampleSettings:
        is_chosen = "docs_per_bin" in sample.model_fields_set or sample.until_reliability
        if is_chosen or sample.tokens_per_bin or sample.proportional_docs or "labels" not in info.data:
            return sample
        return sample.model_copy(update={"docs_per_bin": first_docs_per_bin(info.data["labels"].build_taxonomy().size)})

    @field_validator("attribution", mode="before")
    @classmethod
    def _suits_the_benchmarks(cls, section: Any, info: ValidationInfo) -> Any:
        written = {} if section is cls.model_fields["attribution"].default else section
        traces = "benchmarks" in info.data and all(own.behaviour for own in info.data["benchmarks"].values())
        return for_behaviours(written) if traces and isinstance(written, dict) else section

    @field_validator("queries", "report")
    @classmethod
    def _suits_the_method(cls, section: Settings, info: ValidationInfo) -> Settings:
        defaults = info.data["attribution"].choices.defaults if "attribution" in info.data else {}
        own = defaults.get(str(info.field_name), {}).items()
        return section.model_copy(update={key: value for key, value in own if key not in section.model_fields_set})

    @field_validator("evaluation")
    @classmethod
    def _follows_auto(cls, evaluation: EvaluationSettings, info: ValidationInfo) -> EvaluationSettings:
        """Beside any other precision, evaluation is in fp32."""
        follows = "attribution" in info.data and info.data["attribution"].precision == "auto"
        return evaluation.over(EvaluationSettings(precision="auto")) if follows else evaluation

    @field_validator("mixtures")
    @classmethod
    def _suits_the_model(cls, mixtures: dict[str, MixtureSettings], info: ValidationInfo) -> dict[str, MixtureSettings]:
        return {name: one.with_training(bool(info.data.get("model")), name) for name, one in mixtures.items()}

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.unlearning and self.model is None:
            raise KeyMistake("it needs maps, and so the section `model`", "unlearning")
        if self.report.passages and self.attribution.engine != "capprov":
            raise KeyMistake("only attribution.engine: capprov gives gradients by token", "report", "passages")
        keys = "sample", "until_reliability"
        if self.sample.until_reliability and self.attribution.projections < 2:
            raise KeyMistake("reliability cannot be measured with one projection. Raise attribution.projections", *keys)
        if self.sample.until_reliability and self.attribution.allow_partial:
            raise KeyMistake("this and attribution.allow_partial both choose the waves. Give only one", *keys)
        if self.labels.only_sample and self.sample.proportional_docs:
            message = "it needs the exact size of each bin, and `labels.scope: sample` only estimates them"
            raise KeyMistake(message, "sample", "proportional_docs")
        return self

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        seen: set[str] = set()
        for section in ("benchmarks", "probes"):
            for name in getattr(self, section):
                if name.casefold() in seen:
                    message = f"{name!r} is used twice among benchmarks and probes (letter case does not count)"
                    raise KeyMistake(message, section, name)
                seen.add(name.casefold())
        return self

    @model_validator(mode="after")
    def _maps_fit(self) -> Self:
        if (bins := self.taxonomy.size) > MOST_BINS:
            message = f"its topics and formats make {bins:,} bins, and the limit is {MOST_BINS:,}"
            raise KeyMistake(message, "labels", "taxonomy")
        if self.analysis.draws * bins > MOST_DRAWN_BINS:
            raise KeyMistake(f"with {bins:,} bins the limit is {MOST_DRAWN_BINS // bins:,}", "analysis", "draws")
        if (maps := len(self.query_sets)) > MOST_MAPS:
            raise KeyMistake(f"with probes and variants there are {maps:,}, and the limit is {MOST_MAPS}", "benchmarks")
        return self

    @model_validator(mode="after")
    def _named_things_exist(self) -> Self:
        for name in self.analysis.consensus or ():
            if name not in self.query_sets:
                message = f"no benchmark or probe is {name!r}. {suggest(name, self.query_sets)}"
                raise KeyMistake(message, "analysis", "consensus")
        for name, mixture in self.mixtures.items():
            mixture.check_names(self.query_sets, "mixtures", name)
        if self.unlearning:
            self.unlearning.check_names(self.taxonomy, self.benchmarks, self.query_sets)
        return self

    @property
    def taxonomy(self) -> Taxonomy:
        return self.labels.build_taxonomy()

    @property
    def model_names(self) -> dict[str, str]:
        """The models that the study names, under the roles `documents` and `queries`."""
        names = {"documents": self.model.documents, "queries": self.model.queries} if self.model else {}
        return {role: name for role, name in names.items() if name}

    @property
    def unlearning_guides(self) -> list[str]:
        return list((self.unlearning and self.unlearning.guides) or self.benchmarks)

    @property
    def unlearning_precision(self) -> PrecisionSetting:
        return (self.unlearning and self.unlearning.trainer.precision) or self.attribution.precision

    @property
    def query_sets(self) -> dict[str, BenchmarkSettings]:
        """Benchmarks, then probes, then the extra variants of each benchmark. All but the first kind are probes."""
        return expand_query_sets(self.benchmarks, self.probes, self.queries)
