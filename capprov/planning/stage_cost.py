"""One row of a plan, what it asks of a cluster's pods, and how its amounts are written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from capprov.study.attribution import Precision
from capprov.study.operations import ComputeSettings

_PROGRAM_BYTES = {False: 0.6e9, True: 6e9}
"""The program's memory in a pod without a GPU, and with one. Weights go straight to the device."""
_DUCKDB_SHARE, _DUCKDB_OVERSHOOT = 0.5, 1.2
"""A pod gives DuckDB this share of its memory. Its readers' buffers come on top."""


@dataclass(frozen=True)
class StageCost:
    stage: str
    partitions: int | None = None
    documents: float | None = None
    """Documents or queries. Unlearning counts each time that one is read."""
    tokens: float | None = None
    flops: float | None = None
    seconds: float | None = None
    disk_bytes: float | None = None
    precision: Precision | None = None
    flops_per_second: float | None = None
    download_bytes: float | None = None
    requests: int | None = None
    gpu: bool = False
    largest_share: float | None = None
    """The largest partition's share of the stage. Default: all are equal."""
    memory_bytes: float = 0
    """What the largest partition holds in the host's memory, beside the program itself."""
    spillable_bytes: float = 0
    """What DuckDB holds for it: in memory as far as its limit allows, and the rest on disk."""
    spool_bytes: float = 0
    """What it keeps on disk only while it runs."""


@dataclass(frozen=True)
class Pod:
    """The most loaded pod of a stage, beside its limits."""

    stage: str
    gpu: bool
    count: int
    seconds: float
    deadline_seconds: int
    memory_bytes: float
    memory_limit: int
    spill_bytes: float
    warnings: list[str]
    """One for each limit that it would pass."""

    @classmethod
    def of(cls, cost: StageCost, compute: ComputeSettings, in_bucket: bool) -> "Pod":
        """Only with a store `in_bucket` does a pod keep its spill and its unfinished output on the node's disk."""
        limits, partitions = compute.pod(cost.stage, cost.gpu), cost.partitions or 1
        largest, own = cost.largest_share or 1 / partitions, min(limits.partitions_per_pod, partitions)
        held = min(cost.spillable_bytes, _DUCKDB_SHARE * limits.memory_bytes)
        spill, seconds = cost.spillable_bytes - held + cost.spool_bytes, (cost.seconds or 0) * min(own * largest, 1)
        memory = _PROGRAM_BYTES[cost.gpu] + cost.memory_bytes + _DUCKDB_OVERSHOOT * held
        scratch = (spill + largest * (cost.disk_bytes or 0)) * (in_bucket and cost.stage != "model_files")
        deadline_key = "deadline_seconds, or lower its partitions_per_pod" if own > 1 else "deadline_seconds"
        warnings = [
            f"on a cluster, a pod of {cost.stage} would need {short(need)}, and has {short(limit)}. "
            f"Raise compute.stages.{cost.stage}.{key}."
            for key, need, limit, short in (
                (deadline_key, seconds, limits.deadline_seconds, short_time),
                ("memory", memory, limits.memory_bytes, short_bytes),
                ("scratch", scratch, limits.scratch_bytes, short_bytes),
            )
            if need > limit and cost.partitions  # the row of the other stages has no key to raise
        ]
        needs = seconds, limits.deadline_seconds, memory, limits.memory_bytes, spill
        return cls(cost.stage, cost.gpu, math.ceil(partitions / own), *needs, warnings)


def _short(value: float | None, units: Sequence[tuple[float, str]]) -> str:
    if not value:
        return "-"
    size, unit = next((entry for entry in units if value >= entry[0]), units[-1])
    return f"{value / size:,.1f}{unit}"


def short_count(value: float | None) -> str:
    return f"{value:,.0f}" if value and value < 1e6 else _short(value, [(1e12, "T"), (1e9, "B"), (1e6, "M")])


def short_flops(value: float | None) -> str:
    return _short(value, [(1000.0 ** (7 - place), f" {prefix}FLOP") for place, prefix in enumerate("ZEPTGM")])


def short_time(seconds: float | None) -> str:
    return _short(seconds, [(3600, " h"), (60, " min"), (1, " s")])


def short_bytes(value: float | None) -> str:
    return _short(value, [(1e12, " TB"), (1e9, " GB"), (1e6, " MB"), (1e3, " kB")])
