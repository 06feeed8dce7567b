"""The two groups of declarations through which every stage takes gradients and compares them.

A `Sketch` gives each text's gradient, shrunk by random projections. A `Method` turns that into a vector, and a score
is the dot product of a document's vector and a query's. Each vector must depend on its own text alone, or the sum of
a bin's vectors would not give the bin's mean score.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from capprov.graph import STUDY, Inputs, Recipe, Setting, Uses, stands_for
from capprov.messages import CapprovError
from capprov.models.loading import beside_model, load_model
from capprov.models.pins import ModelPin
from capprov.stages.precision import AutoPrecision
from capprov.store import fingerprint
from capprov.study import Study
from capprov.study.attribution import AttributionSettings, Precision, sketch_side

if TYPE_CHECKING:
    from capprov.attribution.engine import Engine
    from capprov.attribution.modules import Module
    from capprov.attribution.projections import Projections
    from capprov.attribution.scoring import Metric

_METHODS: dict[str, Any] = {}


class Sketch(Inputs):
    """The settings that decide a text's projected gradient, besides the model and the tokens that it reads."""

    projections = Setting(STUDY.attribution.projections)
    projection_dim = Setting(STUDY.attribution.projection_dim)
    written_precision = Setting(STUDY.attribution.precision)
    auto = Uses(AutoPrecision)
    engine = Setting(STUDY.attribution.engine)
    batch_tokens = Setting(STUDY.attribution.batch_tokens, changes_result=False)
    checkpoint_seconds = Setting(STUDY.attribution.checkpoint_seconds, changes_result=False)

    @stands_for(written_precision)
    def _resolved(self) -> Recipe:
        """The recipe holds the precision that is used, and never `auto`."""
        return {"precision": self.precision}

    @cached_property
    def precision(self) -> Precision:
        return self.auto.resolve(self.written_precision)

    @classmethod
    def chosen_by(cls, study: Study) -> Any:
        return Method.chosen_by(study).sketch if cls is Sketch else cls

    def settings(self, precision: Precision | None = None) -> AttributionSettings:
        """The keys that an `Engine` needs, in this precision or else the study's."""
        return self.declared_part(STUDY.attribution).model_copy(update={"precision": precision or self.precision})

    def load_engine(self, pin: ModelPin) -> Engine:
        """Loads the model, and gives what takes its projected gradients. Later calls in this process reuse both."""
        from capprov.attribution.engine import Engine

        self.auto.warn_if_slow(self.precision)
        model = load_model(pin, self.precision)
        key = fingerprint([self.recipe(), self.batch_tokens, self.checkpoint_seconds])
        return beside_model(key, lambda: Engine(model, self.settings(), self.fitted_projections(model)))

    def fitted_projections(self, model: Any) -> Projections | None:
        """Gives the projections that a stage has fitted, or None to use the Bergson library's random ones."""
        return None

    def side(self, modules: list[Module]) -> int:
        return sketch_side(self.projection_dim, len(modules))

    def vector_bytes(self, modules: list[Module]) -> int:
        return 4 * self.projections * len(modules) * self.side(modules) ** 2


@dataclass(frozen=True)
class Fit:
    """What one of a method's own stages costs, for `capprov plan`."""

    stage: str
    partitions: int
    disk_bytes: int
    memory_bytes: int
    """What it holds on the device, beside the model and its activations."""
    documents: int = 0
    """How many corpus documents it takes gradients of."""


class Method(Inputs, ABC):
    """A value of `attribution.method`. A subclass declares its settings, and the stages that fit it as inputs."""

    name: ClassVar[str]
    sketch: ClassVar[type[Sketch]] = Sketch

    method = Setting(STUDY.attribution.method)

    def __init_subclass__(cls) -> None:
        _METHODS[cls.name] = cls

    @classmethod
    def chosen_by(cls, study: Study) -> Any:
        return _METHODS[study.attribution.method]

    @abstractmethod
    def metric(self, device: str = "cpu") -> Metric:
        """Gives the `Metric` that turns documents' projected gradients into vectors."""

    def query_metric(self, device: str = "cpu") -> Metric:
        return self.metric(device)

    @abstractmethod
    def fits(self, corpus_rows: float, sketch: Sketch, modules: list[Module]) -> Iterator[Fit]:
        """Says what each of the stages that fit this method will cost."""


def nothing_to_keep(digest: str) -> CapprovError:
    return CapprovError(
        f"attribution.preconditioner.keep: the store has none that was fitted on the sample {digest} with the present "
        "model, benchmarks and settings. Remove the key to fit a new one, which scores every shard again."
    )
