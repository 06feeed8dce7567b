"""The Hub revisions that a study is held to, and moving them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from capprov.files.hub import HubPath, is_commit
from capprov.files.opening import explaining
from capprov.graph.graph import Graph
from capprov.models.fetching import is_same_model
from capprov.models.pins import PinnedCommitGone, pin_model, remembering_digests
from capprov.operations.inputs import read_only
from capprov.stages.attribution.kronecker import WhitenedProjections
from capprov.stages.attribution.trackstar import Preconditioner
from capprov.stages.corpus.label_models import LabelModels, named_models
from capprov.stages.models import ModelPins, model_revisions
from capprov.store.revisions import Revisions, newest_commit


@dataclass(frozen=True)
class Pin:
    repository: HubPath
    commit: str
    newest: str
    is_behind: bool
    """False if the pin is the newest commit, or if the newer ones change none of a model's own files."""


def find_pins(graph: Graph) -> list[Pin]:
    """The pins of the corpus and of every model. It asks the Hub for its newest commits, and changes nothing."""
    pins = []
    for repository, commit in dict(_used(read_only(graph))).items():
        newest = commit if is_commit(repository.revision) else newest_commit(repository)
        with explaining(f"cannot list {repository}"):
            same = commit == newest or (
                repository.kind == "model" and is_same_model(repository.repository, commit, newest)
            )
        pins.append(Pin(repository, commit, newest, not same))
    return pins


def move_pins(graph: Graph, pins: list[Pin]) -> None:
    for pin in pins:
        Revisions(graph.store).move(pin.repository, pin.newest)


def _used(view: Graph) -> Iterator[tuple[HubPath, str]]:
    study, corpus = view.study, Revisions(view.store)
    for path in study.corpus.paths:
        corpus.pinned_path(path)
    yield from corpus.used.items()
    labellers = [model for _, _, model in named_models(study.labels)]
    for stage, names in ((ModelPins, list(study.model_names.values())), (LabelModels, labellers)):
        revisions = model_revisions(stage(view))
        for name in () if study.example and stage is ModelPins else filter(None, names):
            with suppress(PinnedCommitGone), remembering_digests(view.store):
                pin_model(name, revisions=revisions)
        yield from revisions.used.items()


def fitted_sample(graph: Graph) -> str | None:
    """The digest of the documents on which the study's preconditioner was last fitted."""
    last = map(graph.ledger.last_output, graph.stages.keys() & {Preconditioner.name, WhitenedProjections.name})
    return next((str(output.recipe["inputs"]["documents"]) for output in last if output), None)
