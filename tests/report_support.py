"""A report's inputs from simulated scores, and a study's report in a real browser."""

import shutil
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import pytest
from analysis_support import evidence_of, simulate

from capprov.analysis.maps import Bins
from capprov.analysis.support import stability_tables
from capprov.report.sections import ReportInputs
from capprov.study import Study
from capprov.study.taxonomy import WEB_ORGANIZER

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


BINS = Bins.of(WEB_ORGANIZER)
BLOG, TUTORIAL = (WEB_ORGANIZER.bins.index(pair) for pair in [("social_life", "personal_blog"), ("games", "tutorial")])


def planted(seed, sizes=None, **design):
    truth = np.zeros(len(BINS))
    for position, size in (sizes or {}).items():
        truth[position] = size
    return simulate(np.random.default_rng(seed), truth, **design)


def report_of(scores, sample=None, labels=None, evaluation=None, **more):
    study = Study.model_validate(
        {
            "name": "simulated",
            "corpus": {"paths": ["corpus.jsonl"]},
            "model": {"documents": "owner/model"},
            "labels": labels or {},
            "evaluation": evaluation or {},
            "sample": sample or {},
            "attribution": {"projections": next(iter(scores.values())).shape[1]},
            "benchmarks": {name: {"kind": "jsonl", "path": "items.jsonl"} for name in scores},
        }
    )
    bins = Bins.of(study.taxonomy)
    tables = defaultdict(list, {"corpus_bins": [{"sampled": 4, "eligible": 10**9}] * len(bins), **more})
    tables["corpus_supply"] = tables["corpus_supply"] or [{"token_count": 28_400_000}]
    for name, own in scores.items():
        tables["bin_matrices"] += bins.rows({"doc_count": np.full(len(bins), own.shape[2])}, benchmark=name, left_out=0)
        for table, rows in stability_tables(name, evidence_of(own), bins, 200).items():
            tables[table] += rows
    return ReportInputs(study, study.taxonomy, tables.__getitem__)


@contextmanager
def report_page(pipeline, device=DESKTOP, file=None):
    """With no network. It fails if the page logs a problem or asks for any other address."""
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    problems, requests = [], []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program).new_context(offline=True, **device).new_page()
        page.set_default_timeout(180_000)
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (file or pipeline.output("report").file("report.html")).as_uri())
        page.wait_for_selector(".chart[data-state=drawn]")
        yield page
    assert (problems, set(requests)) == ([], {address}), (problems, requests)


def open_everything(page):
    page.evaluate("document.querySelectorAll('details').forEach((folded) => (folded.open = true))")
    page.wait_for_function("() => !document.querySelector('.chart:not([data-state=drawn])')")


def cell_centre(figure, topic, column, columns):
    """Where a reader would point: level with the topic's label, in that column of the grid."""
    label = figure.locator("svg text", has_text=topic).first
    label.evaluate("(label) => label.scrollIntoView({block: 'center'})")
    row, cells = (
        label.bounding_box(),
        [cell.bounding_box() for cell in figure.locator(".mark-rect.role-mark path").all()],
    )
    left, right = min(cell["x"] for cell in cells), max(cell["x"] + cell["width"] for cell in cells)
    return left + (right - left) * (column + 0.3) / columns, row["y"] + row["height"] / 2


def colliding_texts(page):
    """Pairs of upright labels that overlap in one of the page's charts."""
    return page.evaluate("""() => [...document.querySelectorAll('.chart svg')].flatMap((svg) => {
        const { figure } = svg.closest('.chart').dataset;
        const shown = (text) => text.textContent && text.getAttribute('opacity') !== '0';
        const upright = (text) => !/rotate/.test(text.getAttribute('transform'));
        const texts = [...svg.querySelectorAll('text')].filter(shown).filter(upright);
        const boxes = texts.map((text) => text.getBoundingClientRect());
        const overlap = (a, b) => Math.min(a.right, b.right) > Math.max(a.left, b.left)
            && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > a.height / 3;
        return boxes.flatMap((box, at) => boxes.slice(0, at).flatMap((other, to) =>
            overlap(box, other) ? [[figure, texts[at].textContent, texts[to].textContent]] : []));
    })""")


def in_view(locator):
    box, view = locator.bounding_box(), locator.page.viewport_size
    return all(box[at] > -1 and box[at] + box[size] < view[size] + 1 for at, size in (("x", "width"), ("y", "height")))
