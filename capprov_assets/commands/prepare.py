"""The commands that write a study and look at it before anything is spent."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from capprov import CapprovError, open_study
from capprov.files.writing import write_text
from capprov.messages import console
from capprov.messages.advice import on_this_study
from capprov.operations.query_preview import preview_queries
from capprov.planning.stage_cost import Pod, StageCost, short_bytes, short_count, short_flops, short_time
from capprov.stages.example import STUDY_FILE
from capprov_assets.commands.options import EncodingOption, JsonOption, RootOption, StudyArgument

_STUDY = Path("study.yaml")


def init(
    study: Annotated[Path, typer.Argument(metavar="[STUDY]", help="The file to write, or its folder.")] = _STUDY,
    corpus: Annotated[list[str] | None, typer.Option(help="A file, folder or quoted glob. Repeat for more.")] = None,
    model: Annotated[str | None, typer.Option(help="The model trained on it, for maps: a Hub id or a folder.")] = None,
    query_model: Annotated[str | None, typer.Option(help="Another model to answer the benchmarks.")] = None,
    benchmark: Annotated[
        list[str] | None, typer.Option(help="Your file, a built-in kind, or KIND=PATH. Repeat for more.")
    ] = None,
    behaviour: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Examples of a behaviour to trace. Repeat for more.")
    ] = None,
    group_by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Map over this field, or `folder`. Twice for two axes.")
    ] = None,
    clusters: Annotated[
        int | None, typer.Option(metavar="N", min=2, max=100, help="Map over this many clusters of embeddings.")
    ] = None,
    text_field: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Where a record has its text, chat or token ids, if not found.")
    ] = None,
    encoding: EncodingOption = None,
    example: Annotated[bool, typer.Option("--example", help="Copy the synthetic example's study instead.")] = False,
) -> None:
    """Write a commented study. Without a model it only forecasts and mixes. Other missing inputs get samples."""
    from capprov.starter.study_file import benchmark_entries, starter_files

    if study.is_dir() or not study.suffix:
        study /= _STUDY
    own_inputs = corpus or benchmark or behaviour or query_model or encoding or group_by or clusters or text_field
    if example and (own_inputs or model):
        raise CapprovError("--example generates its own corpus, model and benchmarks")
    files, then = {study: STUDY_FILE.read_text()}, ["run"]
    if not example:
        entries = benchmark_entries(benchmark or [], behaviour or [], study.absolute().parent)
        reading = encoding, text_field, group_by or [], clusters
        files, then = starter_files(study, corpus or [], model, query_model, entries, *reading)
    for path, text in files.items():
        if path.exists() and (path == study or path.read_bytes() != text.encode()):
            raise CapprovError(f"{path} exists. Name another study file, or remove it.")
    for path, text in files.items():
        write_text(path, text)
        print(path)
    commands = (shlex.join(["capprov", name, str(study), *options]) for name, *options in (["plan"], then))
    console.print("Next:", *commands, sep="\n  ")


def plan(
    study: StudyArgument = None,
    root: RootOption = None,
    tflops: Annotated[float | None, typer.Option(help="The sustained TFLOP/s of the device that will run it.")] = None,
    tokens_per_second: Annotated[float | None, typer.Option(help="Or its rate of scoring document tokens.")] = None,
    h100: Annotated[bool, typer.Option("--h100", help="Or estimate each stage's rate on one H100.")] = False,
    hours: Annotated[float | None, typer.Option(help="Also find the sample that fits this budget.")] = None,
    sizes: Annotated[Path | None, typer.Option(help="A file of stated sizes, so that no input is read.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a study, and print its shards, tokens, FLOPs, time, downloads, disk and pods before any is spent."""
    from capprov.planning.costs import fit_budget, plan_study
    from capprov.planning.sizes import load_sizes

    pipeline = open_study(study, root)
    result = plan_study(pipeline, tflops, tokens_per_second, h100, load_sizes(sizes) if sizes else None)
    if as_json:
        gpu = {"maps": result.gpu_seconds(), "unlearning": result.gpu_seconds(unlearning=True)}
        shown = {name: value for name, value in asdict(result).items() if name != "eligible"}
        shown |= {} if hours is None else {"budget": asdict(fit_budget(pipeline, result, hours))}
        print(json.dumps(shown | {"total": asdict(result.total), "gpu_seconds": gpu}, indent=1, default=float))
        return
    _print_table(_stage_rows([*result.stages, result.total]), 12)
    if h100 or "compute" in pipeline.study.model_fields_set:
        _print_table(_pod_rows(result.pods), 21)
        volume = pipeline.study.compute.volume_bytes
        print(f"The volume holds up to {short_bytes(result.volume_bytes)} of {short_bytes(volume)}.")
    if maps := result.gpu_seconds():
        unlearning = result.gpu_seconds(unlearning=True)
        more = f", and {short_time(unlearning)} for unlearning" if unlearning else ""
        print(f"The GPU stages take {short_time(maps)} for the maps{more}.")
    print(on_this_study("\n".join(result.notes), study, root), flush=True)
    if hours is not None:
        print("", *fit_budget(pipeline, result, hours).sentences(), sep="\n")


