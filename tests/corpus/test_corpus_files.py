"""Compressed files, folders that `datasets` saved, notes, half characters and huge documents."""

import json
import lzma
import zipfile

import datasets
import fsspec
import pyarrow as pa
import pyarrow.feather
import pytest
from corpus_support import build, jsonl, open_corpus, page, stored_documents, table, write_rows
from hypothesis import given
from hypothesis import strategies as st

from capprov import CapprovError
from capprov.corpus.enrichment import count_words
from capprov.corpus.listing import list_corpus
from capprov.files.records import read_records
from capprov.files.records.fields import whole_characters

PAGES = [page(i) for i in range(40)]


def records(path):
    return [record for _, record in read_records(str(path))]


def compressed(folder, name, suffix, data):
    path = folder / f"{name}.{suffix}"
    if suffix == "lz4":  # fsspec writes it only with a package that we do not need
        path.write_bytes(pa.compress(data, "lz4", asbytes=True))
    else:
        with fsspec.open(str(path), "wb", compression="infer") as file:
            file.write(data)
    return path


@pytest.mark.parametrize("suffix", sorted({*fsspec.utils.compressions, "lz4"}))
def test_every_compression_of_fsspec_is_read_and_refused_when_cut(tmp_path, suffix):
    (folder := tmp_path / "data").mkdir()
    (folder / "README.md").write_text("Forty pages.")
    for kind, rows in {"jsonl": PAGES[:20], "csv": PAGES[20:30], "parquet": PAGES[30:]}.items():
        path = compressed(folder, f"a.{kind}", suffix, write_rows(tmp_path / f"plain.{kind}", rows).read_bytes())
        assert records(path) == rows
    assert len(table(open_corpus(tmp_path), "dedup_manifest", "doc_id")) == 40
    for path in folder.glob("a.*"):
        whole = path.read_bytes()
        for size in (8, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:size])
            with pytest.raises(CapprovError, match=path.name):
                records(path)


def test_joined_xz_streams_the_older_lzma_format_and_archives(tmp_path):
    path = tmp_path / "a.jsonl"
    for data in (
        lzma.compress(jsonl(PAGES[:9])) + lzma.compress(jsonl(PAGES[9:])),
        lzma.compress(jsonl(PAGES), lzma.FORMAT_ALONE),
    ):
        path.write_bytes(data)
        assert records(path) == PAGES
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/._a.jsonl", b"\0")
        archive.writestr("a.jsonl", jsonl(PAGES))
    assert records(path) == PAGES
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.jsonl", jsonl(PAGES))
    with pytest.raises(CapprovError, match=r"it holds 2 files.*Unpack it"):
        records(path)


def test_a_folder_that_datasets_saved(tmp_path):
    splits = {"train": datasets.Dataset.from_list(PAGES[:30]), "test": datasets.Dataset.from_list(PAGES[30:])}
    datasets.DatasetDict(splits).save_to_disk(folder := tmp_path / "data", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(folder).map(lambda row: {"id": row["id"] + " changed"})
    assert list(folder.glob("train/cache-*.arrow"))
    for path, rows in (("data", PAGES), ("data/train", PAGES[:30])):
        build(pipeline := open_corpus(tmp_path, {"paths": [path]}))
        assert {row["id"]: row["text"] for row in stored_documents(pipeline)} == {r["id"]: r["text"] for r in rows}
    shard = folder / "train/data-00001-of-00003.arrow"
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(CapprovError, match=rf"{shard.name}: the Arrow file is cut off"):
        build(open_corpus(tmp_path))
    shard.unlink()
    with pytest.raises(CapprovError, match=rf"{shard.name} is missing"):
        build(open_corpus(tmp_path))


def test_a_feather_file(tmp_path):
    pyarrow.feather.write_feather(pa.Table.from_pylist(PAGES), tmp_path / "a.feather", chunksize=7)
    assert records(tmp_path / "a.feather") == PAGES


@pytest.mark.parametrize(
    ("names", "refused"),
    [
        ("README.md LICENSE.txt CHANGELOG.md part.tfrecord", True),
        ("README.md", True),
        ("how_it_was_made.txt train.bin", True),
        ("README.md USAGE.md FAQ.md docs/schema.md data.h5", True),
        ("meta.json train.jsonl.gz.part", True),
        ("README.md one.txt two.txt cover.png", False),
        ("a/README.md b/README.md", False),
        ("notes.jsonl stray.bin", False),
        ("book.txt", False),
    ],
)
def test_notes_never_stand_in_for_data_files(tmp_path, names, refused):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"text": "What this folder holds."}')
    if refused:
        with pytest.raises(CapprovError, match=rf"only what seem to be notes.*{names.split()[-1]}"):
            list_corpus([str(tmp_path)])
    assert list_corpus([str(tmp_path / (names.split()[0] if refused else ""))]).files


@given(st.lists(st.sampled_from(["\\", "u", "d83d", "\ud83d", "\ude00", "😀", '"', "é"]), max_size=12))
def test_half_a_character_becomes_what_a_utf16_decoder_makes_of_it(pieces):
    text = "".join(pieces)
    expected = (text + " ").encode("utf-16", "surrogatepass").decode("utf-16", "replace")[:-1]
    assert json.loads(whole_characters(json.dumps(text))) == expected


@pytest.mark.parametrize("half", ["\ud83d", "\ude00"])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_text_with_half_a_character_is_read(tmp_path, half, as_array):
    rows = [*PAGES[:30], page(99, text=f"cut {half} here"), *PAGES[30:]]
    lines = json.dumps(rows) if as_array else "\n".join(map(json.dumps, rows))
    write_rows(tmp_path / "data/a.json", []).write_text(lines)
    build(pipeline := open_corpus(tmp_path))
    assert {row["id"]: row["text"] for row in stored_documents(pipeline)}["d99"] == "cut \ufffd here"


def test_words_are_counted_across_the_pieces_of_a_long_text():
    for word in ("a ", "ab ", "abcd  ", "x"):
        assert count_words(text := word * 1_100_000) == len(text.split())
