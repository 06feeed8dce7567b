"""The analysis stages."""

from capprov.graph.stage import Stage
from capprov.stages.analysis.inputs import report_inputs
from capprov.stages.analysis.matrices import BinMatrices
from capprov.stages.analysis.profiles import BinDocuments, Consensus, LexicalProfiles, ScoreDistributions
from capprov.stages.analysis.trust import Contrasts, Correctness, Stability

STAGES: list[Stage] = [
    BinMatrices(),
    Stability(),
    Contrasts(),
    Correctness(),
    Consensus(),
    LexicalProfiles(),
    ScoreDistributions(),
    BinDocuments(),
]

__all__ = ["STAGES", "report_inputs"]
