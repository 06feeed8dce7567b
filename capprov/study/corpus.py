"""The `corpus`, `labels` and `sample` sections."""

from typing import Annotated

from pydantic import PositiveInt

from capprov.study.base import OneOrMany, Settings, StudyPath
from capprov.taxonomy import WEB_ORGANIZER, Taxonomy


class CorpusSettings(Settings):
    paths: Annotated[list[StudyPath], OneOrMany]


class LabelSettings(Settings):
    def build_taxonomy(self) -> Taxonomy:
        return WEB_ORGANIZER


class SampleSettings(Settings):
    docs_per_bin: PositiveInt = 500
    seed: int = 42