def _stage_rows(costs: list[StageCost]) -> Iterator[list[str]]:
    yield ["stage", "shards", "documents", "tokens", "FLOPs", "time", "disk", "download", "requests", "precision"]
    for cost in costs:
        counts = map(short_count, (cost.partitions, cost.documents, cost.tokens))
        sizes = short_bytes(cost.disk_bytes), short_bytes(cost.download_bytes), short_count(cost.requests)
        yield [cost.stage, *counts, short_flops(cost.flops), short_time(cost.seconds), *sizes, cost.precision or "-"]


def _pod_rows(pods: list[Pod]) -> Iterator[list[str]]:
    """Lists the slowest pod, and those that take a minute or pass a limit."""
    yield ["on a cluster", "pods", "longest of deadline", "memory of limit", "spill"]
    slowest = max(pods, key=lambda pod: pod.seconds)
    for pod in (pod for pod in pods if pod.seconds >= 60 or pod.warnings or pod is slowest):
        time = f"{short_time(pod.seconds)} of {short_time(pod.deadline_seconds)}"
        memory = f"{short_bytes(pod.memory_bytes)} of {short_bytes(pod.memory_limit)}"
        yield [pod.stage, f"{pod.count:,} {'GPU' if pod.gpu else 'CPU'}", time, memory, short_bytes(pod.spill_bytes)]


def _print_table(rows: Iterator[list[str]], width: int) -> None:
    for stage, *cells in rows:
        print(f"{stage:20}" + "".join(f" {cell:>{width - 1}}" for cell in cells))
    print()


def query(
    study: StudyArgument = None,
    benchmark: Annotated[str | None, typer.Option(metavar="NAME", help="A benchmark or probe. Default: all.")] = None,
    query_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Default: the first queries.")] = None,
    count: Annotated[int, typer.Option("--count", min=1, help="How many queries of each to print.")] = 1,
    tokens: Annotated[bool, typer.Option("--tokens", help="Also list every token.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object for each query.")] = False,
    root: RootOption = None,
) -> None:
    """Print rendered queries. The tokens that carry loss stand between [[ and ]]."""
    for preview in preview_queries(open_study(study, root), benchmark, query_id, count):
        if as_json:
            print(json.dumps(preview))
            continue
        ids, mask = preview["input_ids"], preview["loss_mask"]
        start, end = preview["tokens_cut_from_start"], "text's end" if preview["is_text"] else "reply's end"
        cuts = {"prompt's start": start, end: preview["tokens_cut"] - start}
        cut = "".join(f", {lost} cut from the {where}" for where, lost in cuts.items() if lost)
        print(f"--- {preview['benchmark']}, query {preview['query_id']}: {len(ids)} tokens, {sum(mask)} with loss{cut}")
        print(f"{preview['text_without_loss']}[[{preview['text_with_loss']}]]")
        for token_id, text, loss in zip(ids, preview["tokens"], mask, strict=True) if tokens else ():
            print(f"{token_id:>8}  {'loss' if loss else '-':<4}  {text!r}")
