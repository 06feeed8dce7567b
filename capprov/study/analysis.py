"""The `analysis` and `report` sections."""

from capprov.study.base import Settings


class AnalysisSettings(Settings):
    pass


class ReportSettings(Settings):
    pass
