"""The analysis stages."""

from capprov.stage import Stage
from capprov.stages.analysis.inputs import report_inputs
from capprov.stages.analysis.matrices import BinMatrices

STAGES: list[Stage] = [BinMatrices()]

__all__ = ["STAGES", "report_inputs"]
