"""The `analysis` and `report` sections."""

from collections.abc import Collection

from pydantic import Field, NonNegativeInt, PositiveInt

from capprov.messages import suggest
from capprov.study.base import KeyMistake, Names, Settings, StudyPath


class AnalysisSettings(Settings):
    draws: int = Field(default=1000, ge=100)
    """Bootstrap draws and permutations behind every interval and test."""
    seed: NonNegativeInt = 0
    """Seeds those draws."""
    top_bins: PositiveInt = 20
    """How many of a map's strongest bins are checked for rank consistency and profiled. At most a quarter of them."""
    consensus: Names | None = None
    """The benchmarks and probes that vote on consensus bins. Default: those of the main tier."""
    lexical_docs_per_bin: PositiveInt = 50
    """Documents of each bin that lexical profiles read."""
    rank_corpus: bool = False
    """Adds the asset `word_scores`, so that a cluster ranks the whole corpus. Otherwise `select` does so by itself."""

    def check_names(self, query_sets: Collection[str]) -> None:
        for name in self.consensus or ():
            if name not in query_sets:
                message = f"no benchmark or probe is {name!r}. {suggest(name, query_sets)}"
                raise KeyMistake(message, "analysis", "consensus")


class ReportSettings(Settings):
    include_documents: bool = True
    """`false` leaves all document text, ids, URLs and hosts out of the report and its figures, for publishing."""
    documents_per_cell: int = Field(default=3, ge=1, le=20)
    """Supporting documents, and as many opposing ones, that a cell of a map lists."""
    excerpt_chars: int = Field(default=300, ge=20, le=10_000)
    """How much of each is shown."""
    passages: int = Field(default=3, ge=0, le=20)
    """How many of each benchmark's top documents get shaded passages, at one gradient each. Under `trackstar`: 0."""
    compare_with: StudyPath | None = None
    """The file of another study of the same sample, which has run in the same store. The report shows what moved."""
