"""The `model` and `attribution` sections."""

import re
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
    """How many of them one job takes."""
    downweight_components: PositiveInt = 1_000
    """The mix is chosen so that this many of the queries' strongest directions are damped."""
    damping: PositiveFloat = 3.0
    """Added to each module's eigenvalues, as a multiple of their mean. Each method has its own default."""
    keep: Annotated[str, AfterValidator(_a_digest)] | None = None
    """Keeps the one fitted on this sample when the corpus changes. `capprov pins` prints the value."""


BEHAVIOUR_TOKENS = 2048
"""A habit can be anywhere in a chat. This default gives way to a model's shorter context."""
_LONGER_WINDOWS = {"kronecker": 128, "trackstar": 128, "behaviour": BEHAVIOUR_TOKENS}
_NEED_TRACKSTAR = {"preconditioner": None, "normalization": "global", "engine": "bergson"}
"""Values that only the paper's method has, so that writing one chooses it."""
_PRECONDITIONER_DEFAULTS = {
    "kronecker": {"damping": 0.01},
    "behaviour": {"damping": 0.1},
    "trackstar": {"docs": 10_000, "damping": 0.1},
}


def _with_defaults(section: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    return section | {key: value for key, value in defaults.items() if key not in section}


def for_behaviours(section: dict[str, Any]) -> dict[str, Any]:
    """The section of a study whose benchmarks are all behaviours."""
    return section if _needs_trackstar(section) else _with_defaults(section, method="behaviour")


def _needs_trackstar(section: dict[str, Any]) -> bool:
    return any(key in section and section[key] == value for key, value in _NEED_TRACKSTAR.items())


class AttributionSettings(Settings):
    method: Literal["step", "kronecker", "behaviour", "trackstar"] = "step"
    """For a step of more training, for training to its end, for a learnt behaviour (its default), or the paper's."""
    max_tokens: int = Field(default=64, ge=2)
    """How many tokens of a document are scored. Default under `behaviour`: 2,048, and under the other two: 128."""
    window: Literal["random", "start"] = "random"
    """Which stretch of a longer document is scored: one drawn by `sample.seed` and its id, or the paper's `start`."""
    max_query_tokens: int | None = Field(default=None, ge=2)
    """A longer query loses the start of its prompt. Default: `max_tokens`, and at least 256 but for `trackstar`."""
    projections: PositiveInt = 4
    """Independent random projections, computed in the same pass and averaged."""
    projection_dim: ProjectionDim = "auto"
    """Each module's gradient becomes a square of this side. `auto` suits it to the model. Under `trackstar`: 16."""
    preconditioner: PreconditionerSettings | None = PreconditionerSettings()
    """`null` turns it off."""
    normalization: Literal["global", "per_module"] = "per_module"
    """Unit length per module, or over the whole vector, which is the default under `trackstar`."""
    precision: PrecisionSetting = "auto"
    """Of the model's matrix products; sums are always fp32. `auto` is bf16 where that is faster and passes a trial."""
    engine: Literal["capprov", "bergson"] = "capprov"
    """`bergson` takes the gradients with stock Bergson."""
    keep_index: bool | None = None
    """The index that `ask` searches. Default: kept if small. `true` also gives probes document scores (Mode A)."""
    top_k: PositiveInt = 10
    """Length of each benchmark's list of most supporting and most opposing documents."""
    query_top_k: PositiveInt = 10
    """The same for each query, with `keep_index: true`."""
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
        if _needs_trackstar(data):
            data = _with_defaults(data, method="trackstar")
        if data.get("method") == "trackstar":
            data = _with_defaults(data, projection_dim=16, normalization="global")
        if window := _LONGER_WINDOWS.get(str(data.get("method"))):
            data = _with_defaults(data, max_tokens=window)
        defaults = _PRECONDITIONER_DEFAULTS.get(str(data.get("method")))
        if defaults and isinstance(fit := data.get("preconditioner", {}), dict):
            data = data | {"preconditioner": _with_defaults(fit, **defaults)}
        return data

    @model_validator(mode="after")
    def _suit_the_method(self) -> Self:
        for key, value in _NEED_TRACKSTAR.items():
            if self.method != "trackstar" and getattr(self, key) == value:
                raise KeyMistake(f"{value or 'null'} needs `method: trackstar`", key)
        return self

    @model_validator(mode="after")
    def _sketch_fits(self) -> Self:
        if self.projection_dim != "auto" and (size := self.projections * self.projection_dim**2) > MOST_SKETCH_ENTRIES:
            message = f"projections x projection_dim^2 is {size:,}, and the limit is {MOST_SKETCH_ENTRIES:,}"
            raise KeyMistake(message, "projection_dim")
        return self

    @property
    def query_token_limit(self) -> int:
        return self.max_query_tokens or max(self.max_tokens, 0 if self.method == "trackstar" else 256)
