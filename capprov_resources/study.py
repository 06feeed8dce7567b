"""The study and its store."""

from dataclasses import dataclass

import dagster as dg

from capprov import Pipeline, open_study
from capprov.stages import DEFAULT_ROOT


class StoreResource(dg.ConfigurableResource):
    """The recipe-addressed store: a folder or an s3:// URL."""

    root: str = DEFAULT_ROOT


class StudyResource(dg.ConfigurableResource):
    """The study file, which every run reads afresh. Without a path, the built-in example."""

    store: StoreResource
    path: str | None = None

    def open(self) -> Pipeline:
        return open_study(self.path, self.store.root)


@dataclass(frozen=True)
class OpenStudy:
    """Stands in for StudyResource when one process runs many assets, so that all see the same settings."""

    run: Pipeline

    def open(self) -> Pipeline:
        return self.run
