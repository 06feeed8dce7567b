"""The graph: each module wires one package's functions to the store."""

import os
from pathlib import Path

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Stage
from capprov.stages import analysis, attribution, corpus, evaluation, example, models, report, unlearning
from capprov.store import Store
from capprov.study import load_study

DEFAULT_ROOT = ".capprov"


def all_stages() -> list[Stage]:
    """Stages that only look at the inputs come first, so that a mistake shows before any long work."""
    groups = (example, models, corpus, evaluation, attribution, analysis, unlearning, report)
    stages = [stage for group in groups for stage in group.STAGES]
    return sorted(stages, key=lambda stage: not stage.observes)


def open_study(study: str | Path | None = None, root: str | Path | None = None) -> Pipeline:
    """Opens a study file, or the built-in example, on the store at `root` (default: CAPPROV_ROOT or ./.capprov)."""
    store = Store(root or os.environ.get("CAPPROV_ROOT") or DEFAULT_ROOT)
    settings = load_study(study or example.STUDY_FILE, lambda section: example.folder(store, section))
    return Pipeline(settings, store, all_stages(), Path(os.path.abspath(study)) if study else None)
