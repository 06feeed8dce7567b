"""The `model` and `attribution` sections."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from capprov.study.base import MOST_SKETCH_ENTRIES, KeyMistake, ModelName, Settings

Precision = Literal["fp32", "tf32", "bf16"]
PrecisionSetting = Literal[Precision, "auto"]
"""As written in a study. The stages resolve `auto` before they load a model."""
Role = Literal["documents", "queries"]


def _one_message(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    try:
        return handler(value)
    except ValidationError:
        raise ValueError("write a whole number above 0, or `auto`") from None


ProjectionDim = Annotated[PositiveInt | Literal["auto"], WrapValidator(_one_message)]


def sketch_side(setting: ProjectionDim, modules: int) -> int:
    """A sketch's noise and its size both follow modules x side^2, which `auto` keeps near 100,000."""
    return min(max(8 * round((100_000 / modules) ** 0.5 / 8), 16), 64) if setting == "auto" else setting


class ModelSettings(Settings):
    documents: ModelName
    """The model that was trained on the corpus: a Hub id, `id@revision` or a folder."""
    queries: ModelName | None = None
    """The model that answers the benchmarks. Default: the document model."""
    trust_remote_code: bool = False
    """Lets these models run the Python code in their repositories."""


def _a_digest(value: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{32}", value):
        raise ValueError("write the digest of the fitted sample, which `capprov pins` prints after a run")
    return value


class PreconditionerSettings(Settings):
    docs: PositiveInt = 200
    """Size of the uniform corpus sample. Default under `trackstar`: 10,000. The paper uses 100,000."""
    docs_per_partition: PositiveInt = 5_000
    """Under `trackstar`, how many documents of that sample one job takes."""
    downweight_components: PositiveInt = 1_000
    """Under `trackstar`, the mix is chosen so that this many of the queries' strongest directions are damped."""
    damping: PositiveFloat = 3.0
    """Added to each module's eigenvalues, as a multiple of their mean. Default under `kronecker`: 0.01, and under
    `behaviour` and `trackstar`: 0.1."""
    keep: Annotated[str, AfterValidator(_a_digest)] | None = None
    """Keeps the one fitted on this sample when the corpus changes. `capprov pins` prints the value."""


@dataclass(frozen=True)
class MethodChoices:
    """What sets one value of `attribution.method` apart, for the code that lies below the stages."""

    whitens: bool = False
    """Whether it whitens some layers' gradients before their sketch. If not, it sketches every linear layer."""
    scores_values_and_head: bool = True
    """Whether one that whitens scores these too, besides the layers that write to the residual stream."""
    temperature: float = 1
    """The logits are divided by it. A model that is sure of a habit's tokens has no gradient for them at 1."""
    normalizes_queries: bool = True
    """If not, a query's gradient keeps its length, which says how far an update can move its loss."""
    least_query_tokens: int = 256
    """The default of `max_query_tokens`, where `max_tokens` is lower."""
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By section, the keys for which it has defaults of its own."""


BEHAVIOUR_TOKENS = 2048
"""A habit can be anywhere in a chat. This default gives way to a model's shorter context."""
_METHODS = {
    "step": MethodChoices(whitens=True, scores_values_and_head=False, normalizes_queries=False),
    "kronecker": MethodChoices(
        whitens=True, defaults={"attribution": {"max_tokens": 128}, "preconditioner": {"damping": 0.01}}
    ),
    "behaviour": MethodChoices(
        whitens=True,
        temperature=10,
        defaults={"attribution": {"max_tokens": BEHAVIOUR_TOKENS}, "preconditioner": {"damping": 0.1}},
    ),
    "trackstar": MethodChoices(
        least_query_tokens=0,
        defaults={
            "attribution": {"max_tokens": 128, "projection_dim": 16, "normalization": "global"},
            "preconditioner": {"docs": 10_000, "damping": 0.1},
            "queries": {"worked": False},
            "report": {"passages": 0},
        },
    ),
}
_NEED_TRACKSTAR = {"preconditioner": None, "normalization": "global", "engine": "bergson"}
"""Values that only the paper's method has, so that writing one chooses it."""


def choices_of(method: str) -> MethodChoices:
    return _METHODS.get(method, MethodChoices())


def for_behaviours(section: dict[str, Any]) -> dict[str, Any]:
    """The section of a study whose benchmarks are all behaviours."""
    return section if _needs_trackstar(section) else {"method": "behaviour"} | section


def _needs_trackstar(section: dict[str, Any]) -> bool:
    return any(key in section and section[key] == value for key, value in _NEED_TRACKSTAR.items())


class AttributionSettings(Settings):
    method: Literal["step", "kronecker", "behaviour", "trackstar"] = "step"
    """`step` predicts a little more training, and `kronecker` training to its end. `trackstar` is the paper's.
    `behaviour` finds what taught a habit, and is the default if all benchmarks are behaviours."""
    max_tokens: int = Field(default=64, ge=2)
    """How many tokens of a document are scored. Under `kronecker` and `trackstar`: 128. Under `behaviour`: 2,048."""
    window: Literal["random", "start"] = "random"
    """Which stretch of a longer document is scored: one drawn by `sample.seed` and its id, or the paper's `start`."""
    max_query_tokens: int | None = Field(default=None, ge=2)
    """A longer query loses the start of its prompt. Default: `max_tokens`, and at least 256 but for `trackstar`."""
    projections: PositiveInt = 4
    """Independent random projections, computed in the same pass and averaged."""
    projection_dim: ProjectionDim = "auto"
    """Each module's gradient becomes a square of this side. `auto` suits it to the model. Under `trackstar`: 16."""
    preconditioner: PreconditionerSettings | None = PreconditionerSettings()
    """Discounts what most documents' gradients share. `null` turns it off, which chooses `trackstar`."""
    normalization: Literal["global", "per_module"] = "per_module"
    """Unit length per module, or over the whole vector, which is the default under `trackstar`."""
    precision: PrecisionSetting = "auto"
    """The number format of matrix products; sums are always fp32. `auto` is bf16 if faster and it passes a trial."""
    engine: Literal["capprov", "bergson"] = "capprov"
    """`bergson` takes TrackStar's gradients with stock Bergson, one pass for each projection."""
    keep_index: bool | None = None
    """The index that `ask` searches. Default: kept if small. `true` also gives probes document scores (Mode A)."""
    top_k: PositiveInt = 10
    """Length of each benchmark's list of most supporting and most opposing documents."""
    query_top_k: PositiveInt = 10
    """Length of each query's own list of documents, with `keep_index: true`."""
    allow_partial: bool = False
    """Aggregates the complete waves when some shards are missing, and labels every map as partial."""
    batch_tokens: PositiveInt | None = None
    """Tokens in one pass. It changes no result. Default: chosen for the device."""
    checkpoint_seconds: float = Field(default=300, ge=0)
    """How much work a killed job can lose."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_that_follow(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {"method": "trackstar"} | data if _needs_trackstar(data) else data
        defaults = choices_of(str(data.get("method"))).defaults
        if defaults and isinstance(fit := data.get("preconditioner", {}), dict):
            data = data | {"preconditioner": defaults["preconditioner"] | fit}
        return defaults.get("attribution", {}) | data

    @model_validator(mode="after")
    def _suit_the_method(self) -> Self:
        for key, value in _NEED_TRACKSTAR.items():
            if self.choices.whitens and getattr(self, key) == value:
                raise KeyMistake(f"{value or 'null'} needs `method: trackstar`", key)
        return self

    @model_validator(mode="after")
    def _sketch_fits(self) -> Self:
        if self.projection_dim != "auto" and (size := self.projections * self.projection_dim**2) > MOST_SKETCH_ENTRIES:
            message = f"projections x projection_dim^2 is {size:,}, and the limit is {MOST_SKETCH_ENTRIES:,}"
            raise KeyMistake(message, "projection_dim")
        return self

    @property
    def choices(self) -> MethodChoices:
        return choices_of(self.method)

    @property
    def query_token_limit(self) -> int:
        return self.max_query_tokens or max(self.max_tokens, self.choices.least_query_tokens)
