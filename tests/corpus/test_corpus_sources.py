import codecs
import hashlib
import os
import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from corpus_support import FORMATS, build, jsonl, open_corpus, page, stored_documents, table, write_rows

from capprov import CapprovError
from capprov.corpus.listing import list_corpus
from capprov.corpus.sources import SourceFile, make_batches
from capprov.files.opening import Digests

PAGES = [page(i) for i in range(40)]
COLUMNS = ("doc_id", "topic", "format", "bin_id", "token_count", "text_hash")


def test_folders_globs_and_notes(tmp_path):
    folder = tmp_path / "runs[1]"
    for name in ("a/x.jsonl.gz", "a/y.jsonl.zst", "a/y.jsonl.zst.83741", "b/z.csv", "README.md", "n.json", ".h.jsonl"):
        write_rows(folder / name, PAGES[:1])
    (folder / "n.json").write_text('{\n "rows": 3\n}')
    write_rows(folder / "b/documents.json", PAGES)
    listing = list_corpus([str(folder)])
    assert [file.name for file in listing.files] == ["a/x.jsonl.gz", "a/y.jsonl.zst", "b/documents.json", "b/z.csv"]
    assert listing.skipped["a/y.jsonl.zst.83741"] == "a partial upload"
    assert set(listing.skipped) == {"a/y.jsonl.zst.83741", "README.md", "n.json", ".h.jsonl"}
    overlapping = list_corpus([f"{folder}/**/*.zst", f"{folder}/a/*", f"{folder}/n.json"])
    assert [file.name for file in overlapping.files] == ["a/x.jsonl.gz", "a/y.jsonl.zst", "n.json"]
    for pattern, message in {"*.parquet": "matches no file", "gone": "no such file", "a/*.83741": "only 1"}.items():
        with pytest.raises(CapprovError, match=message):
            list_corpus([f"{folder}/{pattern}"])


@pytest.mark.parametrize(("count", "size"), [(65_718, 200), (65_718, 70 * 10**6), (65_718, 10**9)])
def test_batches_are_few_and_a_new_file_changes_only_its_neighbours(count, size):
    files = [SourceFile(f"f{i // 150:04d}/shard_{i:08d}.jsonl.zst", "", size, "") for i in range(count)]
    before, after = make_batches(files[:500] + files[501:], 256), make_batches(files, 256)
    assert [file for batch in after.values() for file in batch] == files
    assert 100 < len(after) < 2500
    assert sum(before.get(key) != batch for key, batch in after.items()) <= 3


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: codecs.BOM_UTF8 + jsonl(rows).replace(b"\n", b"\r\n\r\n"),
        lambda rows: jsonl([row | {"id": int(row["id"])} for row in rows]),
        lambda rows: jsonl([row | {"id": [int, float, str][i % 3](row["id"])} for i, row in enumerate(rows)]),
        lambda rows: jsonl(
            [row | {"topic": "__label__electronics_and_hardare", "format": "Q&A Forum"} for row in rows]
        ),
        lambda rows: jsonl([row | {"topic": " HARDWARE ", "format": ["__label__Q_A_FORUM"]} for row in rows]),
        lambda rows: jsonl(rows[:20] + [{key.title(): value for key, value in row.items()} for row in rows[20:]]),
    ],
    ids=["bom crlf blanks", "integer ids", "mixed ids", "dolma3 spelling", "display names", "key case"],
)
def test_untidy_files_give_the_clean_result(tmp_path, change):
    rows = [page(i, id=str(i), topic="electronics_and_hardware", format="q_a_forum") for i in range(40)]
    path = write_rows(tmp_path / "data/a.jsonl", rows)
    clean = table(open_corpus(tmp_path), "corpus_manifest", *COLUMNS)
    path.write_bytes(change(rows))
    assert table(open_corpus(tmp_path), "corpus_manifest", *COLUMNS) == clean
    assert clean[3][:5] == ("3", "electronics_and_hardware", "q_a_forum", 24 * 2 + 9 + 1, 7)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_dotted_paths(tmp_path, suffix):
    rows = [{"m": {"n": i, "t": "games", "u": f"http://{i}"}, "body": {"raw": f"text {i}"}} for i in range(30)]
    write_rows(tmp_path / f"data/a.{suffix}", rows)
    fields = {"id": "m.n", "text": "body.raw", "url": ["absent", "m.u"]}
    pipeline = open_corpus(tmp_path, {"fields": fields}, labels={"topic": "m.t", "format": None})
    build(pipeline)
    expected = [{"id": str(i), "text": f"text {i}", "url": f"http://{i}"} for i in range(30)]
    assert sorted(stored_documents(pipeline), key=lambda row: int(row["id"])) == expected


