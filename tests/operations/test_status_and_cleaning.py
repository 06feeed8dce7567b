import os

import pytest
from operations_support import contents, flip_a_bit, toy

from capprov import CapprovError
from capprov.operations.cleaning import find_leftovers, ledgers_named, remove_leftovers
from capprov.operations.status import study_status


def status(pipeline):
    return {stage.name: stage for stage in study_status(pipeline)}


def test_status_of_an_empty_store_makes_no_store(tmp_path):
    stages = status(toy(tmp_path))
    assert (stages["words"].missing, stages["shard_scores"].keys_known) == ([""], False)
    assert not any(stage.notes for stage in stages.values())
    assert not (tmp_path / "root").exists()


def test_status_names_the_setting_that_changed_and_what_follows(tmp_path):
    toy(tmp_path).run()
    stages = status(toy(tmp_path, seed=2))
    assert stages["words"].done == [""]
    assert stages["shard_scores"].notes == {"out of date: seed was 1 and is now 2": ["a", "b", "c"]}
    assert stages["total"].notes == {"out of date: shard_scores changed": [""]}
    with pytest.raises(CapprovError, match="not built"):
        toy(tmp_path, seed=2).table("total")


def test_status_notices_changed_inputs_and_damage_and_changes_nothing(tmp_path):
    pipeline = toy(tmp_path)
    pipeline.run()
    flip_a_bit(pipeline.output("report").location / "report.html")
    before = contents(tmp_path / "root")
    assert "report.html is damaged" in next(iter(status(pipeline)["report"].notes))
    stages = status(toy(tmp_path, words={"a": "x", "b": "other", "d": "x"}))
    assert list(stages["words"].notes) == ["out of date: shard d added; shard c removed; shard b changed"]
    assert list(stages["shard_scores"].notes) == ["may be out of date: words must be built first"]
    assert contents(tmp_path / "root") == before


def test_status_gives_a_failure_until_its_recipe_changes(tmp_path):
    (tmp_path / "fail-b").touch()
    with pytest.raises(CapprovError):
        toy(tmp_path).run()
    shards = status(toy(tmp_path))["shard_scores"]
    assert (shards.done, shards.failed, shards.missing) == (["a", "c"], ["b"], [])
    assert shards.notes == {"failed: shard b is cursed": ["b"]}
    assert status(toy(tmp_path, seed=2))["shard_scores"].failed == []


def test_cleaning_keeps_what_any_study_uses(tmp_path):
    root = tmp_path / "root"
    toy(tmp_path / "copy", root, seed=3).run()  # the same name, in another file
    toy(tmp_path / "other", root, seed=4, name="other").run()
    old = [built.output.prefix for built in toy(tmp_path, seed=1).run()[1:]]
    pipeline = toy(tmp_path, seed=2)
    pipeline.run()
    pipeline.store.files.write(f"outputs/label_predictions/{'1' * 32}/answers", b"a cache")
    leftovers = find_leftovers(pipeline.store, [])
    assert list(leftovers) == sorted(old)
    remove_leftovers(pipeline.store, leftovers, [])
    assert not any((root / name).exists() for name in old)
    for study in (pipeline, toy(tmp_path / "copy", root, seed=3), toy(tmp_path / "other", root, seed=4, name="other")):
        assert all(built.reused for built in study.run())

    forgotten = ledgers_named(pipeline.store, ["other"])
    assert len(find_leftovers(pipeline.store, forgotten)) == 5
    with pytest.raises(CapprovError, match="Did you mean 'other'"):
        ledgers_named(pipeline.store, ["others"])


def test_cleaning_keeps_the_checkpoints_and_last_results_of_an_unfinished_change(tmp_path):
    toy(tmp_path).run()
    for key in "abc":
        (tmp_path / f"fail-{key}").touch()
    pipeline = toy(tmp_path, seed=2)
    with pytest.raises(CapprovError):
        pipeline.run()
    with pipeline.output("shard_scores", "a").checkpoints.saving("state") as path:
        path.write_text("half")
    assert find_leftovers(pipeline.store, []) == {}


def test_cleaning_leaves_the_files_of_a_user_whose_folder_is_the_root(tmp_path):
    pipeline = toy(tmp_path)
    scratch = f"tmp/{'0' * 32}@another-host"
    for folder in ("outputs/figures/final", "work/draft", "damaged/scans", "tmp/notes", "tmp/me@home", scratch):
        pipeline.store.files.write(f"{folder}/file", b"x")
        for name in (f"{folder}/file", folder):
            os.utime(pipeline.store.root / name, (0, 0))
    assert list(find_leftovers(pipeline.store, [])) == [scratch]


def test_remembered_exact_scores_go_with_the_last_study_that_has_any(tmp_path):
    (pipeline := toy(tmp_path)).ledger.update("exact_scores", "alpha", built="1" * 32)
    pipeline.store.write_ref("exact/some", {"document": 0.5})
    assert find_leftovers(pipeline.store, []) == {}
    leftovers = find_leftovers(pipeline.store, forgotten := ledgers_named(pipeline.store, ["tiny"]))
    remove_leftovers(pipeline.store, leftovers, forgotten)
    assert list(leftovers) == ["refs/exact"] and pipeline.store.read_ref("exact/some") is None
