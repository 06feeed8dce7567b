import bz2
import codecs
import gzip
import math
import tracemalloc

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zstandard
from corpus_support import FORMATS, jsonl, write_rows

from capprov import CapprovError
from capprov.files.records import ReadPolicy, field, read_records, read_rows

ROWS = [{"id": "a", "text": 'café, "quoted";\nsecond line'}, {"id": "007", "text": "None"}, {"id": "c", "text": "N/A"}]
CSV = 'id,text\na,"café, ""quoted"";\nsecond line"\n007,None\nc,N/A\n'


def records(path, data=None, **options):
    if data is not None:
        path.write_bytes(data)
    return [record for _, record in read_records(str(path), **options)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_records(tmp_path, suffix):
    assert records(write_rows(tmp_path / f"f.{suffix}", ROWS)) == ROWS


@pytest.mark.parametrize(("name", "write"), [("f.parquet", pq.write_table), ("f.arrow", pa.feather.write_feather)])
def test_a_struct_does_not_get_the_keys_of_the_others_in_its_column(tmp_path, name, write):
    arguments = [{"thing": "kettle", "sizes": [1, None]}, {"colour": "", "coats": 0, "brush": {"wet": False}}, {}]
    rows = [{"messages": [{"content": "Go"}, {"calls": [{"arguments": one}]}], "note": None} for one in arguments]
    write(pa.Table.from_pylist(rows), tmp_path / name)
    assert records(tmp_path / name) == rows


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + jsonl(ROWS),
        jsonl(ROWS).replace(b"}\n", b"}\r\n\r\n  \n"),
        jsonl(ROWS).replace(b"}\n", b"}\r"),
        jsonl(ROWS).rstrip(),
        jsonl(ROWS).decode().encode("utf-16"),
        gzip.compress(jsonl(ROWS[:1])) + gzip.compress(jsonl(ROWS[1:])),
        zstandard.compress(jsonl(ROWS)[:20]) + zstandard.compress(b"") + zstandard.compress(jsonl(ROWS)[20:]),
        bz2.compress(jsonl(ROWS), 1),
    ],
    ids=["bom", "crlf and blanks", "cr", "no last newline", "utf-16", "gzip members", "zstd frames", "bzip2"],
)
def test_jsonl_as_it_gets_saved(tmp_path, data):
    assert records(tmp_path / "f.jsonl", data) == ROWS


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        'id, text\na, "café, ""quoted"";\nsecond line"\n007, None\nc, N/A\n'.encode(),
        CSV.encode("cp1252"),
        CSV.replace("\n", "\r\n").encode(),
        ("Our pages,\nExported in May\n,\n" + CSV + ",\n\n").encode(),
        'sep=;\nid;text\na;"café, ""quoted"";\nsecond line"\n007;None\nc;N/A\n'.encode(),
        'id;text;\na;"café, ""quoted"";\nsecond line";\n;;\n007;None;\nid;text;\nc;N/A;\n'.encode(),
    ],
    ids=["bom", "utf-16", "padded", "windows-1252", "crlf", "titles", "sep line", "semicolons and a repeated header"],
)
def test_csv_as_spreadsheets_save_it(tmp_path, data):
    assert records(tmp_path / "f.csv", data) == ROWS


def test_a_cell_keeps_its_leading_space(tmp_path):
    found = records(tmp_path / "f.csv", b"prompt,completion\n" + b"say, yes\n" * 30)
    assert found == [{"prompt": "say", "completion": " yes"}] * 30


def test_padding_that_stops_at_quotes_is_still_padding(tmp_path):
    found = records(tmp_path / "f.csv", b'id, text\n1," one, two"\n2, three\n')
    assert [row["text"] for row in found] == [" one, two", "three"]


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"prompt,completion\nWell, what now?,Sleep\nOh, and then?,Eat\nYes, and?,Go\n", 2),
        (b"Our items\n\nid,text\n1,one,two\n2,three,four\n", 4),
        (b"id,text,url\n1,whole,\n2,cut here, and lost,\n", 3),
        (b"id,text,,\n1,whole,,\n2,cut here, and lost,,\n", 3),
    ],
)
def test_an_unquoted_comma_is_named(tmp_path, data, line):
    with pytest.raises(CapprovError, match=rf"f\.csv:{line}: this row has .* header on line .* in quotes"):
        records(tmp_path / "f.csv", data)


@pytest.mark.parametrize("title", ["Our pages, May", "Exported by,Sam", "Exported,2024-05-01", "Pages\nSource:,web"])
@pytest.mark.parametrize("wanted", [None, "text"])
def test_a_title_of_two_cells_is_no_header(tmp_path, title, wanted):
    data = f"{title}\nid,text,url\n1,one,\n2,two,u\n3,three,u\n".encode()
    assert [row["text"] for row in records(tmp_path / "f.csv", data, wanted=wanted)] == ["one", "two", "three"]


def test_a_cell_that_says_text_is_no_header(tmp_path):
    found = records(tmp_path / "f.csv", b"id,body,kind\n1,A page.,code\n2,Another.,text\n", wanted="text")
    assert [row["body"] for row in found] == ["A page.", "Another."]


