"""The study and its store.

Neither is run config: browsers remember a launchpad's config, and would go on launching a study served earlier.
"""

from dataclasses import dataclass

from capprov import Pipeline, open_study


@dataclass(frozen=True)
class StoreResource:
    """The recipe-addressed store: a folder or an s3:// URL."""

    root: str


@dataclass(frozen=True)
class StudyResource:
    """The study file, which every run reads afresh. Without a path, the built-in example."""

    path: str | None
    store: StoreResource

    def open(self) -> Pipeline:
        return open_study(self.path, self.store.root)


@dataclass(frozen=True)
class OpenStudy:
    """Stands in for StudyResource when one process runs many assets, so that all see the same settings."""

    run: Pipeline

    def open(self) -> Pipeline:
        return self.run
