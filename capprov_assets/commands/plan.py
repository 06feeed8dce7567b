"""`capprov plan`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from capprov.planning.stage_cost import short_bytes, short_count, short_flops, short_time
from capprov.stages import open_study
from capprov_assets.commands.options import RootOption, StudyArgument

if TYPE_CHECKING:
    from capprov.planning.costs import Plan


def plan(
    study: StudyArgument = None,
    root: RootOption = None,
    tflops: Annotated[float | None, typer.Option(help="The sustained TFLOP/s of the device that will run it.")] = None,
    tokens_per_second: Annotated[float | None, typer.Option(help="Or its rate of scoring document tokens.")] = None,
    h100: Annotated[bool, typer.Option("--h100", help="Or estimate each stage's rate on one H100.")] = False,
    hours: Annotated[float | None, typer.Option(help="Also find the sample that fits this budget.")] = None,
    sizes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Go by these stated sizes, and read no corpus, model or benchmark."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check a study, and print its shards, tokens, FLOPs, time, downloads, disk and pods before any is spent."""
    from capprov.planning.budget import fit_budget
    from capprov.planning.costs import plan_study
    from capprov.planning.sizes import load_sizes

    pipeline = open_study(study, root)
    result = plan_study(pipeline, tflops, tokens_per_second, h100, load_sizes(sizes) if sizes else None)
    if as_json:
        gpu = {"maps": result.gpu_seconds(), "unlearning": result.gpu_seconds(unlearning=True)}
        shown = {name: value for name, value in asdict(result).items() if name != "eligible"}
        shown |= {"total": asdict(result.total), "gpu_seconds": gpu}
        try:
            shown |= {} if hours is None else {"budget": asdict(fit_budget(pipeline, result, hours))}
        finally:  # also if the hours do not suffice
            print(json.dumps(shown, indent=1, default=float))
        return
    _print_table(_stage_rows(result), 12)
    if h100 or "compute" in pipeline.study.model_fields_set:
        _print_table(_pod_rows(result), 21)
        volume = pipeline.study.compute.volume_bytes
        print(f"The volume holds up to {short_bytes(result.volume_bytes)} of {short_bytes(volume)}.")
    if maps := result.gpu_seconds():
        unlearning = result.gpu_seconds(unlearning=True)
        more = f", and {short_time(unlearning)} for unlearning" if unlearning else ""
        print(f"The GPU stages take {short_time(maps)} for the maps{more}.")
    print(*result.notes, sep="\n", flush=True)
    if hours is not None:
        print("", *fit_budget(pipeline, result, hours).sentences(), sep="\n")


def _stage_rows(plan: "Plan") -> Iterator[list[str]]:
    yield ["stage", "shards", "documents", "tokens", "FLOPs", "time", "disk", "download", "requests", "precision"]
    for cost in [*plan.stages, plan.total]:
        counts = map(short_count, (cost.partitions, cost.documents, cost.tokens))
        sizes = short_bytes(cost.disk_bytes), short_bytes(cost.download_bytes), short_count(cost.requests)
        yield [cost.stage, *counts, short_flops(cost.flops), short_time(cost.seconds), *sizes, cost.precision or "-"]


def _pod_rows(plan: "Plan") -> Iterator[list[str]]:
    """Of a small study it lists only the slowest, since none comes near a limit."""
    yield ["on a cluster", "pods", "longest of deadline", "memory of limit", "spill"]
    slowest = max(plan.pods, key=lambda pod: pod.seconds)
    for pod in (pod for pod in plan.pods if pod.seconds >= 60 or pod.is_over or pod is slowest):
        time = f"{short_time(pod.seconds)} of {short_time(pod.deadline_seconds)}"
        memory = f"{short_bytes(pod.memory_bytes)} of {short_bytes(pod.memory_limit)}"
        yield [pod.stage, f"{pod.count:,} {'GPU' if pod.gpu else 'CPU'}", time, memory, short_bytes(pod.spill_bytes)]


def _print_table(rows: Iterator[list[str]], width: int) -> None:
    for stage, *cells in rows:
        print(f"{stage:20}" + "".join(f" {cell:>{width - 1}}" for cell in cells))
    print()
