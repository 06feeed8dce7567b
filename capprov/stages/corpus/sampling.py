"""The stages that draw the working set and the preconditioner sample."""

import json
import math
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus import sampling
from capprov.corpus.sampling import bin_quotas
from capprov.corpus.statistics import count_bins
from capprov.graph import STUDY, CheckResult, Facts, Input, Partitions, Reader, Setting, Stage, check, stands_for
from capprov.messages import CapprovError, progress
from capprov.schemas import corpus as schemas
from capprov.stages.corpus.checks import stray_id
from capprov.stages.corpus.dedup import CORPUS_PARTS, DedupManifest, number_and_count
from capprov.stages.corpus.enrichment import CorpusManifest
from capprov.stages.corpus.sources import SourceShards, source_batches
from capprov.store import Recipe, fingerprint, table_files
from capprov.study import Study
from capprov.study.corpus import SampleSettings

_MOST_PLANNED_WAVES = 100
_CANDIDATES_FILE = "candidates.parquet"


class DrawCandidates(Stage):
    """The documents that may be sampled.

    What would be drawn from one part of the corpus alone. The sample is among the candidates of all parts.
    """

    name = "draw_candidates"
    interim = True
    partitions = CORPUS_PARTS

    corpus = Input(CorpusManifest)
    taxonomy = Setting(STUDY.taxonomy, through=corpus)
    sample = Setting(STUDY.sample)
    preconditioner = Setting(STUDY.attribution.preconditioner)

    @stands_for(sample, preconditioner)
    def _draw(self) -> Recipe:
        draw = self.sample.model_dump(exclude={"until_reliability", "wave_size"})
        return {"part": self.key, "sample": draw, "uniform": self.preconditioner.docs if self.preconditioner else 0}

    def build(self, out: Path) -> Facts:
        (number, count), corpus, settings = number_and_count(self.key), self.corpus.output, self.sample
        manifests = [corpus.file(name) for name in table_files(corpus.names, "corpus_manifest")[number::count]]
        eligible = [0] * self.taxonomy.size
        if settings.proportional_docs:  # the only quotas that depend on the other parts
            counts = count_bins(corpus.table_files("corpus_manifest"), self.taxonomy.size, settings.min_tokens)
            eligible = counts.eligible.tolist()
        documents = sum(pq.read_metadata(path).num_rows for path in manifests)
        with progress(f"Sampling part {self.key}", documents, "documents") as advance:
            quotas = bin_quotas(settings, eligible)
            drawn, uniform = sampling.draw_samples(manifests, settings, quotas, self._draw["uniform"], advance)
        both = uniform["doc_id"].combine_chunks()
        candidates = pa.concat_tables([uniform, drawn.filter(pc.invert(pc.is_in(drawn["doc_id"], both)))])
        pq.write_table(candidates.drop_columns("rank"), out / _CANDIDATES_FILE, 2**17, compression="zstd")
        return {"documents": documents, "candidates": len(candidates)}


class WorkingSetManifest(Stage):
    """Which documents are drawn for scoring.

    One row for each shard of the working set: one topic in one wave. `sampling_plan` lists the drawn documents.
    """

    name = "working_set_manifest"
    tables = schemas.WORKING_SET_MANIFEST

    corpus = Input(CorpusManifest)
    candidates = Input(DrawCandidates)
    listing = Input(SourceShards, through=corpus)
    firsts = Input(DedupManifest, through=corpus)
    taxonomy = Setting(STUDY.taxonomy, through=corpus)
    sample = Setting(STUDY.sample)
    preconditioner = Setting(STUDY.attribution.preconditioner)

    @stands_for(sample, candidates)
    def _draw(self) -> Recipe:
        return {"sample": self.sample.model_copy(update={"until_reliability": None})}

    @stands_for(preconditioner)
    def uniform_sample(self) -> Recipe:
        settings = self.preconditioner
        return {"preconditioner": settings and [settings.docs, settings.docs_per_partition]}

    def build(self, out: Path) -> Facts:
        settings, taxonomy, preconditioner = self.sample, self.taxonomy, self.preconditioner
        manifests = self.corpus.table_files("corpus_manifest")
        counts = count_bins(manifests, taxonomy.size, settings.min_tokens)
        if not counts.eligible.any():
            raise CapprovError(
                f"sample.min_tokens: no labelled document has {settings.min_tokens} tokens or more; "
                f"their mean is {counts.tokens.sum() / counts.documents.sum():.0f}. Lower it."
            )
        quotas = bin_quotas(settings, counts.eligible.tolist())
        parts_drawn = self.candidates.outputs
        with progress("Sampling", sum(part.facts["candidates"] for part in parts_drawn), "candidates") as advance:
            candidates = [part.file(_CANDIDATES_FILE) for part in parts_drawn]
            uniform_docs = preconditioner.docs if preconditioner else 0
            drawn, uniform = sampling.draw_samples(candidates, settings, quotas, uniform_docs, advance)
        short = sampling.underfilled_bins(drawn, quotas, taxonomy)
        facts = {
            "documents": len(drawn),
            "tokens": pc.sum(drawn["token_count"]).as_py(),
            "filled_bins": len(drawn["bin_id"].unique()),
            "underfilled_bins": len(short),
            "below_token_floor": int(counts.documents.sum() - counts.eligible.sum()),
            "preconditioner_documents": len(uniform),
        }
        shards = sampling.make_shards(drawn, taxonomy, settings.wave_size)
        parts = sampling.make_parts(uniform, preconditioner.docs_per_partition) if preconditioner else []
        del drawn  # the shards hold a copy, and writing the plan makes another
        shard_rows = [_shard_row(shard, settings.wave_size) for shard in shards]
        part_rows = [{"part": part.key, "doc_count": len(part.documents), "digest": part.digest} for part in parts]
        self.write_tables(out, shards=shard_rows, preconditioner_parts=part_rows, underfilled_bins=short)
        self._write_plan([*shards, *parts], out)
        return facts | {"shards": len(shards), "waves": shard_rows[-1]["wave"] + 1}

    def _write_plan(self, partitions: list[sampling.Partition], out: Path) -> None:
        """One file for each batch that holds a drawn document, and digests that let each reader skip unchanged work."""
        batches = source_batches(self.listing)
        keys, names = list(batches), pa.array([file.name for files in batches.values() for file in files])
        batch_numbers = pa.array([number for number, files in enumerate(batches.values()) for _ in files])
        drawn = pa.concat_tables(partition.documents.cast(schemas.SAMPLING_PLAN) for partition in partitions)
        columns = schemas.SAMPLING_PLAN.names
        digests = {
            "partitions": {p.key: sampling.digest_columns(p.documents, columns) for p in partitions},
            "batches": {},
        }
        (out / "sampling_plan").mkdir()
        numbers = batch_numbers.take(pc.index_in(drawn["source_file"], names)).to_numpy()
        for number, rows in sampling.split_by(drawn, numbers):
            pq.write_table(rows, out / "sampling_plan" / f"{keys[number]}.parquet", compression="zstd")
            digests["batches"][keys[number]] = sampling.digest_columns(rows, columns)
        (out / "digests.json").write_text(json.dumps(digests))

    @check("Every sampled document is in the dedup manifest.")
    def sample_is_deduplicated(self) -> CheckResult:
        stray = stray_id(self.store, self.own.table_files("sampling_plan"), self.firsts.table_files("dedup_manifest"))
        if stray is not None:
            return CheckResult(False, f"{stray!r} was sampled, but is not a first copy in the dedup manifest")
        return CheckResult(True, "every sampled document is a first copy in the dedup manifest")


