"""The real UI and daemon, from an empty instance. The tests share them, and go on from one another in order."""

import re

import pytest
import yaml
from operations_support import (
    CAPPROV,
    find_job,
    free_port,
    launch_run,
    require,
    run_log,
    run_state,
    running,
    wait_for,
)
from playwright.sync_api import expect, sync_playwright
from support import corpus_rows, write_jsonl, write_study

from capprov import open_study
from capprov.operations.status import study_status
from capprov_assets.layout import lay_out
from capprov_assets.remote import graphql

pytestmark = pytest.mark.slow
PATIENCE = 600
"""Seconds. It only counts on a machine that is very busy."""


class Site:
    def __init__(self, folder, model):
        self.study = write_study(folder, model, analysis={"draws": 100})
        self.root, self.port = folder / "root", free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def runs(self, **filter):
        query = """query($filter: RunsFilter) { runsOrError(filter: $filter) { ... on Runs { results {
            id status tags { key value } assetSelection { path }
        } } } }"""
        return graphql(self.url, query, filter=filter)["runsOrError"]["results"]

    def edit(self, change):
        settings = yaml.safe_load(self.study.read_text())
        change(settings)
        self.study.write_text(yaml.safe_dump(settings, sort_keys=False))

    def assets(self, fields):
        nodes = graphql(self.url, f"{{ assetNodes {{ assetKey {{ path }} {fields} }} }}")["assetNodes"]
        return {node["assetKey"]["path"][0]: node for node in nodes}

    def history(self):
        nodes = self.assets("assetMaterializations(limit: 1000) { timestamp partition }")
        return {(name, *event.values()) for name, node in nodes.items() for event in node["assetMaterializations"]}

    def unsynced(self):
        return {name for name, node in self.assets("staleStatus").items() if node["staleStatus"] == "STALE"}

    def causes(self):
        """What each failing check `up_to_date` says."""
        nodes = self.assets(
            "assetChecksOrError { ... on AssetChecks { checks { name executionForLatestMaterialization {"
            " evaluation { success description } } } } }"
        )
        last = {
            name: (check["executionForLatestMaterialization"] or {}).get("evaluation")
            for name, node in nodes.items()
            for check in node["assetChecksOrError"]["checks"]
            if check["name"] == "up_to_date"
        }
        return {name: one["description"] for name, one in last.items() if one and not one["success"]}

    def not_done(self):
        """The assets that have a stage which `capprov status` does not count as done."""
        pipeline = open_study(self.study, self.root)
        undone = {stage.name for stage in study_status(pipeline) if not stage.is_done}
        return {one.name for one in lay_out(pipeline).values() if undone & set(one.stages) and not one.is_source}

    def last_run_of(self, asset):
        return next(run for run in self.runs() if {"path": [asset]} in (run["assetSelection"] or ()))

    def wait_for_backfill(self):
        query = "{ partitionBackfillsOrError(limit: 1) { ... on PartitionBackfills { results { status } } } }"

        def ending():
            [last] = graphql(self.url, query)["partitionBackfillsOrError"]["results"]
            return last["status"].startswith("COMPLETED") and last["status"]

        return wait_for(ending, "the backfill", PATIENCE)

    def ticks(self):
        job = find_job(self.url, "reaggregate")
        selector = {"repositoryLocationName": job["repositoryLocationName"], "repositoryName": job["repositoryName"]}
        query = """query($selector: ScheduleSelector!) { scheduleOrError(scheduleSelector: $selector) {
            ... on Schedule { scheduleState { ticks(limit: 100) { status skipReason runIds } } }
        } }"""
        schedule = graphql(self.url, query, selector={**selector, "scheduleName": "reaggregation"})["scheduleOrError"]
        return schedule["scheduleState"]["ticks"] if schedule else []


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    require("chromium")
    folder = tmp_path_factory.mktemp("browser")
    site = Site(folder, tiny_model)
    with running([*CAPPROV, "ui", site.study, "--root", site.root, "--port", site.port], folder / "ui.log"):
        wait_for(lambda: find_job(site.url, "run_study"), "the UI", PATIENCE)
        yield site


@pytest.fixture(scope="module")
def page(site):
    expect.set_options(timeout=PATIENCE * 200)
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=require("chromium"), args=[only_loopback])
        page = browser.new_page(base_url=site.url, viewport={"width": 1500, "height": 950})
        page.set_default_timeout(PATIENCE * 200)
        yield page
        page.screenshot(path=site.root / "last.png")
        browser.close()


