import asyncio
import signal
from contextlib import suppress
from pathlib import Path

import dagster as dg
import pytest
from operations_support import (
    ShardScores,
    Total,
    Words,
    builds,
    execute,
    failure_of,
    flip_a_bit,
    materialize,
    shown,
    total,
    toy,
)

from capprov import CapprovError, Pipeline
from capprov.files.storage import DiskFull
from capprov.graph import Input, Stage
from capprov.operations.summary import closing_words, problems, tally
from capprov_assets import automation
from capprov_assets.automation import frozen_stages
from capprov_assets.commands.run import run_locally
from capprov_assets.metadata import first_rows
from capprov_resources.instance import open_instance

PARTIAL = {"attribution": {"allow_partial": True}}


def reason_to_skip(pipeline):
    return automation.reason_to_skip(pipeline, frozen_stages(pipeline))


def latest(pipeline, name):
    with open_instance(pipeline.store) as instance:
        event = instance.get_latest_materialization_event(dg.AssetKey(name))
    return event and event.asset_materialization


def test_a_run_records_every_partition_and_a_second_builds_nothing(tmp_path, capfd):
    pipeline = toy(tmp_path, words={"a": "x", "b": "![x](y)|"})
    words = closing_words(pipeline, run_locally(pipeline).complete)[-1]
    assert total(pipeline) == 9
    assert shown(pipeline) == {"a": "MATERIALIZED", "b": "MATERIALIZED"}
    assert words.endswith(f"Report: {tmp_path}/root/reports/tiny/report.html")
    assert (tmp_path / "root/reports/tiny/report.html").read_text() == "<p>9</p>"
    assert "tokens per second 1,234" in capfd.readouterr().err
    metadata = latest(pipeline, "total").metadata
    assert metadata["dagster/row_count"].value == 1
    assert [column.description for column in metadata["dagster/column_schema"].value.columns] == [
        "The sum of the scores."
    ]
    assert "| 9 |" in metadata["preview"].value
    assert r"| b | \!\[x\](y)\| |" in first_rows(pipeline.output("words"), "words")
    builds(tmp_path)
    assert tally(run_locally(toy(tmp_path))) == "Recomputed nothing: all 5 outputs were reused."
    assert builds(tmp_path) == []


def test_a_failed_partition_spares_the_others_and_is_all_that_a_rerun_builds(tmp_path):
    pipeline = toy(tmp_path)
    (tmp_path / "fail-b").touch()
    outcome = run_locally(pipeline)
    assert problems(outcome).startswith("shard_scores[b]: shard b is cursed\nNot reached: total, report.")
    assert shown(pipeline) == {"a": "MATERIALIZED", "b": None, "c": "MATERIALIZED"}
    assert builds(tmp_path) == ["a", "b", "c"]
    (tmp_path / "fail-b").unlink()
    assert not run_locally(toy(tmp_path)).failures
    assert builds(tmp_path) == ["b"]
    assert set(shown(pipeline).values()) == {"MATERIALIZED"}


def test_allow_partial_goes_on_past_a_failed_shard(tmp_path):
    pipeline = toy(tmp_path, **PARTIAL)
    (tmp_path / "fail-b").touch()
    outcome = run_locally(pipeline)
    assert [failure.key for failure in outcome.failures] == ["b"]
    assert "report" in outcome.complete
    assert total(pipeline) == 4


def test_a_blocking_check_stops_what_follows_on_every_run(tmp_path):
    for _ in range(2):
        outcome = run_locally(toy(tmp_path, words={"a": ""}))
        assert problems(outcome).startswith("total: failed the check positive: It is 0.\nNot reached: report.")


def test_a_broken_input_stops_the_run_though_an_old_listing_exists(tmp_path):
    toy(tmp_path).run()
    (tmp_path / "words.json").unlink()
    pipeline = toy(tmp_path)
    outcome = run_locally(pipeline)
    assert problems(outcome).startswith(f"words: {tmp_path}/words.json: no such file")
    assert closing_words(pipeline, outcome.complete) == []


def test_a_rerun_rebuilds_a_damaged_output(tmp_path, monkeypatch):
    pipeline = toy(tmp_path)
    pipeline.run(until="shard_scores")
    flip_a_bit(pipeline.output("shard_scores", "b").location / "scores.parquet")
    monkeypatch.setattr("capprov.store.store._SMALL_FILE_BYTES", 0)  # as for a large file, only a reader finds it
    builds(tmp_path)
    assert not run_locally(pipeline).failures
    assert (total(pipeline), builds(tmp_path)) == (6, ["b"])


