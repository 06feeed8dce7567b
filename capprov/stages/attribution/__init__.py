"""The attribution stages."""

from capprov.graph.stage import Stage
from capprov.stages.attribution.documents import DocumentScores, ShardScores, scored_shards
from capprov.stages.attribution.gradients import Preconditioner, QueryGradients, QueryVectors, ValueCurvature
from capprov.stages.attribution.probes import IndexScores, QueryBinScores

STAGES: list[Stage] = [
    QueryGradients(),
    ValueCurvature(),
    Preconditioner(),
    QueryVectors(),
    ShardScores(),
    DocumentScores(),
    QueryBinScores(),
    IndexScores(),
]

__all__ = ["STAGES", "scored_shards"]
