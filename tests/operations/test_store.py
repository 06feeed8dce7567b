import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from operations_support import ShardScores, builds, flip_a_bit, total, toy

from capprov.files.storage import DiskFull
from capprov.messages import CapprovError, NotBuilt
from capprov.store import Checkpoints, DamagedOutput, Store
from capprov.store.ledger import slug

DAMAGE = {
    "flipped": lambda folder: flip_a_bit(folder / "scores.parquet"),
    "cut": lambda folder: (folder / "scores.parquet").write_bytes(b"PAR1"),
    "deleted": lambda folder: (folder / "scores.parquet").unlink(),
    "empty receipt": lambda folder: (folder / "receipt.json").write_text(""),
    "edited receipt": lambda folder: (folder / "receipt.json").write_text(
        (folder / "receipt.json").read_text().replace("1234", "1235")
    ),
}


def test_a_change_redoes_only_what_it_touches_and_studies_share_outputs(tmp_path):
    toy(tmp_path).run()
    builds(tmp_path)
    pipeline = toy(tmp_path, words={"a": "x", "b": "longer", "c": "xxx"})
    pipeline.run()
    assert (total(pipeline), builds(tmp_path)) == (10, ["b"])
    other = toy(tmp_path / "other", root=tmp_path / "root", name="other")
    assert all(built.reused for built in other.run())


def test_a_failed_build_leaves_nothing(tmp_path):
    pipeline = toy(tmp_path)
    (tmp_path / "fail-a").touch()
    with pytest.raises(CapprovError, match="cursed"):
        pipeline.run()
    assert not pipeline.output("shard_scores", "a").location.exists()
    assert not list((tmp_path / "root/tmp").iterdir())
    with pytest.raises(NotBuilt, match=r"shard_scores\[a\]"):
        pipeline.table("scores")


def test_failed_partitions_spare_the_rest_and_each_is_named(tmp_path):
    pipeline = toy(tmp_path)
    for key in "ab":
        (tmp_path / f"fail-{key}").touch()
    with pytest.raises(CapprovError, match=r"\[a\]: shard a is cursed\n.*\[b\]: shard b is cursed"):
        pipeline.run()
    assert [output.exists for output in pipeline.outputs("shard_scores")] == [False, False, True]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_detected_not_read_and_a_rerun_repairs_it(tmp_path, damage):
    pipeline = toy(tmp_path)
    pipeline.run()
    DAMAGE[damage](pipeline.output("shard_scores", "b").location)
    with pytest.raises(DamagedOutput, match=r"is damaged.*shard_scores\[b\]"):
        toy(tmp_path).table("scores")
    assert len(list((tmp_path / "root/damaged").iterdir())) == 1
    builds(tmp_path)
    pipeline.run()
    assert (pipeline.table("scores")["score"].to_pylist(), builds(tmp_path)) == ([1, 2, 3], ["b"])


@pytest.mark.parametrize("stage", ["words", "total"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: (path.parent / "receipt.json").unlink()])
def test_a_rerun_finds_damage_that_nothing_has_read(tmp_path, stage, damage):
    pipeline = toy(tmp_path)
    pipeline.run()
    expected = pipeline.table(stage)
    damage(pipeline.output(stage).location / f"{stage}.parquet")
    assert [built.output.stage for built in toy(tmp_path).run() if not built.reused] == [stage]
    assert toy(tmp_path).table(stage) == expected


def test_a_newer_format_is_refused(tmp_path):
    pipeline = toy(tmp_path)
    pipeline.run()
    receipt = pipeline.output("total").location / "receipt.json"
    receipt.write_text(json.dumps({"format": 2}))
    with pytest.raises(CapprovError, match=r"format 2.*Upgrade capprov"):
        toy(tmp_path).run()
    assert receipt.exists()
    (tmp_path / "root/store.json").write_text('{"format": 2}')
    with pytest.raises(CapprovError, match=r"store\.json: the store has format 2"):
        Store(tmp_path / "root")


def test_racing_runs_build_each_output_once(tmp_path):
    runs = [toy(tmp_path) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pipeline: pipeline.run(), runs))
    assert sorted(builds(tmp_path)) == ["a", "b", "c"]
    assert [total(pipeline) for pipeline in runs] == [6] * 4


def test_scratch_of_a_killed_job_is_swept_and_that_of_others_is_not(tmp_path):
    store = Store(tmp_path)
    dead, elsewhere = tmp_path / f"tmp/1@{socket.gethostname()}", tmp_path / "tmp/2@another-host"
    with store.scratch() as live:
        dead.mkdir()
        elsewhere.mkdir()
        with Store(tmp_path).scratch():
            assert [folder.exists() for folder in (live, dead, elsewhere)] == [True, False, True]


def test_a_checkpoint_outlives_a_failed_save_and_a_damaged_one_is_not_loaded(tmp_path):
    checkpoints = Checkpoints(tmp_path / "work")
    with checkpoints.saving("state") as path:
        path.write_text("first")
    with pytest.raises(ZeroDivisionError), checkpoints.saving("state") as path:
        path.write_text(f"second {1 / 0}")
    assert checkpoints.load("state").read_text() == "first"
    flip_a_bit(checkpoints.load("state"))
    assert checkpoints.load("state") is None


@pytest.mark.parametrize("error", [OSError(28, "full"), RuntimeError("IO Error: No space left on device")])
def test_a_full_disk_is_named_whichever_library_meets_it(tmp_path, monkeypatch, error):
    def build(*_):
        raise error

    monkeypatch.setattr(ShardScores, "build", build)
    with pytest.raises(DiskFull, match=f"{tmp_path}/root: the disk is full"):
        toy(tmp_path).run()


def test_a_moved_store_is_reused(tmp_path):
    toy(tmp_path).run()
    shutil.move(tmp_path / "root", tmp_path / "runs [1]")
    assert all(built.reused for built in toy(tmp_path, root=tmp_path / "runs [1]").run())


def test_study_names_become_distinct_file_names():
    slugs = [slug(name) for name in ("a b", "a-b", "a/b", "..", "日本", "中国")]
    assert len(set(slugs)) == len(slugs)
    assert all(name.replace("-", "").isalnum() and name.isascii() for name in slugs)
