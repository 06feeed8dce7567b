"""The stages, each with its inputs, settings and outputs. A stage in any module below here joins the graph."""

import os
import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from capprov.corpus.listing import would_hold
from capprov.graph import Stage
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, suggest
from capprov.stages import example
from capprov.stages.findings import findings
from capprov.store import Store
from capprov.store.ledger import Ledger
from capprov.store.migration import ChangedDefaults, changed_defaults
from capprov.study.loading import StudyFile, StudySource

DEFAULT_ROOT = ".capprov"
_GROUPS = ["example", "corpus", "models", "precision", "evaluation", "attribution", "analysis", "mixing", "unlearning"]


@cache
def all_stages() -> list[type[Stage]]:
    """Every stage, in the order in which a run prefers them.

    Those that only look at the inputs come first, so that a mistake shows before any long work.
    The corpus comes next, since the forecast needs no weights of a model.
    """
    stages = [
        value
        for module in pkgutil.walk_packages(__path__, f"{__name__}.")
        for value in vars(import_module(module.name)).values()
        if isinstance(value, type) and issubclass(value, Stage) and value.__module__ == module.name and value.name
    ]

    def place(stage: type[Stage]) -> tuple[bool, bool, int]:
        group = "mixing" if stage.deferred else stage.__module__.split(".")[2]
        return not stage.named_by_path, not stage.observes, [*_GROUPS, group].index(group)

    return sorted(stages, key=place)


def open_study(study: StudySource | None = None, root: str | Path | None = None) -> Pipeline:
    """Opens a study, by default the built-in example. The default `root` is CAPPROV_ROOT, or else ./.capprov."""
    return study_on(Store(root or os.environ.get("CAPPROV_ROOT") or DEFAULT_ROOT), study)


def study_on(store: Store, study: StudySource | None, offline: bool = False) -> Pipeline:
    """Opens a study on a store. With `offline` it does not read a remote corpus to find the defaults of keys."""
    is_example = study in (None, "")
    file = StudyFile(example.STUDY_FILE if is_example else study or {}, lambda section: example.folder(store, section))
    path = None if is_example else Path(os.path.abspath(file.path))
    outline, defaults, refusal = file.outline(), {}, None
    _require_apart(store.root, outline.corpus.paths)
    try:
        if file.leaves_out(("example",)):  # the example's corpus is yet to be generated
            defaults = findings(file, outline, store, offline)
    except CapprovError as error:
        refusal = error
    if path and (earlier := changed_defaults(file, Ledger(store, outline.name, str(path)).or_namesake(), defaults)):
        defaults, refusal = earlier, ChangedDefaults(earlier)
    settings = file.study(defaults)
    names = [stage.name for stage in all_stages()]
    if unknown := next((name for name in settings.compute.stages if name not in names), None):
        raise CapprovError(f"{file.path}: compute.stages.{unknown}: there is no such asset. {suggest(unknown, names)}")
    return Pipeline(settings, store, all_stages(), path, refusal)


def _require_apart(root: Path, corpus: list[str]) -> None:
    """Refuses a store inside the corpus, whose tables would be read as documents, unless its folder is hidden."""
    for pattern in filter(os.path.isabs, corpus):
        is_hidden = "/." in str(root).removeprefix(os.path.commonpath([root, pattern]))
        if not is_hidden and any(would_hold(pattern, root / "outputs/a/b" / name) for name in ("c.jsonl", "c.parquet")):
            raise CapprovError(f"the root {root} lies in the study's corpus ({pattern}). Choose another --root.")