def photograph(site, page, name):
    """For a person to look at."""
    page.screenshot(path=site.root / f"{name}.png")


def open_backfill(page):
    page.goto("/assets/shard_scores?view=partitions")
    page.get_by_role("button", name="Materialize").last.click()
    (dialog := page.get_by_role("dialog")).get_by_role("button", name="All", exact=True).click()
    return dialog


def launch_backfill(page):
    launch = page.get_by_role("dialog").get_by_role("button", name=re.compile("^Launch"))
    launch.click()
    expect(launch).to_be_hidden()
    page.goto("about:blank")  # an open page keeps the webserver busy


def test_one_launch_builds_the_study_from_nothing(site, page):
    page.goto("/asset-groups")
    for name in site.assets(""):
        expect(page.locator("foreignObject").get_by_text(name, exact=True)).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Materialize all").click()
    launch_backfill(page)
    assert site.wait_for_backfill() == "COMPLETED_SUCCESS"
    assert site.not_done() == set()
    runs = site.runs(pipelineName="__ASSET_JOB")
    assert len(runs) <= 5 and all("dagster/backfill" in str(run["tags"]) for run in runs)
    wait_for(lambda: not site.unsynced() and not site.causes(), "the pages to settle", PATIENCE)
    site.before = site.history()


def test_the_heatmap_shows(site, page):
    page.goto("/assets/bin_matrices")
    expect(page.get_by_text(site.assets("description")["bin_matrices"]["description"][:25]).first).to_be_visible()
    page.get_by_text("[Show Markdown]").first.click()
    heatmap = page.get_by_role("dialog").locator("img[src^='data:image/png']")
    expect(heatmap).to_be_visible()
    assert heatmap.evaluate("image => image.naturalWidth") > 200


def test_the_reports_asset_shows_the_verdicts_and_opens_the_report(site, page):
    page.goto("/assets/report")
    link = page.get_by_role("link", name=re.compile("report.html")).first
    expect(link).to_be_visible()
    for verdict in open_study(site.study, site.root).table("verdicts")["text"].to_pylist():
        expect(page.get_by_text(verdict.partition(" STUDY")[0]).first).to_be_visible()
    table = page.locator("table", has=link).last
    assert table.evaluate("table => table.offsetWidth <= table.parentNode.offsetWidth")  # or they are cut off
    photograph(site, page, "report-asset")
    with page.expect_popup() as opened:
        link.click()
    report = opened.value
    expect(report.locator("svg, canvas").first).to_be_visible()  # its scripts run
    assert report.evaluate("origin") == "null"
    photograph(site, report, "report")
    assert page.request.get(report.url).body() == (site.root / "reports/tiny/report.html").read_bytes()
    assert page.request.get(report.url.replace("report.html", "receipt.json")).status == 404
    assert "does not hold this report" in page.request.get(re.sub("/report/[^/]+", "/report/0123", report.url)).text()
    report.close()


def test_a_typo_shows_on_the_assets_and_the_graph_comes_back_once_it_is_mended(site, page):
    sound = site.study.read_text()
    site.study.write_text(sound.replace("docs_per_bin", "docs_per_bim"))
    wait_for(lambda: "Did you mean 'docs_per_bin'" in site.causes().get("report", ""), "the sensor", PATIENCE)
    graphql(site.url, 'mutation { reloadRepositoryLocation(repositoryLocationName: "capprov") { __typename } }')
    assert not site.assets("")
    site.study.write_text(sound)
    wait_for(lambda: site.assets("") and not site.causes(), "the graph", PATIENCE)


def test_an_edit_shows_what_it_outdates_and_why(site, page):
    site.edit(lambda study: study["attribution"].update(max_tokens=48))
    wait_for(lambda: "report" in site.unsynced() and site.causes().keys() == site.not_done(), "the sensor", PATIENCE)
    assert "dedup_manifest" not in site.unsynced() | site.causes().keys()
    page.goto("/assets/preconditioner?view=checks")
    expect(page.get_by_text(re.compile("max_tokens was 64 and is now 48")).first).to_be_visible()
    photograph(site, page, "cause")


def test_materializing_a_stale_asset_says_what_to_build_first(site, page):
    page.goto("/assets/report")
    page.get_by_role("button", name="Materialize").last.click()
    failed = wait_for(lambda: site.runs(pipelineName="__ASSET_JOB", statuses=["FAILURE"]), "the run", PATIENCE)
    page.goto(f"/runs/{failed[0]['id']}?logs=type:STEP_FAILURE")
    expect(page.get_by_text(re.compile(r"It is part of the asset \w+\. Materialize all")).first).to_be_visible()


