"""Keeps or drops a target's top documents, and writes the corpus's other records as they are."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePosixPath

import duckdb
import pyarrow as pa

from capprov.exports.destinations import require_apart_from_inputs, require_new_folder
from capprov.exports.records import CleanRecords
from capprov.files.database import connect, parquet_paths
from capprov.files.records import file_kind
from capprov.files.records.json_lines import as_line
from capprov.files.records.streams import without_compression
from capprov.files.writing import published, table_file
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, console, suggest
from capprov.messages.secrets import masked
from capprov.report.wording import unread_text
from capprov.schemas.requests import SELECTED
from capprov.stages.corpus.words import WordScores

LEFT_OUT_FILE = "left_out.csv"
_ENOUGH_SCORED = 0.9
_ROWS_AT_ONCE = 2**20
# A text is ranked once, and its first row in the corpus stands for it.
_RANK = """
CREATE TABLE ranked AS
SELECT text_hash, max(score) AS score, arg_min(doc_id, (source_file::VARCHAR, source_row)) AS first_id,
       row_number() OVER (ORDER BY max(score) DESC, text_hash) AS place
FROM scores JOIN firsts USING (doc_id)
WHERE benchmark = $target AND doc_id NOT IN (SELECT doc_id FROM holding)
GROUP BY text_hash
"""
# The documents of a packed record go together. A second text under an id has no score, so nothing speaks for it.
_FATES = """
SELECT *, CASE
    WHEN bool_or(holds_item) OVER record THEN 'test_item'
    WHEN bool_or(has_id_of_another) OVER record THEN 'same_id'
    WHEN $keeps AND NOT bool_or(is_top AND is_first) OVER record
        THEN CASE WHEN is_top THEN 'copy' WHEN score IS NULL THEN 'unscored' ELSE 'not_top' END
    WHEN NOT $keeps AND bool_or(is_top) OVER record
        THEN CASE WHEN NOT is_top THEN 'packed' WHEN is_first THEN 'top' ELSE 'copy' END
    END AS reason
