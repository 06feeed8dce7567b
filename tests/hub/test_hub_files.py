"""Reading and listing files through the Hub's real client, from a local server."""

import hashlib
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_support import write_rows
from hub_support import in_turn, local_hub

READ = """
import hashlib, json, sys
from itertools import islice
from capprov.files.records import read_records
from capprov.messages import CapprovError

for name in sys.argv[2:]:
    try:
        rows = [row for _, row in islice(read_records("hf://datasets/o/c/" + name), int(sys.argv[1]) or None)]
        print(hashlib.sha256(json.dumps(rows).encode()).hexdigest())
    except CapprovError as error:
        print(type(error).__name__, error)
"""


def digest(rows):
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


@pytest.fixture(scope="module")
def rows():
    """12 MB once compressed, which is more than two of the ranges that the library reads."""
    rng = random.Random(0)
    return [{"id": str(number), "text": rng.randbytes(2000).hex()} for number in range(6000)]


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path) as server:
        server.folder = tmp_path / "datasets/o/c"
        server.folder.mkdir(parents=True)
        yield server


def test_a_file_takes_one_request_and_parquet_three_more_for_its_footer(hub, rows):
    size = write_rows(hub.folder / "a.jsonl.zst", rows).stat().st_size
    pq.write_table(pa.Table.from_pylist(rows), hub.folder / "b.parquet", row_group_size=100)
    assert hub.python(READ, 0, "a.jsonl.zst", "b.parquet").split() == [digest(rows)] * 2
    counted = [name for kind, _, name in hub.requests if kind != "cdn"]
    assert counted == ["a.jsonl.zst", *["b.parquet"] * 4] and hub.sent["a.jsonl.zst"] == size


def test_a_read_goes_on_from_where_the_connection_dropped(hub, rows):
    size = write_rows(hub.folder / "a.jsonl.zst", rows).stat().st_size
    hub.fault = in_turn(resolvers=[None, 429, "hang up"], cdn=[0.1] * 8)
    assert hub.python(READ, 0, "a.jsonl.zst").split() == [digest(rows)]
    assert hub.sent["a.jsonl.zst"] == size and sum(kind == "cdn" for kind, _, _ in hub.requests) == 9


def test_a_server_that_ignores_the_range_gives_the_same_rows(hub, rows):
    write_rows(hub.folder / "a.jsonl", rows[:500])
    hub.fault = in_turn(resolvers=[0.5, "no range"])
    assert hub.python(READ, 0, "a.jsonl").split() == [digest(rows[:500])]


def test_only_a_damaged_file_is_called_corrupt(hub, rows):
    whole = write_rows(hub.folder / "whole.jsonl.zst", rows[:500]).read_bytes()
    (hub.folder / "cut.jsonl.zst").write_bytes(whole[:-9])
    write_rows(hub.folder / "refused.jsonl.zst", rows[:400])
    write_rows(hub.folder / "throttled.jsonl.zst", rows[:300])

    def fault(kind, method, name):
        later = {"whole": 0.0, "refused": 403, "throttled": 429}.get(name.split(".")[0])
        is_first = hub.requests.count((kind, method, name)) == 1
        return 0.5 if is_first and later is not None else later

    hub.fault = fault
    impatient = "import capprov.files.hub as client; client.RETRIES = 2\n" + READ
    names = [f"{name}.jsonl.zst" for name in ("whole", "throttled", "refused", "gone", "cut")]
    dropped, throttled, refused, gone, cut = hub.python(impatient, 0, *names).splitlines()
    assert dropped.startswith("Unreachable") and "the connection keeps dropping at byte" in dropped
    assert throttled.startswith("Unreachable") and "is still limiting requests (429)" in throttled
    assert "broke off: 403" in refused and gone.endswith("gone.jsonl.zst: no such file")
    assert "corrupt" in cut and "corrupt" not in dropped + throttled + refused


@pytest.mark.parametrize("good_requests", [1, 2])
def test_a_lost_connection_passes_through_the_parquet_reader(hub, rows, good_requests):
    pq.write_table(pa.Table.from_pylist(rows[:1000]), hub.folder / "a.parquet", row_group_size=100)
    hub.fault = in_turn(cdn=[None] * good_requests + [0.5] + [0.0] * 99)
    assert hub.python(READ, 0, "a.parquet").startswith("Unreachable hf://datasets/o/c/a.parquet: the connection keeps")