def test_a_folder_of_text_files(tmp_path):
    for name, data in {"Games/a.txt": b"\xef\xbb\xbfone\r\ntwo", "health/b.md": b"three", "health/c.png": b""}.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(data)
    pipeline = open_corpus(tmp_path, labels={"topic": "folders.0", "format": None})
    assert table(pipeline, "working_set", "doc_id", "topic") == [("Games/a.txt", "games"), ("health/b.md", "health")]
    assert [row["text"] for row in stored_documents(pipeline)] == ["one\ntwo", "three"]


def test_dolma3_as_its_users_find_it(tmp_path):
    def record(name, text="some text", **metadata):
        return {"id": name, "text": text, "metadata": {"weborganizer_format_max": "__label__faq"} | metadata}

    web = record("web", weborganizer_max="__label__electronics_and_hardare", warc_url="http://a")
    files = {
        "common_crawl-electronics_and_hardware-0016/shard_00000000.jsonl.zst": [web, web],
        "olmocr_science_pdfs-health-part1/shard_00000000.jsonl.gz": [record("pdf"), record("gone", "[REMOVED]")],
        "olmocr_science_pdfs-health-part1/shard_00000001.jsonl.zst": [
            {"id": "str", "text": "t", "metadata": '{"weborganizer_format_max": "faq", "url": "http://b"}'}
        ],
        "olmocr_science_pdfs-health-part1/shard_00000001.jsonl.zst.4821": [record("partial")],
        "stack_edu-Python/shard_00000000.jsonl.zst": [record("code")],
        "finemath-3plus/shard_00000000.jsonl.zst": [{"id": "maths", "text": "1 + 1"}],
    }
    for name, rows in files.items():
        write_rows(tmp_path / "data" / name, rows)
    pipeline = open_corpus(tmp_path, {"preset": "dolma3"})
    topics = dict(table(pipeline, "corpus_manifest", "doc_id", "topic"))
    assert topics == {"web": "electronics_and_hardware", "pdf": "health", "str": "health", "code": None, "maths": None}
    assert pipeline.output("source_shards").facts["skipped_files"] == 1
    assert pipeline.output("dedup_manifest").facts["removed_texts"] == 1
    assert pipeline.table("skipped_rows")["source_row"].to_pylist() == [2]
    assert {doc_id for (doc_id,) in table(pipeline, "preconditioner_sample", "doc_id")} == set(topics)
    build(pipeline)
    assert {row["id"]: row["url"] for row in stored_documents(pipeline)} == {
        "web": "http://a",
        "pdf": None,
        "str": "http://b",
    }


def test_dolma_v1_records(tmp_path, reference_data):
    corpus = {"paths": [str(reference_data / "corpus/dolma_v1_records")], "preset": "dolma3"}
    labels = {"topic": "metadata.bucket", "taxonomy": {"topics": ["head", "middle", "tail"]}}
    pipeline = open_corpus(tmp_path, corpus, labels=labels)
    build(pipeline)
    assert [row["url"] == row["id"] for row in stored_documents(pipeline)] == [True] * 19


def test_a_remote_corpus_shares_the_outputs_of_its_local_copy(tmp_path):
    memory, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    for name, rows in {"a.jsonl.zst": PAGES[:25], "sub/b.parquet": PAGES[25:]}.items():
        memory.pipe(f"{folder}/{name}", write_rows(tmp_path / "data" / name, rows).read_bytes())
    remote = open_corpus(tmp_path, {"paths": [f"memory://{folder}/*"]})
    build(remote)
    assert {row["id"] for row in stored_documents(remote)} == {row["id"] for row in PAGES}
    assert build(open_corpus(tmp_path)) == ["source_shards"]
    memory.rm(folder, recursive=True)


def test_server_tags_spare_a_download():
    measure = Digests().measure
    assert measure("unused://a", {"size": 3, "ETag": '"abc"'}) == (3, "tag:abc")
    assert measure("unused://a", {"size": 3, "blob_id": "b", "lfs": {"sha256": "def"}}) == (3, "def")


def test_moving_or_touching_redoes_nothing_and_a_new_file_redoes_little(tmp_path):
    for i in range(10):
        write_rows(tmp_path / f"data/{i}.jsonl", PAGES[4 * i : 4 * i + 4])
    build(open_corpus(tmp_path, {"files_per_batch": 1}))
    shutil.move(tmp_path / "data", tmp_path / "moved")
    os.utime(tmp_path / "moved/3.jsonl", (1, 1))
    settings = {"files_per_batch": 1, "paths": ["moved"]}
    assert build(open_corpus(tmp_path, settings)) == ["source_shards"]
    write_rows(tmp_path / "moved/5a.jsonl", [page(99), PAGES[0]])
    fresh = build(open_corpus(tmp_path, settings))
    assert (fresh.count("id_scan"), fresh.count("enriched_sidecars")) == (1, 1)
    write_rows(tmp_path / "moved/0a.jsonl", [PAGES[-1]])  # takes a first copy away from 9.jsonl
    fresh = build(open_corpus(tmp_path, settings))
    assert (fresh.count("id_scan"), fresh.count("enriched_sidecars")) == (1, 2)


