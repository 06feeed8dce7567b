"""What the instance says of each asset after edits. `test_browser.py` sees the same through the real UI."""

import json
import re

import dagster as dg
import pytest
from dagster._core.asset_graph_view.asset_graph_view import AssetGraphView
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from operations_support import ShardScores, Total, builds, definitions, execute, materialize, shown, toy

from capprov import CapprovError
from capprov.graph import Input
from capprov.stages import all_stages
from capprov_assets.commands.run import run_locally
from capprov_assets.records import StudySurvey
from capprov_resources import StudyResource
from capprov_resources.instance import instance_home, open_instance

ASSETS = ["shard_scores", "total", "report"]


def causes(pipeline):
    """What each failing check `up_to_date` says."""
    with open_instance(pipeline.store) as instance:
        last = {
            name: instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(dg.AssetKey(name), "up_to_date"))
            for name in ASSETS
        }
    return {name: one.evaluation.description for name, one in last.items() if one and not one.evaluation.passed}


def unsynced(pipeline):
    """By Dagster's own rule, which gives the UI its badges."""
    loaded = definitions(pipeline)
    with open_instance(pipeline.store) as instance:
        view = AssetGraphView.for_test(loaded, instance)
        rule = CachingStaleStatusResolver(instance, loaded.resolve_asset_graph(), view)
        parts = [*(("shard_scores", key) for key in "abc"), ("total", None), ("report", None)]
        return {key or name for name, key in parts if rule.get_status(dg.AssetKey(name), key).name != "FRESH"}


def history(pipeline):
    with open_instance(pipeline.store) as instance:
        pages = [instance.fetch_materializations(dg.AssetKey(name), 1000) for name in ASSETS]
    return {record.storage_id for page in pages for record in page.records}


class Daemon:
    """Ticks the sensor of definitions that were loaded once, and runs what it asks for."""

    def __init__(self, pipeline):
        self.sensor, self.cursor = definitions(pipeline).resolve_sensor_def("study_changes"), None

    def tick(self, pipeline, study=None):
        resources = {"study": study or definitions(pipeline).resources["study"]}
        with dg.build_sensor_context(open_instance(pipeline.store), self.cursor, resources=resources) as context:
            tick = self.sensor.evaluate_tick(context)
            for event in tick.asset_events:
                context.instance.report_runless_asset_event(event)
        self.cursor = tick.cursor
        return tick

    def renews(self, pipeline):
        return bool(self.tick(pipeline).run_requests) and execute(pipeline, "refresh_assets").success


def test_a_changed_corpus_outdates_what_follows_with_its_cause_and_erases_nothing(tmp_path):
    run_locally(toy(tmp_path))
    assert (unsynced(toy(tmp_path)), causes(toy(tmp_path))) == (set(), {})
    before = history(toy(tmp_path))
    execute(pipeline := toy(tmp_path, words={"a": "x", "b": "longer", "c": "xxx"}), "refresh_assets")
    assert unsynced(pipeline) == {"a", "b", "c"}
    assert causes(pipeline).keys() == set(ASSETS)
    assert causes(pipeline)["shard_scores"].startswith("words: out of date: shard b changed")
    builds(tmp_path)
    assert materialize(toy(tmp_path), "shard_scores", first="a", last="d").success
    assert builds(tmp_path) == ["b"]
    assert unsynced(pipeline) == {"total"}
    assert materialize(toy(tmp_path), "total", "report").success
    recorded = history(pipeline)
    execute(toy(tmp_path), "refresh_assets")
    assert (unsynced(pipeline), causes(pipeline)) == (set(), {})
    assert before < recorded == history(pipeline)


def test_what_a_notebook_built_is_recorded_and_an_edit_taken_back_adds_no_event(tmp_path):
    toy(tmp_path).run()
    daemon = Daemon(toy(tmp_path))
    assert daemon.renews(toy(tmp_path))
    recorded = history(toy(tmp_path))
    assert not daemon.renews(toy(tmp_path))
    assert daemon.renews(edited := toy(tmp_path, seed=2))
    assert unsynced(edited) == {"a", "b", "c", "total", "report"}
    assert "seed was 1 and is now 2" in causes(edited)["shard_scores"]
    assert daemon.renews(toy(tmp_path))
    assert (unsynced(toy(tmp_path)), causes(toy(tmp_path))) == (set(), {})
    assert history(toy(tmp_path)) == recorded


def test_going_back_to_stored_results_records_them_and_renews_the_copy_of_the_report(tmp_path):
    toy(tmp_path, seed=3).run()
    run_locally(toy(tmp_path))
    assert Daemon(toy(tmp_path)).renews(pipeline := toy(tmp_path, seed=3))
    assert (tmp_path / "root/reports/tiny/report.html").read_text() == "<p>18</p>"
    assert unsynced(pipeline) == set()