def test_line_numbers_are_those_of_an_editor(tmp_path):
    (tmp_path / "f.csv").write_text(CSV)
    (tmp_path / "f.jsonl").write_text('\n{"a": 1}\n\n{"a": 2}\n')
    (tmp_path / "f.json").write_text('[\n {"a":\n1},\n\n {"a": 2}\n]')
    lines = [[line for line, _ in read_records(str(tmp_path / f"f.{kind}"))] for kind in ("csv", "jsonl", "json")]
    assert lines == [[2, 4, 5], [2, 4], [2, 5]]
    assert next(read_rows(str(tmp_path / "f.csv"))) == (1, ["id", "text"])


@pytest.mark.parametrize("data", [b"", zstandard.compress(b""), gzip.compress(b"", mtime=0), b"\n\n"])
def test_an_empty_file_has_no_rows(tmp_path, data):
    assert records(tmp_path / "f.jsonl.zst", data) == []


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_compressed_file_cut_anywhere_is_refused(tmp_path, compress):
    whole = compress(jsonl(ROWS))
    for size in range(1, len(whole)):
        with pytest.raises(CapprovError, match=r"f\.jsonl:\d+: "):
            records(tmp_path / "f.jsonl", whole[:size])


def test_a_cut_frame_names_the_first_line_that_is_lost(tmp_path):
    data = zstandard.compress(jsonl(ROWS * 1000)) + zstandard.compress(jsonl(ROWS))[:-5]
    with pytest.raises(CapprovError, match=r"f\.jsonl\.zst:3001: the file is cut off"):
        records(tmp_path / "f.jsonl.zst", data)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("f.jsonl", b'{"a": 1}\n{"a": "caf\xc3', "f.jsonl:2: not UTF-8"),
        ("f.jsonl", b'{"a": 1}\n\n{"a": "caf', "f.jsonl:3: not one whole JSON object"),
        ("f.jsonl", b'{"a": 1}\n3\n', "f.jsonl:2: not a JSON object"),
        ("f.json", b'[{"a": 1},\n{"a"', "f.json:2: not a whole JSON array"),
        ("f.csv", b'a,b\n1,2\n3,"cut\nshort', "f.csv:3: this row is cut off"),
        ("f.csv", b"a,b\n1,2\n3,caf\xc3", "f.csv:3: not UTF-8"),
        ("f.csv", b"a,b\n1,2\n3,4\n5,6,7\n", "f.csv:4: this row has 3 cells"),
        ("f.csv", b"a,b\n1,2,3\n4,5,6\n7,8,9\n", "f.csv:2: this row has 3 cells"),
        ("f.csv", b"a,b\n1,caf\xe9!\n2,caf\xc3\xa9\n", "f.csv:3: this line is UTF-8, but earlier ones are not"),
        ("f.csv", b"a,b\n1,caf\xc3\xa9\n2,caf\xe9!\n", "f.csv:3: not UTF-8"),
        ("f.csv", b"a,a\n1,2\n", "f.csv:1: the column 'a' appears twice"),
        ("f.csv", b"PK\x03\x04", "Excel workbook"),
        ("f.parquet", b"PAR1 and no more", "f.parquet: the Parquet file is cut off"),
    ],
)
def test_damage_is_named_with_its_place(tmp_path, name, data, message):
    with pytest.raises(CapprovError, match=message):
        records(tmp_path / name, data, wanted="b")


def test_an_endless_line_is_refused_without_being_held(tmp_path):
    frame = zstandard.compress(b"x" * 2**24)
    path = tmp_path / "f.jsonl.zst"
    path.write_bytes(zstandard.compress(b'{"a": 1}\n{"a": "') + frame * 20 + zstandard.compress(b'"}\n{"a": 3}\n'))
    skipped = []
    tracemalloc.start()
    try:
        with pytest.raises(CapprovError, match="zst:2: this line is longer than the limit of 2 MiB"):
            records(path, policy=ReadPolicy(2**21))
        found = list(read_records(str(path), ReadPolicy(2**21, skipped.append)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == [(1, {"a": 1}), (3, {"a": 3})]
    assert [problem.line for problem in skipped] == [2]
    assert peak < 2**24


def test_lines_that_span_reads_stay_whole(tmp_path):
    rows = [{"text": "é" * size} for size in (700_000, 3, 1_500_000, 0, 524_280)]
    assert list(read_records(str(write_rows(tmp_path / "f.jsonl", rows)))) == list(enumerate(rows, 1))


def test_numbers_that_strict_json_parsers_lose(tmp_path):
    first, second = records(tmp_path / "f.jsonl", b'{"a": NaN}\n{"a": 340282366920938463463374607431768211455}')
    assert math.isnan(first["a"]) and second["a"] == 2**128 - 1


def test_field_paths():
    record = {"a.b": 1, "a": {"b": 2, "c": [3, {"d": 4}]}, " Doc ID": 5, "meta": '{"url": "u"}', "X": 6, "x": None}
    paths = ["a.b", "a.c.0", "a.c.1.d", "doc_id", "meta.url", "X", "x", "a.c.2", "nothing.here"]
    assert [field(record, path, "absent") for path in paths] == [1, 3, 4, 5, "u", 6, None, "absent", "absent"]
