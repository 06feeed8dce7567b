"""The corpus stages."""

from capprov.graph.stage import Stage
from capprov.stages.corpus.dedup import DedupManifest, IdScan
from capprov.stages.corpus.enrichment import CorpusManifest, EnrichedSidecars
from capprov.stages.corpus.labelling import LabelModels
from capprov.stages.corpus.sampling import (
    PRECONDITIONER_PARTS,
    SHARDS,
    PreconditionerSample,
    SampledTexts,
    WorkingSet,
    WorkingSetManifest,
    fetch_texts,
    part_digest,
    shard_digest,
)
from capprov.stages.corpus.sources import SourceShards
from capprov.stages.corpus.statistics import CorpusStatistics

__all__ = ["PRECONDITIONER_PARTS", "SHARDS", "STAGES", "fetch_texts", "part_digest", "shard_digest"]

STAGES: list[Stage] = [
    SourceShards(),
    LabelModels(),
    IdScan(),
    DedupManifest(),
    EnrichedSidecars(),
    CorpusManifest(),
    WorkingSetManifest(),
    CorpusStatistics(),
    SampledTexts(),
    WorkingSet(),
    PreconditionerSample(),
]