def test_an_asset_is_no_longer_red_once_the_edit_that_broke_it_is_taken_back(tmp_path):
    def last_run_failed():
        with open_instance(pipeline.store) as instance:
            [record] = instance.get_asset_records([dg.AssetKey("total")])
            run = instance.get_run_by_id(record.asset_entry.last_run_id or "")
        return bool(run and run.is_failure)

    run_locally(pipeline := toy(tmp_path))
    (tmp_path / "fail-b").touch()
    assert not materialize(toy(tmp_path, seed=2), "shard_scores", first="b").success
    assert not materialize(toy(tmp_path, seed=2), "total").success
    assert (shown(pipeline)["b"], last_run_failed()) == ("FAILED", True)
    assert Daemon(pipeline).renews(toy(tmp_path))
    assert (shown(pipeline)["b"], last_run_failed()) == ("MATERIALIZED", False)


def test_the_sensor_follows_each_run_but_its_own(tmp_path):
    daemon = Daemon(toy(tmp_path))
    run_locally(toy(tmp_path))
    assert [daemon.renews(toy(tmp_path)) for _ in range(2)] == [True, False]
    materialize(toy(tmp_path), "total")
    assert [daemon.renews(toy(tmp_path)) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("until", ["words", None])
def test_a_mistake_in_the_study_file_shows_on_every_asset_until_it_is_mended(tmp_path, until):
    run_locally(pipeline := toy(tmp_path), until)
    (daemon := Daemon(pipeline)).renews(pipeline)
    pipeline.file.write_text(pipeline.file.read_text().replace("docs_per_bin", "docs_per_bim"))
    real = StudyResource(path=str(pipeline.file), root=str(pipeline.store.root))
    assert [len(daemon.tick(pipeline, real).asset_events) for _ in range(2)] == [3, 0]
    assert all("Did you mean 'docs_per_bin'" in causes(pipeline)[name] for name in ASSETS)
    assert daemon.renews(toy(tmp_path))
    assert all(cause.endswith("is not built.") and until for cause in causes(pipeline).values())


def test_a_run_that_does_not_look_at_the_inputs_does_not_forget_that_they_changed(tmp_path):
    run_locally(toy(tmp_path))
    (tmp_path / "words.json").write_text(json.dumps({"a": "x", "b": "longer", "c": "xxx"}))
    execute(toy(tmp_path), "refresh_assets")
    materialize(toy(tmp_path), "total")
    assert "total" in causes(toy(tmp_path))


def tick_schedule(folder, score=False, **sections):
    """The job that it launches, or else why it skips."""
    loaded = definitions(pipeline := toy(folder, schedule={"cron": "@daily", "score": score}, **sections))
    schedule = loaded.resolve_schedule_def("reaggregation")
    with dg.build_schedule_context(open_instance(pipeline.store), resources=loaded.resources) as context:
        result = schedule.evaluate_tick(context)
    return schedule.job_name if result.run_requests else result.skip_message


@pytest.mark.parametrize("score", [False, True])
def test_the_schedule_scores_changed_inputs_only_if_the_study_says_so(tmp_path, score):
    run_locally(toy(tmp_path))
    assert tick_schedule(tmp_path, score).startswith("No input changed since")
    execute(toy(tmp_path, words={"a": "y"}), "refresh_assets")
    assert tick_schedule(tmp_path, score).startswith("run_study" if score else "The corpus changed")


def test_a_schedule_that_scores_does_not_pay_for_a_failure_at_every_tick(tmp_path):
    assert tick_schedule(tmp_path, score=True) == "run_study"
    (tmp_path / "fail-b").touch()
    execute(toy(tmp_path), "run_study")
    assert "shard b is cursed" in tick_schedule(tmp_path, score=True)
    assert tick_schedule(tmp_path, score=True, seed=2) == "run_study"


@pytest.mark.parametrize("built_before", [False, True])
def test_nor_for_an_input_that_cannot_be_read(tmp_path, built_before):
    toy(tmp_path).run() if built_before else toy(tmp_path)
    (tmp_path / "words.json").unlink()
    for job in ("run_study", "refresh_assets"):
        execute(toy(tmp_path), job)
    assert tick_schedule(tmp_path, score=True).startswith("No input changed")


def test_the_schedule_does_not_launch_a_failing_aggregation_twice(tmp_path, monkeypatch):
    def fail(*_):
        raise CapprovError("no sum")

    toy(tmp_path).run(until="shard_scores")
    monkeypatch.setattr(Total, "build", fail)
    assert tick_schedule(tmp_path) == "reaggregate"
    assert not execute(toy(tmp_path), "reaggregate").success
    assert "total failed: no sum" in tick_schedule(tmp_path)


def test_nor_for_the_partitions_that_wait_behind_a_failed_one(tmp_path):
    class Before(ShardScores):
        name, asset, partial, tables = "before", "", False, {}

        def build(self, out):
            if self.key == "a":
                raise CapprovError("no start")
            return {}

    class After(Before):
        name = "after"
        before = Input(Before)

    execute(toy(tmp_path, more=[Before, After]), "run_study")
    assert "before failed: no start" in tick_schedule(tmp_path, score=True, more=[Before, After])


def test_nor_for_a_run_that_died_without_a_word(tmp_path):
    loaded = definitions(pipeline := toy(tmp_path, schedule={"cron": "@daily", "score": True}))
    with dg.build_schedule_context(open_instance(pipeline.store), resources=loaded.resources) as context:
        [request] = loaded.resolve_schedule_def("reaggregation").evaluate_tick(context).run_requests
        context.instance.add_run(dg.DagsterRun("run_study", status=dg.DagsterRunStatus.FAILURE, tags=request.tags))
    assert tick_schedule(tmp_path, score=True) == "Nothing has changed since the last run failed."
    assert tick_schedule(tmp_path, score=True, compute={"gpu": {"memory": "1Ti"}}) == "run_study"


def test_an_input_that_is_gone_stays_in_sight_until_it_is_back(tmp_path):
    run_locally(toy(tmp_path))
    (tmp_path / "words.json").rename(tmp_path / "away")
    execute(pipeline := toy(tmp_path), "refresh_assets")
    with open_instance(pipeline.store) as instance:
        StudySurvey(toy(tmp_path), instance).record()  # as when the UI starts
    assert "no such file" in causes(pipeline)["shard_scores"]
    (tmp_path / "away").rename(tmp_path / "words.json")
    execute(toy(tmp_path), "refresh_assets")
    assert (causes(pipeline), unsynced(pipeline)) == ({}, set())


def test_a_study_without_a_cron_has_no_schedule(tmp_path):
    assert not definitions(toy(tmp_path)).schedules


def test_a_check_that_follows_its_materialization_at_once_is_not_stamped_before_it(tmp_path):
    run_locally(pipeline := toy(tmp_path))
    with open_instance(pipeline.store) as instance:
        [built] = instance.fetch_materializations(key := dg.AssetKey("total"), limit=1).records
        checked = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(key, "up_to_date"))
    assert built.timestamp < checked.create_timestamp


