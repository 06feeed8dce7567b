"""Writes a mixture for a trainer, and the documents that it chose."""

import io
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from capprov.corpus.enrichment import rows_by_file
from capprov.files.database import connect
from capprov.files.tables import CsvWriter
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, console, progress, suggest
from capprov.mixing.trainers import TRAINERS, Source, TextFiles, source_name
from capprov.models.loading import load_tokenizer
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.sources import BATCHES, SourceBatch, SourceShards
from capprov.stages.models import ModelPins, pinned_model

FORMATS = ("csv", *TRAINERS)
_CHOOSE = """
    CREATE TABLE chosen AS SELECT doc_id, source_file, source_row, region FROM (
        SELECT *, sum(token_count) OVER (
            PARTITION BY region ORDER BY md5($seed || doc_id), doc_id ROWS UNBOUNDED PRECEDING
        ) - token_count AS before
        FROM manifest JOIN regions ON coalesce(manifest.bin_id, 0) = regions.bin
    )
    WHERE before < greatest(wanted, 1) AND token_count > 0
"""


def format_named(name: str) -> str:
    """Also as the trainers spell themselves, such as `Megatron-LM`."""
    if (format := name.lower().replace("_", "-").removesuffix("-lm")) not in FORMATS:
        raise CapprovError(f"unknown format {name!r}. {suggest(name, FORMATS)}")
    return format


def mixture_text(pipeline: Pipeline, weights: pa.Table, max_repeats: float, format: str, documents: Path | None) -> str:
    """The mixture in one of `FORMATS`. With `documents`, a new or empty folder, it first writes them there."""
    trainer, folder = TRAINERS.get(format_named(format)), documents.absolute() if documents else Path("documents")
    named = [(row, source_name(row, at)) for at, row in enumerate(weights.to_pylist())]
    sources = [Source(row, name, folder / name) for row, name in named if row["weight"] > 0]
    if trainer and documents:
        with console.capture():
            trainer.describe(sources, max_repeats)  # so that a refusal comes before the long work
    if documents:
        counts = _write_documents(pipeline, sources, trainer.files if trainer else TextFiles, folder)
        sources = [replace(source, written_tokens=counts[at]) for at, source in enumerate(sources)]
    elif trainer and trainer.names_files:
        console.print("note: the files that it names do not exist yet. --documents DIR writes them.")
    if trainer:
        return trainer.describe(sources, max_repeats)
    if documents:
        weights = weights.append_column("file", pa.array([f"{folder / name}.jsonl" for _, name in named]))
    CsvWriter(text := io.StringIO(), weights.column_names).add_table(weights)
    return text.getvalue()


def _write_documents(pipeline: Pipeline, sources: list[Source], kind: type[TextFiles], folder: Path) -> Counter[int]:
    """A seeded draw of each region's tokens, or all of it where it repeats. A document is written once."""
    if pipeline.study.labels.only_sample:
        (found,) = pipeline.table("label_summary").to_pylist()
        if found["labelled"] < found["documents"]:
            raise CapprovError(
                f"choosing a mixture's documents needs the labels of all {found['documents']:,}, and "
                f"{found['labelled']:,} have them. Set labels.scope: all, with no max_docs, and run the study again."
            )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CapprovError(f"{folder} exists and is no empty folder. Name a new one for the documents.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    files = kind(lambda: load_tokenizer(pinned_model(Reader(pipeline, ModelPins), "documents")))
    renderer = Rendering(pipeline).renderer()
    counts, views = Counter[int](), {"manifest": pipeline.table_files("corpus_manifest")}
    with (
        tempfile.TemporaryDirectory(".part", f".{folder.name}.", folder.parent) as work,
        connect(views, Path(work)) as db,
    ):
        (draft := Path(work, "documents")).mkdir()
        db.register("regions", _regions_by_bin(pipeline, sources))
        db.execute(_CHOOSE, {"seed": f"{pipeline.study.sample.seed}/"})
        [(total,)] = db.execute("SELECT count(*) FROM chosen").fetchall()
        with progress("Writing documents", total, "documents") as advance:
            for key in BATCHES.keys(Reader(pipeline, SourceShards)):
                batch = SourceBatch(pipeline, key).open()
                query = "SELECT * FROM chosen WHERE source_file IN (SELECT unnest(?))"
                chosen = db.sql(query, params=[[file.name for file in batch.files]]).to_arrow_table()
                regions = dict(zip(chosen["doc_id"].to_pylist(), chosen["region"].to_pylist(), strict=True))
                for found in batch.reread(batch.files, rows_by_file(chosen.to_batches())):
                    groups = defaultdict(list)
                    for doc_id, text in zip(found.ids.to_pylist(), renderer.texts(found), strict=True):
                        if doc_id in regions:  # a packed row brings others too
                            groups[regions[doc_id]].append((doc_id, text))
                    for region, own in groups.items():
                        counts[region] += files.add(draft / sources[region].name, *zip(*own, strict=True))
                    advance(len(found))
        for source in sources:
            files.finish(draft / source.name)
        draft.rename(folder)
    return counts


def _regions_by_bin(pipeline: Pipeline, sources: list[Source]) -> pa.Table:
    """Bin 0 stands for the documents that have none."""
    positions = {(source.row["topic"], source.row["format"]): at for at, source in enumerate(sources)}
    keys: list[list[tuple[str | None, str | None]]] = [[(None, None)]]
    keys += [[(t, f), (t, None), (None, f)] for t, f in pipeline.study.taxonomy.bins]
    found = [(bin_id, positions[key]) for bin_id, own in enumerate(keys) for key in own if key in positions]
    return pa.Table.from_pylist([{"bin": b, "region": at, "wanted": sources[at].row["tokens"]} for b, at in found])
