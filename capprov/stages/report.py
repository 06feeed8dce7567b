"""The report stages."""

from capprov.stage import Stage

STAGES: list[Stage] = []