@pytest.mark.parametrize("partial", [False, True])
def test_the_totals_follow_a_backfill_once_every_shard_that_they_need_is_up_to_date(tmp_path, partial):
    def requested():
        nonlocal cursor
        execute(pipeline := toy(tmp_path, attribution={"allow_partial": partial}), "refresh_assets")
        with open_instance(pipeline.store) as instance:
            result = dg.evaluate_automation_conditions(definitions(pipeline), instance, cursor=cursor)
        cursor = result.cursor
        return result.total_requested

    cursor = None
    toy(tmp_path, seed=2).run()
    assert requested() == 0
    (tmp_path / "fail-b").touch()
    materialize(toy(tmp_path), "shard_scores", first="a", last="d")
    assert [requested(), requested()] == [partial, 0]
    (tmp_path / "fail-b").unlink()
    materialize(toy(tmp_path), "shard_scores", first="b")
    assert [requested(), requested()] == [1, 0]


@pytest.mark.parametrize(
    "line",
    [
        "instance_class: {module: capprov_resources.instance_internals, class: StudyInstance}\n",
        "instance_class:\n  module: capprov_resources.instance_internals\n  class: StudyInstance\n",
    ],
)
def test_an_instance_that_names_the_class_of_a_release_keeps_its_other_settings(tmp_path, line):
    pipeline, own = toy(tmp_path), "concurrency: {runs: {max_concurrent_runs: 3}}  # mine\n"
    settings = instance_home(pipeline.store) / "dagster.yaml"
    settings.write_text(line + own)
    with open_instance(pipeline.store) as instance:
        assert type(instance) is dg.DagsterInstance
    assert settings.read_text() == own


def test_each_stage_opens_with_a_whole_sentence():
    """The graph shows only the start of the first line, so what a row is comes later."""
    for stage in all_stages():
        assert re.fullmatch(r"(?!One row)[A-Z]\S* (\S+ ){2,}\S+\.", (stage.__doc__ or "").splitlines()[0]), stage.name
