"""The real UI and daemon, from an empty instance. The tests share them, and go on from one another in order."""

import re

import pytest
from operations_support import CAPPROV, find_job, free_port, require, run_state, running, wait_for
from playwright.sync_api import expect, sync_playwright
from support import write_study

from capprov import open_study
from capprov_assets.remote import graphql

pytestmark = pytest.mark.slow
PATIENCE = 600
"""Seconds. It only counts on a machine that is very busy."""


class Site:
    def __init__(self, folder, model):
        self.study = write_study(folder, model, schedule={"cron": "* * * * *"})
        self.root, self.port = folder / "root", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # Addresses do not depend on the store, so a rehearsal tells where to put a folder in the way of two shards.
        rehearsal = open_study(self.study, folder / "rehearsal")
        rehearsal.run("query_vectors")
        rehearsal.run("working_set")
        self.shards = rehearsal.keys("shard_scores")[1:]
        addresses = [rehearsal.output("shard_scores", shard).fingerprint for shard in self.shards]
        self.obstacles = [self.root / "locks" / f"shard_scores-{address}" for address in addresses]
        for obstacle in self.obstacles:
            obstacle.mkdir(parents=True)

    def runs(self, **filter):
        query = """query($filter: RunsFilter) { runsOrError(filter: $filter) { ... on Runs { results {
            id status tags { key value } assetSelection { path }
        } } } }"""
        return graphql(self.url, query, filter=filter)["runsOrError"]["results"]

    def ticks(self):
        job = find_job(self.url, "reaggregate")
        selector = {"repositoryLocationName": job["repositoryLocationName"], "repositoryName": job["repositoryName"]}
        query = """query($selector: ScheduleSelector!) { scheduleOrError(scheduleSelector: $selector) {
            ... on Schedule { scheduleState { ticks(limit: 100) { status skipReason runIds } } }
        } }"""
        schedule = graphql(self.url, query, selector={**selector, "scheduleName": "reaggregation"})["scheduleOrError"]
        return schedule["scheduleState"]["ticks"]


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
        page = browser.new_page(base_url=site.url, viewport={"width": 1500, "height": 1000})
        page.set_default_timeout(PATIENCE * 200)
        yield page
        page.screenshot(path=site.root / "last.png")
        browser.close()


def test_one_click_runs_the_study_and_a_failed_shard_shows_its_cause(site, page):
    page.goto("/locations/capprov/jobs/run_study/playground")
    page.get_by_role("button", name="Launch Run").click()
    page.wait_for_url(re.compile("/runs/"))
    run_id = re.search(r"/runs/([\w-]+)", page.url)[1]
    page.goto("about:blank")
    wait_for(lambda: run_state(site.url, run_id) == "FAILURE", "the study", PATIENCE)
    page.goto("/assets/shard_scores?view=partitions")
    expect(page.get_by_text("Failed (2)")).to_be_visible()
    expect(page.get_by_text("Materialized (1)")).to_be_visible()
    [failed] = [run for run in site.runs(statuses=["FAILURE"]) if run["id"] != run_id]
    page.goto(f"/runs/{failed['id']}?logs=type:STEP_FAILURE")
    expect(page.get_by_text(re.compile(rf"shard_scores\[{site.shards[0]}\]: .*Is a directory")).first).to_be_visible()


def test_a_backfill_takes_only_the_failed_shards(site, page):
    for obstacle in site.obstacles:
        obstacle.rmdir()
    page.goto("/assets/shard_scores?view=partitions")
    page.get_by_role("button", name="Materialize").last.click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="All", exact=True).click()
    dialog.get_by_text("Backfill only failed and missing partitions").click()
    expect(dialog.get_by_text("Only 2 failed and missing")).to_be_visible()
    dialog.get_by_role("button", name="Launch backfill").click()
    expect(dialog).to_be_hidden()
    page.goto("about:blank")

    def backfilled():
        tagged = [(run, {tag["key"]: tag["value"] for tag in run["tags"]}) for run in site.runs()]
        return [(tags["dagster/partition"], run["status"]) for run, tags in tagged if "dagster/backfill" in tags]

    wait_for(lambda: [state for _, state in backfilled()].count("SUCCESS") >= 2, "the backfill", PATIENCE)
    assert sorted(shard for shard, _ in backfilled()) == sorted(site.shards)
    page.goto("/assets/shard_scores?view=partitions")
    expect(page.get_by_text("Materialized (3)")).to_be_visible()
    page.goto("about:blank")


def test_the_schedule_runs_once_and_then_skips(site):
    wait_for(lambda: any("No input changed since" in (t["skipReason"] or "") for t in site.ticks()), "a skip", PATIENCE)
    assert [run["status"] for run in site.runs(pipelineName="reaggregate")] == ["SUCCESS"]
    assert [tick["status"] for tick in site.ticks() if tick["runIds"]] == ["SUCCESS"]
    assert (site.root / "reports/tiny/report.html").exists()


def test_the_heatmap_shows(site, page):
    page.goto("/assets/bin_matrices")
    page.get_by_text("[Show Markdown]").first.click()
    heatmap = page.get_by_role("dialog").locator("img[src^='data:image/png']")
    expect(heatmap).to_be_visible()
    assert heatmap.evaluate("image => image.naturalWidth") > 200


def test_after_an_edit_of_the_study_old_scores_no_longer_show_as_done(site, page):
    site.study.write_text(site.study.read_text().replace("max_tokens: 64", "max_tokens: 32"))
    wait_for(lambda: site.runs(pipelineName="refresh_assets", statuses=["SUCCESS"]), "the sensor", PATIENCE)
    page.goto("/assets/shard_scores?view=partitions")
    expect(page.get_by_text("Missing (3)")).to_be_visible()
