"""A study over one axis of the user's own, whose printed advice is followed word for word."""

import csv
import re
import shlex
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
from decisions_support import TOPICS, documents, planted_study
from report_support import colliding_texts, in_view, open_everything, report_page
from typer.testing import CliRunner

from capprov import open_study
from capprov.messages.advice import on_this_study
from capprov.operations.previews import study_report_inputs
from capprov.operations.summary import study_place
from capprov.report.verdicts import verdict_of, verdicts_text
from capprov.stages.example import STUDY_FILE
from capprov_assets.cli import app

SOURCES = {f"{topic} {format}": topic for topic in list(TOPICS)[:3] for format in ("short", "long")}


def typed(line, folder):
    with chdir(folder):
        done = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("advice")


@pytest.fixture(scope="module")
def study(folder, tiny_model):
    rows = [row for row in documents() if row.get("topic") in SOURCES.values()]
    rows = [{"id": row["id"], "text": row["text"], "source": f"{row['topic']} {row['format']}"} for row in rows]
    labels = {"topic": "source", "format": None, "taxonomy": {"topics": list(SOURCES)}}
    sections = {"labels": labels, "sample": {"docs_per_bin": 8}, "evaluation": {"enabled": False}}
    (folder / "my study").mkdir()
    return planted_study(folder / "my study", tiny_model, folder / "the store", rows, **sections)


@pytest.fixture(scope="module")
def printed(study, folder):
    return typed("capprov run 'my study/study.yaml' --root 'the store'", folder)


def test_a_run_ends_with_a_ranked_table_in_the_users_word(study, printed):
    header, *rows = (re.split(r"\s{2,}", line.strip()) for line in printed.split("\nalpha\n")[1].splitlines()[:7])
    assert header == ["rank", "source", "z by gradients", "clear of noise", "z by word counts"]
    maps, words = (study.table(name).to_pandas() for name in ("bin_matrices", "rival_maps"))
    ranked = (
        maps.merge(words, on=["benchmark", "bin_id"])
        .query("benchmark == 'alpha'")
        .sort_values("zscore", ascending=False)
    )
    assert [row[1] for row in rows] == [list(SOURCES)[bin_id - 1] for bin_id in ranked.bin_id]
    assert [float(row[4]) for row in rows] == pytest.approx(list(ranked.words_z), abs=0.051)
    assert re.search(r"Supported by +Sources?: rivers", printed)
    assert not re.search(r"\b(topics?|bins?)\b(?!:)|× All", printed, re.IGNORECASE)


def test_each_printed_mixture_gives_more_weight_to_what_the_verdict_names(printed, folder):
    commands = re.findall(r"^ +(capprov mix .*)", printed, re.MULTILINE)
    for command, source in zip(commands, ("rivers", "gardens"), strict=True):
        for _ in range(2):  # it can be typed again
            typed(command, folder)
        lines = (folder / shlex.split(command)[-1]).read_text().splitlines()
        rows = [row for row in csv.DictReader(lines) if source in row["topic"]]
        assert sum(float(row["weight"]) for row in rows) > 1.3 * sum(float(row["natural_weight"]) for row in rows)


def test_the_advised_unlearning_is_a_valid_study_that_costs_what_was_said(study, printed, folder):
    assert "unlearning:" not in printed and "give it `evaluation: {enabled: true}`" in printed
    inputs = study_report_inputs(study)
    able = replace(inputs, read=lambda table: [] if table == "benchmark_gate" else inputs.read(table))
    printed = on_this_study(verdicts_text(able, [verdict_of(able, "alpha")]), *study_place(study))
    before = study.file.read_text()
    try:
        study.file.write_text(before + re.findall(r"^ +(unlearning: .*)", printed, re.MULTILINE)[0])
        assert "unlearning_runs" in typed(re.findall(r"`(capprov plan .*?)`", printed)[0], folder)
        advised = open_study(study.file, study.store.root)
        advised.run("unlearning_plan")
    finally:
        study.file.write_text(before)
    most_tokens = len(advised.table("unlearning_plan")) * 100 * 32 * 128
    assert int(re.findall(r"about (\d+) million tokens", printed)[0]) == pytest.approx(most_tokens / 1e6, abs=1)


def test_only_the_built_in_example_goes_without_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert on_this_study("capprov mix STUDY --target a", *study_place(open_study())) == "capprov mix --target a"
    (tmp_path / "mine.yaml").write_text(STUDY_FILE.read_text())
    place = study_place(open_study("mine.yaml", "other"))
    assert on_this_study("capprov mix STUDY", *place) == "capprov mix mine.yaml --root other"


def test_a_reader_links_to_a_bar_goes_back_finds_the_evidence_and_copies_a_command(study, printed):
    with report_page(study, file=Path(printed.splitlines()[-1].removeprefix("Report: "))) as page:
        figure, chosen = page.locator("#map-alpha figure.explored"), page.locator("#map-alpha .chosen-cell")
        labels = [text for text in figure.locator("svg text").all_text_contents() if text in SOURCES]
        assert labels[0].startswith("rivers") and figure.locator(".mark-rule.role-mark line").count() == len(SOURCES)
        for name in ("markets long", "gardens short"):
            (label := figure.locator("svg text", has_text=name)).scroll_into_view_if_needed()
            box = label.bounding_box()
            page.mouse.click(box["x"] + box["width"] + 150, box["y"] + box["height"] / 2)
            chosen.filter(has_text=f"{name}: z =").wait_for()
        page.go_back()
        chosen.filter(has_text="markets long: z =").wait_for()
        page.reload()
        chosen.filter(has_text="markets long: z =").wait_for()

        page.get_by_role("link", name="Noise", exact=True).first.click()
        page.wait_for_function("() => Math.abs(document.querySelector('#trust').getBoundingClientRect().top) < 9")
        assert in_view(page.locator("#trust h2")) and page.locator("#figure-reliability svg").is_visible()
        page.get_by_role("navigation").get_by_role("link", name="What does the corpus hold?").click()
        page.get_by_role("img", name="The corpus by source").locator("svg").wait_for()

        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.locator(".copyable", has_text="capprov mix").first.get_by_role("button").click()
        assert page.evaluate("navigator.clipboard.readText()") == re.findall(r"capprov mix .*", printed)[0]
        open_everything(page)
        assert colliding_texts(page) == []
        assert not re.search(r"\b([Tt]opics?|[Bb]ins?|All)\b(?!:)", page.locator("#answer, #maps").first.inner_text())
