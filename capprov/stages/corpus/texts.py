"""The stages that gather the texts of the drawn documents."""

from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus.extraction import join_texts, with_texts, write_texts
from capprov.corpus.writing import key_of_file
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.schemas import corpus as schemas
from capprov.stages.corpus.rendering import Rendering
from capprov.stages.corpus.sampling import PARTS, SHARDS, WorkingSetManifest, content_digest, plan_digests, wave_of
from capprov.stages.corpus.scan import ScannedBatch
from capprov.stages.corpus.sources import BATCHES
from capprov.store import Output


class SampledTexts(Stage):
    """The texts of the drawn documents.

    One row for each document drawn from a batch of source files, with its text.
    """

    name = "sampled_texts"
    tables = {"sampled_texts": schemas.SAMPLED_TEXTS}
    partitions = BATCHES
    only_if = STUDY.model

    batch = Uses(ScannedBatch)
    rendering = Uses(Rendering)
    manifest = Input(WorkingSetManifest)
    urls = Setting(STUDY.corpus.url_fields)

    @stands_for(manifest)
    def _drawn(self) -> Recipe:
        return {"plan": plan_digests(self.manifest)["batches"].get(self.key)}

    def build(self, out: Path) -> Facts:
        plan = schemas.SAMPLING_PLAN.empty_table()
        if self._drawn["plan"]:
            plan = pq.ParquetFile(self.manifest.output.file(f"sampling_plan/{self.key}.parquet")).read()
        batch = self.batch.open(self.urls)
        chunks = batch.read_listed(f"Collecting the texts of {self.key}", plan.to_batches())
        write_texts(with_texts(plan, chunks, self.urls, self.rendering.renderer()), out / self.name)
        return {"texts": len(plan), "files_read": len(batch.opened)}


class _Documents(Stage):
    """The base of the stages that write one partition of a sample: its texts as JSONL, and its rows as a table."""

    manifest = Input(WorkingSetManifest)
    texts = Input(SampledTexts)
    rendering = Uses(Rendering)
    urls = Setting(STUDY.corpus.url_fields)

    @stands_for(manifest, texts)
    def _drawn(self) -> Recipe:
        content = content_digest(self.manifest, self.key)
        return {"content": content, "rows": plan_digests(self.manifest)["partitions"][self.key]}

    def _files_by_partition(self) -> dict[str, list[tuple[Output, str]]]:
        files: dict[str, list[tuple[Output, str]]] = {}
        for batch in plan_digests(self.manifest)["batches"]:
            for name in self.texts[batch].names:
                files.setdefault(key_of_file(name), []).append((self.texts[batch], name))
        return files

    def _write(self, out: Path, order: tuple[str, ...], **added: Any) -> Facts:
        pieces = [output.file(name) for output, name in self.texts.cached("files", self._files_by_partition)[self.key]]
        rows = join_texts(pieces, order, out / schemas.DOCUMENTS_FILE)
        names = self.schema(self.name).names
        columns = {name: [added[name]] * len(rows) if name in added else rows[name] for name in names}
        self.write_tables(out, **{self.name: columns})
        return {"documents": len(rows), "tokens": pc.sum(rows["token_count"], skip_nulls=False).as_py()}


class WorkingSet(_Documents):
    """The sample, in shards that are ready to score.

    One row for each sampled document of one topic in one wave. Its text is in `documents.jsonl`.
    """

    name = asset = "working_set"
    tables = {"working_set": schemas.WORKING_SET}
    partitions = SHARDS

    def build(self, out: Path) -> Facts:
        return self._write(out, ("bin_id", "rank"), shard=self.key, wave=wave_of(self.key))


class PreconditionerSample(_Documents):
    """A sample of what is usual in the corpus.

    One row for each document in one part of a uniform sample of the corpus. Its text is in `documents.jsonl`.
    """

    name = "preconditioner_sample"
    asset = "working_set"
    tables = {"preconditioner_sample": schemas.PRECONDITIONER_SAMPLE}
    partitions = PARTS
    only_if = STUDY.attribution.preconditioner

    def build(self, out: Path) -> Facts:
        return self._write(out, ("rank",), part=self.key)
