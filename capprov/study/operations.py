"""The `compute` and `schedule` sections."""

from capprov.study.base import Settings


class ComputeSettings(Settings):
    pass


class ScheduleSettings(Settings):
    pass
