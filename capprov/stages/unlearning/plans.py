"""The stages that expand the study into runs and store their forget and retain sets."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.files.database import connect
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Check, CheckResult, Facts, Stage
from capprov.messages.progress import progress
from capprov.schemas import write_table
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.schemas.unlearning import PLAN, SETS, TEXTS, TEXTS_FILE
from capprov.stages.unlearning.inputs import followup_experiments, guides, outcome_rows, section, topic_marginals
from capprov.store.recipes import Recipe
from capprov.study import Study
from capprov.study.unlearning import parse_region
from capprov.unlearning.outcomes import topic_damage
from capprov.unlearning.plan import Guide, PlannedRun, leading, plan_runs
from capprov.unlearning.selection import Pool

_SOURCES = ("document_scores", "bin_matrices", "working_set", "dedup_manifest")


def _sets_are_sound(table: str) -> Check:
    def test(pipeline: Pipeline) -> CheckResult:
        views = {"sets": pipeline.table_files(table), "manifest": pipeline.table_files("dedup_manifest")}
        with connect(views) as db:
            twice = db.sql("SELECT doc_id, run FROM sets GROUP BY ALL HAVING count(*) > 1 LIMIT 1").fetchall()
            unknown = db.sql("SELECT doc_id, run FROM sets ANTI JOIN manifest USING (doc_id) LIMIT 1").fetchall()
        if twice:
            return CheckResult(False, "The document {!r} is in the sets of {} twice.".format(*twice[0]))
        if unknown:
            return CheckResult(False, "The document {!r} of {} is not in the dedup manifest.".format(*unknown[0]))
        return CheckResult(True, "Forget and retain sets are disjoint, and every document is in the dedup manifest.")

    return Check("sets_are_sound", "Forget and retain sets are disjoint and come from the dedup manifest.", test)


class _Plan(Stage):
    sets_table: ClassVar[str]

    def experiments(self, study: Study) -> list[str]:
        raise NotImplementedError

    def ranked_topics(self, pipeline: Pipeline, guide: str) -> list[str]:
        return leading(topic_marginals(pipeline, guide))

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        settings = section(pipeline.study)
        unused = {"experiments", "guides", "min_docs", "probes", "held_out", "guard", "trainer", "rank_topics_by"}
        return {
            "settings": settings.model_dump(exclude=unused),
            "experiments": sorted(self.experiments(pipeline.study)),
            "guides": {guide: self.ranked_topics(pipeline, guide) for guide in guides(pipeline.study)},
            "regions": _regions(pipeline),
            "max_tokens": settings.trainer.max_tokens,
            "taxonomy": pipeline.study.taxonomy,
            "scores": pipeline.output("document_scores"),
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        settings, topics = section(pipeline.study), pipeline.study.taxonomy.topics
        documents, scores = _scored_documents(pipeline)
        pool = Pool(documents, settings.trainer.max_tokens)
        named = {guide: [topics.slugs[topics.index(t)] for t in order] for guide, order in settings.topic_order.items()}
        chosen = [Guide(name, scores[name], named.get(name) or self.ranked_topics(pipeline, name)) for name in scores]
        runs = plan_runs(pool, settings, self.experiments(pipeline.study), _regions(pipeline), chosen)
        text_digests = _copy_texts(pipeline, pool, runs, out / TEXTS_FILE)
        rows = []
        with pq.ParquetWriter(out / f"{self.sets_table}.parquet", SETS, compression="zstd") as writer:
            for planned in runs:
                sets = _sets(pool, planned)
                writer.write_table(sets)
                rows.append(
                    {
                        **vars(planned),
                        "run": planned.key,
                        "forget_docs": len(planned.forget),
                        "forget_tokens": int(pool.lengths[planned.forget].sum()),
                        "retain_docs": len(planned.retain),
                        "digest": _digest(sets, text_digests),
                    }
                )
        write_table(out / f"{self.name}.parquet", rows, PLAN)
        return {"runs": len(rows), "documents": len(text_digests)}


class UnlearningPlan(_Plan):
    """One row for each unlearning run: an experiment, a target, a condition and a seed, with the sizes of its sets."""

    name = "unlearning_plan"
    sets_table = "unlearning_sets"
    deps = _SOURCES
    tables = {name: PLAN, sets_table: SETS}
    checks = (_sets_are_sound(sets_table),)

    def enabled(self, study: Study) -> bool:
        return study.unlearning is not None

    def experiments(self, study: Study) -> list[str]:
        return list({"null_control", *section(study).experiments} - set(followup_experiments(study)))


class FollowupPlan(_Plan):
    """One row for each unlearning run whose topics are those that did the most damage when forgotten singly."""

    name = "followup_plan"
    sets_table = "followup_sets"
    deps = ("unlearning_runs", "unlearning_baseline", *_SOURCES)
    tables = {name: PLAN, sets_table: SETS}
    checks = (_sets_are_sound(sets_table),)

    def enabled(self, study: Study) -> bool:
        return bool(followup_experiments(study))

    def experiments(self, study: Study) -> list[str]:
        return followup_experiments(study)

    def ranked_topics(self, pipeline: Pipeline, guide: str) -> list[str]:
        """Attribution breaks ties, and orders the topics that have no outcome, which come last."""
        damage = topic_damage(pipeline.cached("first round", lambda: outcome_rows(pipeline, "unlearning_plan")), guide)
        return leading({topic: damage.get(topic, -np.inf) for topic in super().ranked_topics(pipeline, guide)})


def _regions(pipeline: Pipeline) -> list[tuple[str, str | None]]:
    """The topics and bins that are forgotten singly."""
    settings, taxonomy = section(pipeline.study), pipeline.study.taxonomy
    regions = [parse_region(text, taxonomy) for text in settings.topics]
    if settings.top_topics:
        for name in pipeline.study.benchmarks:
            regions += [(topic, None) for topic in leading(topic_marginals(pipeline, name))[: settings.top_topics]]
    return regions or [(topic, None) for topic in topic_marginals(pipeline, guides(pipeline.study)[0])]


def _scored_documents(pipeline: Pipeline) -> tuple[pa.Table, dict[str, np.ndarray]]:
    """The documents by id, and each guide's scores in that order."""
    names = guides(pipeline.study)
    with connect({"scores": pipeline.table_files("document_scores")}) as db:

        def read(columns: str, benchmark: str) -> pa.Table:
            query = f"SELECT {columns} FROM scores WHERE benchmark = ? ORDER BY doc_id"
            return db.sql(query, params=[benchmark]).to_arrow_table()

        scores = {name: read("score", name)["score"].to_numpy() for name in names}
        return read("doc_id, topic, format, token_count", names[0]), scores


