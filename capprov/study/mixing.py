"""The `mixtures` section, and the options of `capprov mix`."""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from capprov.messages import suggest
from capprov.study.base import KeyMistake, Names, Settings

Level = Literal["bin", "topic", "format"]
_TOKENS = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,20}(?:\.\d{1,12})?(?:e\+?\d\d?)?) ?([kmbt]?)", re.IGNORECASE)


def _token_count(value: Any) -> int:
    if match := _TOKENS.fullmatch(str(value).strip()):
        count = Decimal(re.sub("[,_]", "", match[1])) * 1000 ** " kmbt".index(match[2].lower() or " ")
        if count == int(count) and not re.fullmatch(r"\d+\.000", match[0]):
            return int(count)
    raise ValueError(f"{value!r} is no number of tokens. Write it as 2500000000, 2.5e9 or 2.5B")


def _with_weights(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    return dict.fromkeys(map(str, names), 1) if isinstance(names, list | tuple) else names


def _not_zero(weight: float) -> float:
    if not weight:
        raise ValueError("a weight must be above 0, or below 0 for a target to avoid")
    return weight


_Weight = Annotated[float, AfterValidator(_not_zero)]


class MixtureSettings(Settings):
    targets: Annotated[dict[str, _Weight], BeforeValidator(_with_weights), Field(min_length=1)]
    """The benchmarks or probes to serve: a name, a list, or a mapping from names to weights. Below 0 avoids one."""
    tokens: Annotated[int, BeforeValidator(_token_count), Field(gt=0, lt=2**62)]
    """The training budget, such as `2.5B`."""
    max_repeats: PositiveFloat = 4
    """How many times a region's tokens may be read."""
    protect: Names = []
    """Benchmarks or probes on which the predicted effect must not be negative."""
    by: Level = "bin"
    """What gets a weight of its own."""
    training: Literal["new", "continued"] | None = None
    """`new` mixes for a new model, by word counts, and `continued` by the maps. Default: the latter, given a model."""

    @property
    def shares(self) -> dict[str, float]:
        """The targets' weights, scaled so that their sizes sum to 1."""
        return {name: weight / sum(map(abs, self.targets.values())) for name, weight in self.targets.items()}

    def role(self, name: str) -> str | None:
        if name in self.targets:
            return "target" if self.targets[name] > 0 else "avoided"
        return "protected" if name in self.protect else None

    def with_training(self, has_model: bool, *place: str) -> Self:
        if self.training == "continued" and not has_model:
            raise KeyMistake("continued training goes by the maps, and the study has no `model`", *place, "training")
        return self.model_copy(update={"training": self.training or ("continued" if has_model else "new")})

    def check_names(self, query_sets: Collection[str], *place: str) -> None:
        for key, names in (("targets", self.targets), ("protect", self.protect)):
            for name in names:
                if name not in query_sets:
                    message = f"no benchmark or probe is called {name!r}. {suggest(name, query_sets)}"
                    raise KeyMistake(message, *place, key)
