"""The `benchmarks`, `probes`, `evaluation` and `queries` sections."""

from capprov.study.attribution import Role
from capprov.study.base import Settings


class BenchmarkSettings(Settings):
    kind: str

    @property
    def model_role(self) -> Role:
        """Which of the study's two models answers this query set and gives its gradients."""
        return "queries"


class EvaluationSettings(Settings):
    pass


class QuerySettings(Settings):
    pass


def expand_query_sets(
    benchmarks: dict[str, BenchmarkSettings], probes: dict[str, BenchmarkSettings], queries: QuerySettings
) -> dict[str, BenchmarkSettings]:
    return {**benchmarks, **probes}
