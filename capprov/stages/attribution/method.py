"""How a score is made. Every stage that takes or compares gradients goes through these two groups.

A score is the dot product of a document's vector and a query's. A `Sketch` gives each text's raw gradient, and a
`Method` turns that into the vector. Bin sums need each vector to depend on its own text alone.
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
from capprov.study.attribution import Precision, sketch_side

if TYPE_CHECKING:
    from capprov.attribution.engine import Engine, Loop
    from capprov.attribution.modules import Module
    from capprov.attribution.projections import Projections
    from capprov.attribution.scoring import Metric

NOTHING_TO_FIT = "the preconditioner sample has no document of two tokens or more that carries loss, as a reply does"
_METHODS: dict[str, Any] = {}


class Sketch(Inputs):
    """What decides a raw projected gradient, besides its model, its text and where that is cut."""

    projections = Setting(STUDY.attribution.projections)
    projection_dim = Setting(STUDY.attribution.projection_dim)
    written_precision = Setting(STUDY.attribution.precision)
    auto = Uses(AutoPrecision)
    engine = Setting(STUDY.attribution.engine)
    batch_tokens = Setting(STUDY.attribution.batch_tokens, changes_result=False)
    checkpoint_seconds = Setting(STUDY.attribution.checkpoint_seconds, changes_result=False)

    @stands_for(written_precision)
    def _resolved(self) -> Recipe:
        return {"precision": self.precision}

    @cached_property
    def precision(self) -> Precision:
        return self.auto.resolve(self.written_precision)

    @classmethod
    def chosen_by(cls, study: Study) -> Any:
        return Method.chosen_by(study).sketch if cls is Sketch else cls

    def load_engine(self, pin: ModelPin) -> Engine:
        self.auto.warn_if_slow(self.precision)
        model = load_model(pin, self.precision)
        key = fingerprint([self.recipe(), self.batch_tokens, self.checkpoint_seconds])
        return beside_model(key, lambda: self.engine_for(model))

    def engine_for(self, model: Any, loop: Loop | None = None, precision: Precision | None = None) -> Engine:
        """With `loop`, it only makes that loop's batches."""
        from capprov.attribution.engine import Engine

        settings = self.declared_part(STUDY.attribution).model_copy(update={"precision": precision or self.precision})
        return Engine(model, settings, None if loop else self.fitted_projections(model), loop)

    def fitted_projections(self, model: Any) -> Projections | None:
        """None for Bergson's random ones, on every linear layer."""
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
        """What turns documents' raw gradients into vectors."""

    def query_metric(self, device: str = "cpu") -> Metric:
        return self.metric(device)

    @abstractmethod
    def fits(self, corpus_rows: float, sketch: Sketch, modules: list[Module]) -> Iterator[Fit]:
        """The cost of the stages that fit it."""


def nothing_to_keep(digest: str) -> CapprovError:
    return CapprovError(
        f"attribution.preconditioner.keep: the store has none that was fitted on the sample {digest} with the present "
        "model, benchmarks and settings. Remove the key to fit a new one, which scores every shard again."
    )