@pytest.mark.parametrize(
    ("before", "stage"),
    [("source_shards", "id_scan"), ("dedup_manifest", "enriched_sidecars"), ("working_set_manifest", "sampled_texts")],
)
def test_a_file_that_changed_after_listing_is_refused(tmp_path, before, stage):
    path = write_rows(tmp_path / "data/a.jsonl", PAGES)
    pipeline = open_corpus(tmp_path)
    build(pipeline, before)
    times = path.stat()
    path.write_bytes(path.read_bytes().replace(b"page 3 ", b"page 4 "))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(CapprovError, match=r"a\.jsonl changed after it was listed"):
        pipeline.build(stage, pipeline.keys(stage)[0])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b'{"text": "no id"}', "no value for 'id'.*missing_ids"),
        (b'{"id": "", "text": "empty id"}', "no value for 'id'"),
        (b'{"id": 1.5, "text": "t"}', "the id 1.5"),
        (b'{"id": "x", "text": null}', "no value for 'text'"),
        (b'{"id": "x", "text": 3}', "the field 'text' holds"),
        (b'{"id": "x", "text": "\xff"}', "not UTF-8"),
        (b'{"id": "x", "text": "t"}{"id": "y", "text": "t"}', "not one whole JSON object"),
        (b'{"id": "x", "text": "t", "other": [1,}', "not one whole JSON object"),
        (b'{"id": "x", "text": "cut', "not one whole JSON object"),
        (b"null", "not a JSON object"),
        (b'{"id": "x", "text": "' + b"long " * 2**19 + b'"}', "this line is longer than the limit of 1 MiB"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named_or_on_request_listed(tmp_path, bad, message):
    write_rows(tmp_path / "data/a.jsonl", []).write_bytes(jsonl(PAGES[:30]) + bad + b"\n" + jsonl(PAGES[30:]))
    with pytest.raises(CapprovError, match=rf"a\.jsonl:31: {message}"):
        build(open_corpus(tmp_path, {"max_line_mb": 1}))
    pipeline = open_corpus(tmp_path, {"max_line_mb": 1, "skip_bad_rows": True})
    assert len(table(pipeline, "working_set", "doc_id")) == 40
    assert table(pipeline, "skipped_rows", "source_file", "source_row", stage="id_scan") == [("a.jsonl", 31)]
    assert pipeline.output("dedup_manifest").facts["bad_rows"] == 1


@pytest.mark.parametrize("skip", [False, True])
def test_a_cut_file_fails_its_own_partition_alone(tmp_path, skip):
    write_rows(tmp_path / "data/a.jsonl", PAGES)
    (tmp_path / "data/b.jsonl.zst").write_bytes(zstandard.compress(jsonl(PAGES))[:-9])
    (tmp_path / "data/c.jsonl.zst").write_bytes(b"")
    pipeline = open_corpus(tmp_path, {"files_per_batch": 1, "skip_bad_rows": skip})
    pipeline.build("source_shards")
    good, cut, empty = pipeline.keys("id_scan")
    with pytest.raises(CapprovError, match=r"b\.jsonl\.zst:1: the file is cut off"):
        pipeline.build("id_scan", cut)
    assert not pipeline.output("id_scan", cut).exists
    assert [pipeline.build("id_scan", key).output.facts["rows"] for key in (good, empty)] == [40, 0]


def test_empty_files_among_others_and_alone(tmp_path):
    write_rows(tmp_path / "data/a.jsonl.zst", [])
    with pytest.raises(CapprovError, match="holds no documents"):
        build(open_corpus(tmp_path))
    write_rows(tmp_path / "data/b.jsonl", PAGES)
    write_rows(tmp_path / "data/c.jsonl", [page(0), page(50, text="[REMOVED]")])
    pq.write_table(pa.Table.from_pylist(PAGES).slice(0, 0), tmp_path / "data/d.parquet")
    assert len(table(open_corpus(tmp_path, {"files_per_batch": 1}), "working_set", "doc_id")) == 40


def test_rows_without_ids_take_the_hash_of_their_text(tmp_path):
    write_rows(tmp_path / "data/a.csv", [page(1, id=""), page(2), page(1, id=""), page(3, id="")])
    found = table(open_corpus(tmp_path, {"missing_ids": "hash"}), "dedup_manifest", "doc_id", "copies")
    assert [(len(doc_id), copies) for doc_id, copies in found] == [(32, 2), (2, 1), (32, 1)]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_null_id_tells_documents_apart_by_their_text(tmp_path, kind):
    rows = [page(i % 30) | {"id": "same"} for i in range(40)]
    write_rows(tmp_path / "data" / f"a.{kind}", rows)
    pipeline = open_corpus(tmp_path, {"fields": {"id": None}})
    build(pipeline)
    expected = {hashlib.blake2b(row["text"].encode(), digest_size=16).hexdigest(): row["text"] for row in rows}
    assert {document["id"]: document["text"] for document in stored_documents(pipeline)} == expected