def test_ctrl_c_ends_the_run_even_if_a_library_wraps_it(tmp_path, monkeypatch):
    def interrupted(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException as interrupt:
            raise RuntimeError("Query interrupted") from interrupt

    monkeypatch.setattr(ShardScores, "build", interrupted)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores Ctrl-C
    try:
        with pytest.raises(KeyboardInterrupt):
            run_locally(toy(tmp_path))
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_reaggregation_uses_new_scores_and_never_makes_any(tmp_path):
    pipeline = toy(tmp_path, **PARTIAL)
    assert "words is not complete" in reason_to_skip(pipeline)
    pipeline.run(until="words")
    pipeline.build("shard_scores", "a")
    builds(tmp_path)
    assert frozen_stages(pipeline) == {"words", "shard_scores"}
    assert reason_to_skip(pipeline) is None
    assert execute(pipeline, "reaggregate").success
    assert (total(pipeline), builds(tmp_path)) == (1, [])
    assert reason_to_skip(toy(tmp_path, **PARTIAL)).startswith("No input changed since")
    pipeline.build("shard_scores", "c")
    assert reason_to_skip(toy(tmp_path, **PARTIAL)) is None
    assert "shard_scores is not complete" in reason_to_skip(toy(tmp_path))


def test_the_schedule_skips_what_would_fail_at_every_tick(tmp_path):
    pipeline = toy(tmp_path, words={"a": ""})
    run_locally(pipeline)
    assert "total failed the check positive: It is 0." in reason_to_skip(pipeline)


def test_reaggregation_takes_in_a_shard_that_is_scored_meanwhile(tmp_path, monkeypatch):
    pipeline, other, build = toy(tmp_path, **PARTIAL), toy(tmp_path, **PARTIAL), Total.build
    pipeline.run(until="words")
    pipeline.build("shard_scores", "a")

    def overtaken(*arguments):
        facts = build(*arguments)
        other.build("shard_scores", "c")
        return facts

    monkeypatch.setattr(Total, "build", overtaken)
    execute(pipeline, "reaggregate")
    assert (tmp_path / "root/reports/tiny/report.html").read_text() == "<p>4</p>"


def test_materializing_the_report_renews_its_copy(tmp_path):
    pipeline = toy(tmp_path)
    pipeline.run(until="total")
    assert materialize(pipeline, "report").success
    assert (tmp_path / "root/reports/tiny/report.html").read_text() == "<p>6</p>"


def test_a_terminated_local_run_starts_no_other_step(tmp_path):
    class Aside(Stage):
        name = "aside"
        words = Input(Words)

        def build(self, out):
            started.append(self.name)
            raise dg.DagsterExecutionInterruptedError

    class Beside(Aside):
        name = "beside"

    started = []
    with suppress(dg.DagsterExecutionInterruptedError):
        execute(toy(tmp_path, more=(Aside, Beside)), "run_study")
    assert len(started) == 1


def through_dagster(pipeline):
    """A damaged input fails the run that finds it, and the next builds it again."""
    result = execute(pipeline, "run_study")
    causes = [event.step_failure_data.error.message for event in result.get_step_failure_events()]
    if any("damaged" in cause for cause in causes):
        through_dagster(pipeline)
    elif "report" not in {event.step_key for event in result.get_step_success_events()}:
        raise CapprovError("\n".join(causes))


@pytest.mark.parametrize("run", [Pipeline.run, through_dagster])
def test_a_notebook_and_dagster_treat_failures_damage_and_partial_waves_alike(tmp_path, monkeypatch, run):
    class Aside(Stage):
        name = "aside"
        words = Input(Words)

        def build(self, out):
            return {}

    pipeline = toy(tmp_path, more=[Aside])
    (tmp_path / "fail-b").touch()
    with pytest.raises(CapprovError, match=r"shard_scores\[b\]: shard b is cursed"):
        run(pipeline)
    assert builds(tmp_path) == ["a", "b", "c"] and pipeline.output("aside").exists

    run(pipeline := toy(tmp_path, **PARTIAL))
    assert (total(pipeline), builds(tmp_path)) == (4, ["b"])

    (tmp_path / "fail-b").unlink()
    flip_a_bit(pipeline.output("shard_scores", "c").location / "scores.parquet")
    monkeypatch.setattr("capprov.store.store._SMALL_FILE_BYTES", 0)
    run(pipeline := toy(tmp_path))
    assert (total(pipeline), builds(tmp_path)) == (6, ["b", "c"])


def test_an_asset_and_the_schedule_wait_for_what_the_walk_waits_for(tmp_path):
    pipeline = toy(tmp_path)
    pipeline.run(until="words")
    said = failure_of(materialize(pipeline, "total"))
    assert "shard_scores[a] is not built" in said and "part of the asset shard_scores. Materialize all" in said
    pipeline.run()
    assert reason_to_skip(pipeline).startswith("No input changed since")
    flip_a_bit(pipeline.output("total").location / "total.parquet")
    assert reason_to_skip(toy(tmp_path)) is None


@pytest.mark.parametrize("run", [Pipeline.run, through_dagster])
def test_a_timeout_is_no_interrupt(tmp_path, monkeypatch, run):
    def build(self, out, usual=ShardScores.build):
        return asyncio.run(asyncio.wait_for(asyncio.sleep(9), 0.01)) if self.key == "a" else usual(self, out)

    monkeypatch.setattr(ShardScores, "build", build)
    with pytest.raises(CapprovError, match=r"shard_scores\[a\]: TimeoutError"):
        run(toy(tmp_path))
    assert builds(tmp_path) == ["b", "c"]


def test_allow_partial_does_not_hide_a_full_disk(tmp_path, monkeypatch):
    def build(self, out, usual=ShardScores.build):
        return Path("/dev/full").write_text("x") if self.key == "b" else usual(self, out)

    monkeypatch.setattr(ShardScores, "build", build)
    with pytest.raises(DiskFull):
        toy(tmp_path, **PARTIAL).run()