FROM (
    SELECT own.doc_id, place, score, topic, format, bin_id, own.source_file::VARCHAR AS source_file, own.source_row,
        coalesce(place <= $count, false) AS is_top,
        own.doc_id = first_id AND own.source_file = firsts.source_file AND own.source_row = firsts.source_row
            AS is_first,
        own.text_hash = firsts.text_hash AND own.doc_id IN (SELECT doc_id FROM holding) AS holds_item,
        own.text_hash <> firsts.text_hash AND score IS NULL AS has_id_of_another
    FROM scanned own
    LEFT JOIN ranked ON own.text_hash = ranked.text_hash
    LEFT JOIN firsts ON own.doc_id = firsts.doc_id
    LEFT JOIN labels ON own.doc_id = labels.doc_id AND own.text_hash = labels.text_hash
)
WINDOW record AS (PARTITION BY source_file, source_row)
ORDER BY source_file, source_row
"""
# The ranking by words has no row for a document that holds a test item.
_HOLDING = "CREATE VIEW IF NOT EXISTS holding AS SELECT doc_id FROM firsts ANTI JOIN scores USING (doc_id)"


@dataclass(frozen=True)
class Selection:
    ranked_by: str
    """`gradients` or `words`."""
    written: int
    left_out: dict[str, int]
    """Documents, by the reason that the table gives."""
    table: Path


def select_records(pipeline: Pipeline, target: str, keep: object, drop: object, out: Path) -> Selection:
    """`keep` or `drop` is a count of distinct texts, or a share of them such as `5%`."""
    if target not in (names := pipeline.study.query_sets):
        raise CapprovError(f"this study has no benchmark or probe {target!r}. {suggest(target, names)}")
    if names[target].variant_of:
        raise CapprovError(f"{target} only repeats {names[target].variant_of} in another form. Choose that.")
    if (keep is None) == (drop is None):
        raise CapprovError("give either how many to keep, or how many to drop")
    count_of, folder = _amount("keep" if drop is None else "drop", keep if drop is None else drop), out.absolute()
    require_apart_from_inputs(pipeline, [folder, folder / "records.jsonl"])
    require_new_folder(out, "records")
    ranked_by, views = _scores(pipeline, target)
    records = CleanRecords(pipeline)
    views |= {"firsts": pipeline.table_files("dedup_manifest"), "labels": pipeline.table_files("corpus_manifest")}
    with connect(views, pipeline.store.root) as db, published(folder) as draft:
        db.execute(_HOLDING)
        [(ranked,)] = db.execute(_RANK, {"target": target}).fetchall()
        if (count := count_of(ranked)) > ranked - (keep is None):
            wish = "drop" if keep is None else "keep"
            raise CapprovError(f"cannot {wish} {count:,}: there are only {ranked:,} distinct documents with a rank")
        if ranked_by == "gradients" and names[target].behaviour:
            [(most,)] = db.execute("SELECT max(token_count) FROM scores").fetchall()
            if unread := unread_text(most, pipeline.study.attribution.max_tokens):
                console.print(f"warning: {unread}")
        draft.mkdir()
        with table_file(draft / LEFT_OUT_FILE, SELECTED) as write_rows:
            writer = _Writer(records, draft, write_rows)
            for key in pipeline.keys("id_scan"):
                for fates in _fates(db, pipeline.output("id_scan", key).table_files("id_scan"), count, drop is None):
                    writer.add(key, fates)
    records.report(folder.name)
    _warn_of_unread(pipeline)
    return Selection(ranked_by, writer.written, dict(writer.reasons), folder / LEFT_OUT_FILE)


def _amount(name: str, given: object) -> Callable[[int], int]:
    """How many that is, of a number of documents."""
    text = f"{given:%}" if isinstance(given, float) and given < 1 else str(given).strip()
    if (share := re.fullmatch(r"(\d*\.?\d+) ?%", text)) and 0 < float(share[1]) <= 100:
        return lambda documents: max(round(documents * float(share[1]) / 100), 1)
    if re.fullmatch(r"[1-9](\d{0,17}|\d{0,2}([,_]\d{3}){1,5})", text):
        return lambda _: int(re.sub("[,_]", "", text))
    raise CapprovError(f"{name}: give a count above 0, or a share such as 5%, and not {given!r}")


def _scores(pipeline: Pipeline, target: str) -> tuple[str, dict[str, list[Path]]]:
    """What the documents are ranked by, and the files of their `scores` and of those `holding` a test item."""
    study, why = pipeline.study, "The study has no model"
    if study.model and (target in study.benchmarks or study.attribution.keep_index):
        scored = pipeline.output("document_scores").facts["documents"]
        documents = pipeline.output("dedup_manifest").receipt["rows"]["dedup_manifest"]
        why = f"{scored:,} of the {documents:,} documents have gradients"
        if scored >= _ENOUGH_SCORED * documents:
            if scored < documents:
                console.print(f"{why}. The others are never among the top.")
            pipeline.build("contamination")
            files = pipeline.table_files("document_scores" if target in study.benchmarks else "probe_scores")
            return "gradients", {"scores": files, "holding": pipeline.table_files("contamination")}
    elif study.model:
        why = "A probe has no score for each document"
    console.print(f"{why}, so all are ranked by their words. That finds shared words, and nothing else.")
    (ranking := with_word_scores(pipeline)).run(WordScores.name)
    pipeline.refresh()  # that run may have seen a newer corpus
    return "words", {"scores": ranking.table_files(WordScores.name)}


def with_word_scores(pipeline: Pipeline) -> Pipeline:
    """The same study with `analysis.rank_corpus`, whose partitions a cluster may have built already."""
    analysis = pipeline.study.analysis.model_copy(update={"rank_corpus": True})
    study = pipeline.study.model_copy(update={"analysis": analysis})
    return Pipeline(study, pipeline.store, pipeline.known_stages, pipeline.file, pipeline.refusal)


def _fates(db: duckdb.DuckDBPyConnection, scan: list[Path], count: int, keeps: bool) -> Iterator[pa.Table]:
    """Rows of `SELECTED` for a batch of files, where one that stays has no reason."""
    db.read_parquet(parquet_paths(scan), hive_partitioning=False).create_view("scanned")
    for piece in db.sql(_FATES, params={"count": count, "keeps": keeps}).to_arrow_reader(_ROWS_AT_ONCE):
        yield pa.table(piece).select(SELECTED.names).cast(SELECTED)


class _Writer:
    def __init__(self, records: CleanRecords, folder: Path, write_rows: Callable[[pa.Table], None]) -> None:
        self._records, self._folder, self._write_rows = records, folder, write_rows
        self.written, self.reasons, self._last = 0, Counter[str](), ("", 0)

    def add(self, batch: str, fates: pa.Table) -> None:
        places = list(zip(fates["source_file"].to_pylist(), fates["source_row"].to_pylist(), strict=True))
        reasons = fates["reason"].to_pylist()
        # A packed record has several rows, which may go on from the last piece.
        earlier = [self._last, *places[:-1]]
        staying = [at for at, place in enumerate(places) if not reasons[at] and place != earlier[at]]
        unwritten, self._last = {places[at] for at in staying}, places[-1]
        for chunk in self._records.read(fates.take(pa.array(staying, pa.int64())), [batch]):
            for name, own in groupby(chunk, lambda at: places[staying[at]][0]):
                (path := self._folder / _file_name(name)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.writelines(as_line(chunk[at].fields) for at in own)
            unwritten -= {places[staying[at]] for at in chunk}
            self.written += len(chunk)
        reasons = ["test_item" if place in unwritten else reason for place, reason in zip(places, reasons, strict=True)]
        columns = {"doc_id": list(map(masked, fates["doc_id"].to_pylist())), "reason": reasons}
        gone = pa.table({name: columns.get(name, fates[name]) for name in SELECTED.names}, schema=SELECTED)
        self._write_rows(gone.filter(gone["reason"].is_valid()))
        self.reasons.update(filter(None, reasons))


def _file_name(source_file: str) -> Path:
    """The source file's name and folders. A text file is one record, so those of a folder share a file."""
    *folders, name = (part for part in PurePosixPath(source_file).parts if part not in ("/", ".."))
    stem = "texts" if file_kind(name) == "text" else Path(without_compression(name)).stem
    return Path(*folders, f"{stem}.jsonl")


def _warn_of_unread(pipeline: Pipeline) -> None:
    facts = pipeline.output("dedup_manifest").facts
    if skipped := facts["bad_rows"] + facts["removed_texts"]:
        console.print(f"warning: rows that are no documents were not written: {skipped:,}. See the table skipped_rows.")
    if facts["text_conflicts"]:
        console.print("warning: a second text under an id is not written. Mend the ids, or set corpus.fields.id: null.")
    if pipeline.study.corpus.file_share < 1:
        console.print("warning: the files that corpus.file_share leaves unread were not written.")
