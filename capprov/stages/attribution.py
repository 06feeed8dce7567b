"""The attribution stages."""

from capprov.stage import Stage

STAGES: list[Stage] = []