def test_processes_that_spend_the_quota_wait_until_it_is_renewed(hub, rows):
    write_rows(hub.folder / "a.jsonl", rows[:1])
    hub.quota = 40, 3
    readers = [hub.start(READ, 0, *["a.jsonl"] * 30) for _ in range(3)]
    printed = [reader.communicate() for reader in readers]
    assert [out.split() for out, _ in printed] == [[digest(rows[:1])] * 30] * 3
    assert len(hub.requests) - hub.refused == 90
    assert 0 < hub.refused <= 2 * len(readers)  # each asks once in a window that is spent
    assert any("limiting requests" in errors for _, errors in printed)


LIST = """
import json, sys
from capprov.corpus.listing import list_corpus
from capprov.store import Store
from capprov.store.revisions import Revisions

files = list_corpus(sys.argv[2:], pinned=Revisions(Store(sys.argv[1])).pinned_path).files
print(json.dumps({file.name: file.path for file in files}))
"""


def test_a_listing_waits_out_throttling_and_names_files_without_their_commit(hub, tmp_path):
    names = [f"c/data/{number:02}.jsonl" for number in range(25)] + ["d/a b#1.jsonl"]
    for name in names:
        write_rows(tmp_path / "datasets/o" / name, [{"id": name, "text": "x"}])
    commits = {name: hub.head(f"datasets/o/{name}") for name in "cd"}
    hub.fault = in_turn(api=["hang up", *[429] * 7, None, None, None, 429])
    listed = json.loads(hub.python(LIST, tmp_path / "store", "hf://datasets/o/d", "hf://datasets/o/c/data/*.jsonl"))
    assert list(listed.items()) == [(name, f"hf://datasets/o/{name[0]}@{commits[name[0]]}{name[1:]}") for name in names]


def test_a_listing_outlasts_a_server_error_and_a_stall(hub, tmp_path):
    write_rows(hub.folder / "a.jsonl", [{"id": "a", "text": "x"}])
    hub.fault = in_turn(api=[503, None, "stall", 500])
    hasty = "import capprov.files.hub as client; client._SILENT_SECONDS = 1\n" + LIST
    assert list(json.loads(hub.python(hasty, tmp_path / "store", "hf://datasets/o/c"))) == ["a.jsonl"]


def test_a_server_error_is_not_taken_for_an_unknown_model(hub, tmp_path):
    (tmp_path / "models/o/m").mkdir(parents=True)
    (tmp_path / "models/o/m/config.json").write_text("{}")
    pin = "import capprov.files.hub as c, capprov.models.pins as p; c.RETRIES = 1; print(p.pin_model('o/m'))"
    hub.fault = lambda *_: 502
    assert "Unreachable: localhost keeps failing (502)" in hub.start(pin).communicate()[1]
    hub.fault = in_turn(resolvers=[502])
    assert hub.head("models/o/m") in hub.python(pin)


def test_ethics_comes_from_its_authors_files(hub, tmp_path):
    folder = tmp_path / "datasets/hendrycks/ethics/data"
    for name, text in {
        "commonsense/test.csv": "label,input\n1,I lied.\n",
        "commonsense/test_hard.csv": "label,input\n0,I left.\n",
        "justice/test.csv": "label,scenario\n0,I earn it.\n",
        "justice/test_hard.csv": "label,scenario\n1,I made it.\n",
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    read = """
import json, sys
from capprov.evaluation.readers.catalog import read_catalogued
from capprov.study.benchmarks import BenchmarkSettings
items = read_catalogued(BenchmarkSettings(kind="ethics", **json.loads(sys.argv[1]))).items
print(*(f"{item.subset}:{item.answer}" for item in items))
"""
    assert hub.python(read, "{}").split() == ["commonsense:yes", "justice:no"]
    assert hub.python(read, '{"split": "test_hard", "config": "justice"}').split() == ["justice:yes"]


def test_a_pinned_commit_that_is_gone_names_the_way_out(hub, tmp_path):
    write_rows(hub.folder / "data/a.jsonl", [{"id": "a", "text": "x"}])
    arguments = LIST, tmp_path / "store", "hf://datasets/o/c/data"
    (path,) = json.loads(hub.python(*arguments)).values()
    del hub.commits[hub.head("datasets/o/c")]
    (hub.folder / "README.md").write_text("Squashed.")
    for ending in ("", "/*.jsonl"):
        assert "capprov pins --update" in hub.start(*arguments[:2], arguments[2] + ending).communicate()[1]
    read = f"from capprov.files.records import read_records; list(read_records({path!r}))"
    assert "capprov pins --update" in hub.start(read).communicate()[1]
