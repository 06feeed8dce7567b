"""The stage that expands the study into runs and stores their forget and retain sets."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.files.database import connect
from capprov.files.tokenized import own_ids, own_labels
from capprov.graph import STUDY, CheckResult, Facts, Input, Recipe, Setting, Stage, Uses, check, stands_for, when_on
from capprov.messages import tracked
from capprov.schemas.corpus import DOCUMENTS_FILE, stored_documents
from capprov.schemas.unlearning import PLAN, SETS, TEXTS, TEXTS_FILE
from capprov.stages.analysis.matrices import BinMatrices, topic_marginals
from capprov.stages.attribution.documents import DocumentScores, ScoredShards
from capprov.stages.corpus.dedup import DedupManifest
from capprov.study.unlearning import parse_region
from capprov.unlearning.plan import Guide, PlannedRun, Pool, leading, plan_runs


def sets_table(plan: type[Stage]) -> str:
    """The name of the table in which a planning stage lists the documents of its runs."""
    return list(plan.tables)[1]


class UnlearningPlan(Stage):
    """What each unlearning run is to forget.

    One row for each unlearning run: its experiment, the region that it forgets, how its documents are chosen there,
    and its seed. The table `unlearning_sets` lists the documents that each run forgets and those that it retains.
    """

    name = "unlearning_plan"
    tables = {name: PLAN, "unlearning_sets": SETS}
    only_if = STUDY.unlearning

    scores = Input(DocumentScores)
    scored = Uses(ScoredShards, through=scores)
    firsts = Input(DedupManifest, through=scores)
    maps = Input(BinMatrices)
    settings = Setting(when_on(STUDY.unlearning))
    guides = Setting(STUDY.unlearning_guides)
    benchmarks = Setting(STUDY.benchmarks)
    taxonomy = Setting(STUDY.taxonomy)

    @stands_for(maps, settings, guides, benchmarks)
    def _choices(self) -> Recipe:
        unused = {"experiments", "guides", "min_docs", "probes", "held_out", "guard", "trainer", "rank_topics_by"}
        controls = {"earlier_controls": self._earlier_controls} if self.settings.null_control == "other_topics" else {}
        return controls | {
            "settings": self.settings.model_dump(exclude={*unused, "null_control"}),
            "experiments": sorted(self._experiments()),
            "guides": {guide: self._ranked_topics(guide) for guide in self.guides},
            "regions": self._regions(),
            "max_tokens": self.settings.trainer.max_tokens,
        }

    def build(self, out: Path) -> Facts:
        settings, topics = self.settings, self.taxonomy.topics
        documents, scores = self._scored_documents()
        pool = Pool(documents, settings.trainer.max_tokens)
        named = {guide: [topics.slugs[topics.index(t)] for t in order] for guide, order in settings.topic_order.items()}
        chosen = [Guide(name, scores[name], named.get(name) or self._ranked_topics(name)) for name in scores]
        runs = plan_runs(pool, settings, self._experiments(), self._regions(), chosen, self._earlier_controls)
        text_digests, rows = self._copy_texts(pool, runs, out / TEXTS_FILE), []
        with pq.ParquetWriter(out / f"{sets_table(type(self))}.parquet", SETS, compression="zstd") as writer:
            for planned in runs:
                writer.write_table(sets := _sets(pool, planned))
                sizes = {"forget_docs": len(planned.forget), "retain_docs": len(planned.retain)}
                sizes["forget_tokens"] = int(pool.lengths[planned.forget].sum())
                rows.append({**vars(planned), **sizes, "run": planned.key, "digest": _digest(sets, text_digests)})
        self.write_tables(out, **{self.name: rows})
        return {"runs": len(rows), "documents": len(text_digests)}

    @check("Forget and retain sets are disjoint and come from the dedup manifest.")
    def sets_are_sound(self) -> CheckResult:
        sets = self.own.table_files(sets_table(type(self)))
        with connect({"sets": sets, "manifest": self.firsts.table_files("dedup_manifest")}) as db:
            twice = db.sql("SELECT doc_id, run FROM sets GROUP BY ALL HAVING count(*) > 1 LIMIT 1").fetchall()
            unknown = db.sql("SELECT doc_id, run FROM sets ANTI JOIN manifest USING (doc_id) LIMIT 1").fetchall()
        if twice:
            return CheckResult(False, "The document {!r} is in the sets of {} twice.".format(*twice[0]))
        if unknown:
            return CheckResult(False, "The document {!r} of {} is not in the dedup manifest.".format(*unknown[0]))
        return CheckResult(True, "Forget and retain sets are disjoint, and every document is in the dedup manifest.")

    def _experiments(self) -> list[str]:
        return list({"null_control", *self.settings.experiments} - set(self.settings.followup_experiments))

    @property
    def _earlier_controls(self) -> list[list[str]]:
        """The topics of each null control that an earlier plan already has, so that this one need not repeat it."""
        return []

    def _ranked_topics(self, guide: str) -> list[str]:
        return leading(topic_marginals(self.maps, guide))

    def _regions(self) -> list[tuple[str, str | None]]:
        """The (topic, format) of each region that gets a run of its own. The format is None for a whole topic."""
        regions = [parse_region(text, self.taxonomy) for text in self.settings.topics]
        if count := self.settings.top_topics:
            for name in self.benchmarks:
                regions += [(topic, None) for topic in leading(topic_marginals(self.maps, name))[:count]]
        return regions or [(topic, None) for topic in topic_marginals(self.maps, self.guides[0])]

    def _scored_documents(self) -> tuple[pa.Table, dict[str, np.ndarray]]:
        """The scored documents in the order of their ids, and each guiding benchmark's scores in that order."""
        with connect({"scores": self.scores.table_files("document_scores")}) as db:

            def read(columns: str, benchmark: str) -> pa.Table:
                query = f"SELECT {columns} FROM scores WHERE benchmark = ? ORDER BY doc_id"
                return db.sql(query, params=[benchmark]).to_arrow_table()

            scores = {name: read("score", name)["score"].to_numpy() for name in self.guides}
            return read("doc_id, topic, format, token_count", self.guides[0]), scores

    def _copy_texts(self, pool: Pool, runs: Sequence[PlannedRun], path: Path) -> dict[str, str]:
        """Gathers the texts that any run needs, so that no run has to read the working set. Returns their digests."""
        used = np.zeros(len(pool.documents), bool)
        for planned in runs:
            used[planned.forget] = used[planned.retain] = True
        wanted, digests = pc.filter(pool.documents["doc_id"], used).combine_chunks(), dict[str, str]()
        with pq.ParquetWriter(path, TEXTS, compression="zstd") as writer:
            for shard in tracked("Gathering forget and retain sets", self.scored.texts, "shards"):
                rows = set(np.flatnonzero(pc.is_in(shard.table("working_set")["doc_id"], wanted)).tolist())
                texts = {one["id"]: one["text"] for one in stored_documents(shard.file(DOCUMENTS_FILE), rows)}
                tokens, labels = (list(map(own, texts.values())) for own in (own_ids, own_labels))
                writer.write_table(pa.table([list(texts), list(texts.values()), tokens, labels], schema=TEXTS))
                for (doc_id, text), ids, own in zip(texts.items(), tokens, labels, strict=True):
                    read = text.encode() if ids is None else orjson.dumps([ids, own] if own else ids)
                    digests[doc_id] = hashlib.sha256(read).hexdigest()
        return digests


def _sets(pool: Pool, planned: PlannedRun) -> pa.Table:
    """A run's rows of the table of sets. They are sorted by id, so the order of a draw changes no result."""
    members = pool.documents.take(np.concatenate([np.sort(planned.forget), np.sort(planned.retain)]))
    roles = ["forget"] * len(planned.forget) + ["retain"] * len(planned.retain)
    return pa.table([[planned.key] * len(roles), roles, members["doc_id"], members["topic"]], schema=SETS)


def _digest(sets: pa.Table, text_digests: dict[str, str]) -> str:
    roles, ids, topics = (sets[name].to_pylist() for name in ("role", "doc_id", "topic"))
    return hashlib.sha256(orjson.dumps([roles, ids, topics, [text_digests[doc_id] for doc_id in ids]])).hexdigest()[:32]
