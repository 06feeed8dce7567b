"""The stages that draw the working set and the preconditioner sample."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus import sampling
from capprov.corpus.sampling import PART_CONTENT, SHARD_CONTENT, bin_quotas, digest_columns
from capprov.corpus.statistics import count_bins
from capprov.corpus.writing import split_by
from capprov.graph import STUDY, CheckResult, Facts, Input, Partitions, Reader, Setting, Stage, check, stands_for
from capprov.messages import CapprovError, progress
from capprov.schemas import corpus as schemas
from capprov.stages.corpus.dedup import CORPUS_PARTS, DedupManifest, number_and_count, stray_id
from capprov.stages.corpus.enrichment import CorpusManifest
from capprov.stages.corpus.sources import SourceShards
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
        parts = sampling.make_parts(uniform, preconditioner.docs_per_partition) if preconditioner else {}
        del drawn  # the shards hold a copy, and writing the plan makes another
        shard_rows = [
            {"shard": key, "topic": rows["topic"][0].as_py(), "wave": wave_of(key), **_summary(rows, SHARD_CONTENT)}
            for key, rows in shards.items()
        ]
        part_rows = [{"part": key, **_summary(rows, PART_CONTENT)} for key, rows in parts.items()]
        self.write_tables(out, shards=shard_rows, preconditioner_parts=part_rows, underfilled_bins=short)
        self._write_plan(shards | parts, out)
        return facts | {"shards": len(shards), "waves": shard_rows[-1]["wave"] + 1}

    def _write_plan(self, partitions: dict[str, pa.Table], out: Path) -> None:
        """Writes a file for each batch that holds a drawn document, and hashes by which readers skip unchanged work."""
        plan, files = pa.concat_tables(partitions.values()), self.listing.table("source_shards")
        digests = {"partitions": {key: digest_columns(rows) for key, rows in partitions.items()}, "batches": {}}
        (out / "sampling_plan").mkdir()
        for key, rows in split_by(plan, files["batch"].take(pc.index_in(plan["source_file"], files["source_file"]))):
            pq.write_table(rows, out / "sampling_plan" / f"{key}.parquet", compression="zstd")
            digests["batches"][key] = digest_columns(rows)
        (out / "digests.json").write_text(json.dumps(digests))

    @check("Every sampled document is in the dedup manifest.")
    def sample_is_deduplicated(self) -> CheckResult:
        if stray := stray_id(self.store, self.own.table_files("sampling_plan"), self.firsts):
            return CheckResult(False, f"{stray!r} was sampled, but is not a first copy in the dedup manifest")
        return CheckResult(True, "every sampled document is a first copy in the dedup manifest")


def _summary(rows: pa.Table, content: Sequence[str]) -> Facts:
    return {"doc_count": len(rows), "digest": digest_columns(rows, content)}


def wave_of(key: str) -> int:
    """The number of the wave in a key such as `health-w002` or `w002`."""
    return int(key.rpartition("w")[2])


def plan_digests(manifest: Reader) -> dict[str, dict[str, str]]:
    """Hashes of the sampling plan's whole rows: by shard or part under `partitions`, and by batch under `batches`."""
    return manifest.cached("digests", lambda: json.loads(manifest.output.file("digests.json").read_text()))


def _digests(manifest: Reader, table: str) -> dict[str, str]:
    """The column `digest` of the table `shards` or `preconditioner_parts`, by partition key."""
    key = manifest.stage.schema(table).names[0]
    return manifest.cached(table, lambda: {row[key]: row["digest"] for row in manifest.rows(table)})


def content_digest(manifest: Reader, key: str) -> str:
    """A hash of the documents in a shard or a preconditioner part. It ignores which files they came from."""
    if digest := _digests(manifest, "shards").get(key) or _digests(manifest, "preconditioner_parts").get(key):
        return digest
    raise CapprovError(f"the study's current sample has no partition {key!r}")


def uniform_sample_digest(manifest: Reader) -> str:
    """A hash of the whole preconditioner sample, so that splitting it into other parts rescores nothing."""
    wanted = {"columns": ["doc_id", "text_hash"], "filters": [("sample", "=", "preconditioner")], "partitioning": None}
    rows = pa.concat_tables(pq.read_table(path, **wanted) for path in manifest.table_files("sampling_plan"))
    return fingerprint(rows.sort_by("doc_id").to_pydict())


def most_waves(sample: SampleSettings) -> int:
    """How many waves the sample can have at most, whatever the corpus holds."""
    by_tokens = sample.tokens_per_bin and math.ceil(sample.tokens_per_bin / max(sample.min_tokens, 1))
    return math.ceil((by_tokens or sample.proportional_docs or sample.docs_per_bin) / sample.wave_size)


def _planned_shards(study: Study) -> list[str]:
    """Lists shard keys for the UI before the sample is drawn, or only topics if the waves are unknown or too many."""
    sample, topics = study.sample, list(enumerate(study.taxonomy.topics.labels))
    waves = range(most_waves(sample))
    if sample.tokens_per_bin or sample.proportional_docs or len(waves) > _MOST_PLANNED_WAVES:
        return [sampling.shard_key(topic.slug, place, 0).rpartition("-")[0] for place, topic in topics]
    return [sampling.shard_key(topic.slug, place, wave) for wave in waves for place, topic in topics]


SHARDS = Partitions("shards", lambda own: list(_digests(own, "shards")), WorkingSetManifest, _planned_shards)
PARTS = Partitions("preconditioner_parts", lambda own: list(_digests(own, "preconditioner_parts")), WorkingSetManifest)
