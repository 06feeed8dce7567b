"""How a score is made. Every stage that takes or compares gradients goes through these two groups.

A score is the dot product of a document's vector and a query's. A `Sketch` gives each text's raw gradient, and a
`Method` turns that into the vector. Bin sums need each vector to depend on its own text alone.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from capprov.graph import STUDY, Inputs, Setting
from capprov.models.loading import ModelPin, beside_model, load_model
from capprov.store import fingerprint
from capprov.study import Study

if TYPE_CHECKING:
    from capprov.attribution.engine import Engine
    from capprov.attribution.metric import Metric
    from capprov.attribution.projections import Projections

_METHODS: dict[str, Any] = {}


class Sketch(Inputs):
    """What decides a raw projected gradient, besides its model, its text and where that is cut."""

    projections = Setting(STUDY.attribution.projections)
    projection_dim = Setting(STUDY.attribution.projection_dim)
    precision = Setting(STUDY.attribution.precision)
    engine = Setting(STUDY.attribution.engine)
    batch_tokens = Setting(STUDY.attribution.batch_tokens, changes_result=False)
    checkpoint_seconds = Setting(STUDY.attribution.checkpoint_seconds, changes_result=False)

    @classmethod
    def chosen_by(cls, study: Study) -> Any:
        return Method.chosen_by(study).sketch if cls is Sketch else cls

    def load_engine(self, pin: ModelPin) -> Engine:
        from capprov.attribution.engine import Engine

        model, settings = load_model(pin, self.precision), self.declared_part(STUDY.attribution)
        key = fingerprint([self.recipe(), vars(settings)])
        return beside_model(key, lambda: Engine(model, settings, self.projections_for(model)))

    def projections_for(self, model: Any) -> Projections:
        from capprov.attribution.modules import linear_modules
        from capprov.attribution.projections import Projections

        return Projections.make(linear_modules(model), self.projections, self.projection_dim, model.dtype, model.device)

    def vector_bytes(self, modules: int) -> int:
        return 4 * self.projections * modules * self.projection_dim**2


@dataclass(frozen=True)
class Fit:
    """What one of a method's own stages costs, for `capprov plan`."""

    stage: str
    partitions: int
    disk_bytes: int
    memory_bytes: int
    """On the device, beside the model and its activations."""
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
        """What turns raw gradients into vectors."""

    @abstractmethod
    def fits(self, corpus_rows: float, sketch: Sketch, widths: list[int]) -> Iterator[Fit]:
        """`widths` holds the number of inputs and of outputs of each module."""