def test_a_failed_shard_shows_its_cause(site, page):
    pipeline = open_study(site.study, site.root)
    for stage in ("query_vectors", "working_set"):
        pipeline.run(stage)
    site.shards = pipeline.keys("shard_scores")[1:]
    addresses = [pipeline.output("shard_scores", shard).fingerprint for shard in site.shards]
    site.obstacles = [site.root / "locks" / f"shard_scores-{address}" for address in addresses]
    for obstacle in site.obstacles:  # a folder in the place of a shard's lock
        obstacle.mkdir(parents=True)
    open_backfill(page)
    launch_backfill(page)
    wait_for(lambda: site.last_run_of("shard_scores")["status"] == "FAILURE", "the backfill", PATIENCE)
    page.goto("/assets/shard_scores?view=partitions")
    expect(page.get_by_text("Failed (2)")).to_be_visible()
    expect(page.get_by_text("Materialized (22)")).to_be_visible()
    page.goto(f"/runs/{site.last_run_of('shard_scores')['id']}?logs=type:STEP_FAILURE")
    expect(page.get_by_text(re.compile(rf"shard_scores\[{site.shards[0]}\]: .*Is a directory")).first).to_be_visible()


def test_a_backfill_takes_only_the_failed_shards_and_the_matrices_follow(site, page):
    for obstacle in site.obstacles:
        obstacle.rmdir()
    dialog = open_backfill(page)
    dialog.get_by_text("Backfill only failed and missing partitions").click()
    expect(dialog.get_by_text("Only 2 failed and missing")).to_be_visible()
    launch_backfill(page)
    wait_for(lambda: site.last_run_of("shard_scores")["status"] == "SUCCESS", "the backfill", PATIENCE)
    tags = {tag["key"]: tag["value"] for tag in site.last_run_of("shard_scores")["tags"]}
    assert [tags[f"dagster/asset_partition_range_{end}"] for end in ("start", "end")] == site.shards
    wait_for(lambda: site.not_done() == {"report"}, "the matrices", PATIENCE)


def test_the_schedule_runs_once_and_then_skips(site):
    site.edit(lambda study: study.update(schedule={"cron": "* * * * *"}))
    wait_for(lambda: any("No input changed since" in (t["skipReason"] or "") for t in site.ticks()), "a skip", PATIENCE)
    assert [run["status"] for run in site.runs(pipelineName="reaggregate")] == ["SUCCESS"]
    assert site.not_done() == set()
    wait_for(lambda: not site.unsynced() and not site.causes(), "the pages to settle", PATIENCE)


def test_one_asset_is_materialized_after_its_source_changed(site, page):
    write_jsonl(site.study.with_name("corpus.jsonl"), corpus_rows(seed=1))
    wait_for(lambda: "dedup_manifest" in site.unsynced(), "the sensor", PATIENCE)
    wait_for(lambda: "corpus.jsonl changed" in site.causes().get("dedup_manifest", ""), "its cause", PATIENCE)
    page.goto("/assets/dedup_manifest")
    expect(page.get_by_text("Unsynced").first).to_be_visible()
    page.get_by_role("button", name="Materialize").last.click()
    wait_for(lambda: "dedup_manifest" not in site.not_done() | site.unsynced(), "the run", PATIENCE)
    assert "enriched_sidecars" in site.not_done()


def test_every_earlier_materialization_stays_with_its_own_report(site, page):
    assert site.before < site.history()
    links = site.assets("assetMaterializations { metadataEntries { ... on UrlMetadataEntry { url } } }")["report"]
    urls = [entry["url"] for event in links["assetMaterializations"] for entry in event["metadataEntries"] if entry]
    assert [page.request.get(url).status for url in set(urls)] == [200, 200]


def test_a_run_stops_when_it_is_terminated(site):
    run_id = launch_run(site.url, selector=find_job(site.url, "run_study"))
    wait_for(lambda: "ExecutionStepSuccessEvent" in run_log(site.url, run_id), "a step", PATIENCE)
    graphql(site.url, "mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run_id)
    wait_for(lambda: run_state(site.url, run_id) == "CANCELED", "its end", PATIENCE)
    assert "report" in site.not_done()