def _sets(pool: Pool, planned: PlannedRun) -> pa.Table:
    """Each set in the order of its ids, so that only its members decide the result."""
    members = pool.documents.take(np.concatenate([np.sort(planned.forget), np.sort(planned.retain)]))
    roles = ["forget"] * len(planned.forget) + ["retain"] * len(planned.retain)
    return pa.table([[planned.key] * len(roles), roles, members["doc_id"], members["topic"]], schema=SETS)


def _digest(sets: pa.Table, text_digests: dict[str, str]) -> str:
    roles, ids, topics = (sets[name].to_pylist() for name in ("role", "doc_id", "topic"))
    return hashlib.sha256(orjson.dumps([roles, ids, topics, [text_digests[doc_id] for doc_id in ids]])).hexdigest()[:32]


def _copy_texts(pipeline: Pipeline, pool: Pool, runs: Sequence[PlannedRun], path: Path) -> dict[str, str]:
    """Gathers the texts that any run needs, so that no run has to read the working set. Returns their digests."""
    from capprov.stages.attribution import scored_shards

    used = np.zeros(len(pool.documents), bool)
    for planned in runs:
        used[planned.forget] = used[planned.retain] = True
    wanted = pc.filter(pool.documents["doc_id"], used).combine_chunks()
    digests, shards = dict[str, str](), scored_shards(pipeline)
    with (
        pq.ParquetWriter(path, TEXTS, compression="zstd") as writer,
        progress("Gathering forget and retain sets", len(shards), "shards") as advance,
    ):
        for key in shards:
            shard = pipeline.output("working_set", key)
            keep = pc.is_in(shard.table("working_set", ["doc_id"])["doc_id"], wanted).to_pylist()
            texts = _read_texts(shard.file(DOCUMENTS_FILE), keep)
            writer.write_table(pa.table([list(texts), list(texts.values())], schema=TEXTS))
            digests |= {doc_id: hashlib.sha256(text.encode()).hexdigest() for doc_id, text in texts.items()}
            advance(1)
    return digests


def _read_texts(path: Path, keep: Collection[bool]) -> dict[str, str]:
    with path.open("rb") as lines:
        documents = [orjson.loads(line) for line, kept in zip(lines, keep, strict=True) if kept]
    return {document["id"]: document["text"] for document in documents}
