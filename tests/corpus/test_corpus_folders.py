"""Folders as other tools leave them."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest
from corpus_support import open_corpus, page, table, write_rows

from capprov import CapprovError
from capprov.corpus.listing import list_corpus
from capprov.corpus.survey import read_some

TOPICS = ["Art & Design", "Spam / Ads=100%", None]
PAGES = [page(i, topic=TOPICS[i % 3], format=("faq", "tutorial")[i % 2]) for i in range(120)]
LABELS = {"taxonomy": {"topics": TOPICS[:2], "formats": ["faq", "tutorial"]}}


def bins(folder, corpus=None):
    return sorted(table(open_corpus(folder, corpus, labels=LABELS), "corpus_manifest", "doc_id", "bin_id"))


@pytest.mark.parametrize("reserve", [None, 1])
@pytest.mark.parametrize("kind", ["parquet", "arrow", "csv", "jsonl"])
def test_hive_folders_give_the_fields_that_were_moved_into_them(tmp_path, kind, reserve):
    options = {"format": kind.replace("jsonl", "parquet"), "partitioning_flavor": "hive"}
    pa.dataset.write_dataset(
        pa.Table.from_pylist(PAGES), tmp_path / "data", partitioning=["topic", "format"], **options
    )
    for path in list(tmp_path.glob("data/**/*.parquet")) if kind == "jsonl" else ():
        write_rows(path.with_suffix(".jsonl"), pa.dataset.dataset(path).to_table().to_pylist())
        path.unlink()
    expected = sorted((f"d{i}", None if i % 3 == 2 else 2 * (i % 3) + i % 2 + 1) for i in range(120))
    assert bins(tmp_path, {"reserve": reserve}) == expected
    surveyed, *_ = read_some(list_corpus([str(tmp_path / "data")]).files, None)
    assert sorted(surveyed, key=lambda record: int(record["id"][1:])) == PAGES


def test_a_records_own_field_wins_over_its_folder(tmp_path):
    write_rows(tmp_path / "data/topic=other/a.jsonl", [{"id": "a", "text": "one", "Topic": TOPICS[1], "format": "faq"}])
    assert bins(tmp_path) == [("a", 3)]


def test_annotations_beside_the_documents_are_left_out(tmp_path):
    marks = [{"id": "d0", "attributes": {"words": 2}}]
    skipped = ["web/attributes/length/a.jsonl.gz", "web/attributes/length/b.jsonl.gz", "web/minhash/a.parquet"]
    read = ["other/attributes/a.jsonl", "web/documents/a.jsonl.gz", "web/duplicates/a.parquet"]
    for name in skipped + read:
        write_rows(tmp_path / name, PAGES[:1] if name.startswith("web/d") else marks)
    listing = list_corpus([str(tmp_path)])
    assert [file.name for file in listing.files] == read
    assert listing.skipped == dict.fromkeys(skipped, "annotations of the documents")


@pytest.mark.parametrize("beside", [None, "README.md", "part.csv.gz"])
@pytest.mark.parametrize("pattern", ["", "*", "part.npy"])
def test_bare_token_ids_are_refused_with_the_way_to_convert_them(tmp_path, beside, pattern):
    np.arange(9, dtype="uint16").tofile(tmp_path / "part.npy")
    if beside:
        (tmp_path / beside).write_bytes(gzip.compress(b"0,4,d0,pages.jsonl,1\n4,9,d1,pages.jsonl,2\n"))
    with pytest.raises(CapprovError, match=r"numpy\.fromfile.*input_ids"):
        list_corpus([str(tmp_path / pattern)])


def test_an_array_beside_documents_is_only_left_out(tmp_path):
    np.save(tmp_path / "part.npy", np.eye(2))
    (tmp_path / "part.csv.gz").write_bytes(gzip.compress(b"id,text\n1,one\n"))
    assert [file.name for file in list_corpus([str(tmp_path)]).files] == ["part.csv.gz"]