def _shard_row(shard: sampling.Partition, wave_size: int) -> dict[str, Any]:
    first = shard.documents.slice(0, 1).to_pylist()[0]
    row = {"shard": shard.key, "topic": first["topic"], "wave": first["rank"] // wave_size}
    return row | {"doc_count": len(shard.documents), "digest": shard.digest}


def wave_of(key: str) -> int:
    """Of a shard's key, or a wave's."""
    return int(key.rpartition("w")[2])


def plan_digests(manifest: Reader) -> dict[str, dict[str, str]]:
    """Of the plan's rows, places included, under `partitions` and under `batches`."""
    return manifest.cached("digests", lambda: json.loads(manifest.output.file("digests.json").read_text()))


def _digests(manifest: Reader, table: str) -> dict[str, str]:
    """By partition key, which is the first column of `shards` and of `preconditioner_parts`."""
    key = manifest.stage.schema(table).names[0]
    return manifest.cached(table, lambda: {row[key]: row["digest"] for row in manifest.rows(table)})


def content_digest(manifest: Reader, key: str) -> str:
    """Of a shard's or a part's ids and texts, and a shard's bins, ranks and token counts. Not of where they lie."""
    if digest := _digests(manifest, "shards").get(key) or _digests(manifest, "preconditioner_parts").get(key):
        return digest
    raise CapprovError(f"the study's current sample has no partition {key!r}")


def uniform_sample_digest(manifest: Reader) -> str:
    """Of the whole preconditioner sample, so that how it is split into jobs rescores nothing."""
    wanted = {"columns": ["doc_id", "text_hash"], "filters": [("sample", "=", "preconditioner")], "partitioning": None}
    rows = pa.concat_tables(pq.read_table(path, **wanted) for path in manifest.table_files("sampling_plan"))
    return fingerprint(rows.sort_by("doc_id").to_pydict())


def most_waves(sample: SampleSettings) -> int:
    by_tokens = sample.tokens_per_bin and math.ceil(sample.tokens_per_bin / max(sample.min_tokens, 1))
    return math.ceil((by_tokens or sample.proportional_docs or sample.docs_per_bin) / sample.wave_size)


def _planned_shards(study: Study) -> list[str]:
    """Each topic in each wave. Where only the draw can tell the number of waves, each topic with all of its waves."""
    sample, topics = study.sample, list(enumerate(study.taxonomy.topics.labels))
    waves = range(most_waves(sample))
    if sample.tokens_per_bin or sample.proportional_docs or len(waves) > _MOST_PLANNED_WAVES:
        return [sampling.shard_key(topic.slug, place, 0).rpartition("-")[0] for place, topic in topics]
    return [sampling.shard_key(topic.slug, place, wave) for wave in waves for place, topic in topics]


SHARDS = Partitions("shards", lambda own: list(_digests(own, "shards")), WorkingSetManifest, _planned_shards)
PARTS = Partitions("preconditioner_parts", lambda own: list(_digests(own, "preconditioner_parts")), WorkingSetManifest)
