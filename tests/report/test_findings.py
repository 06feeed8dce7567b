"""The report's opening sentences, from the statistics of simulated scores with a known truth."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from analysis_support import evidence_of, simulate

from capprov.analysis.contrasts import delta_noise, deltas
from capprov.analysis.maps import Bins, standardize
from capprov.analysis.noise import noisy_map
from capprov.analysis.stability import stability_tables
from capprov.report.contrasts import _delta_blocks, stands_apart
from capprov.report.findings import opening_findings
from capprov.report.sections import ReportInputs
from capprov.study import Study
from capprov.study.taxonomy import WEB_ORGANIZER

BINS = Bins.of(WEB_ORGANIZER)
BLOG, TUTORIAL = (WEB_ORGANIZER.bins.index(pair) for pair in [("social_life", "personal_blog"), ("games", "tutorial")])


def planted(seed, sizes=None, **design):
    truth = np.zeros(len(BINS))
    for position, size in (sizes or {}).items():
        truth[position] = size
    return simulate(np.random.default_rng(seed), truth, **design)


def report_of(scores, sample=None, **more):
    study = Study.model_validate(
        {
            "name": "simulated",
            "corpus": {"paths": ["corpus.jsonl"]},
            "model": {"documents": "owner/model"},
            "sample": sample or {},
            "attribution": {"projections": next(iter(scores.values())).shape[1]},
            "benchmarks": {name: {"kind": "jsonl", "path": "items.jsonl"} for name in scores},
        }
    )
    tables = defaultdict(list, {"corpus_bins": [{"sampled": 4}] * len(BINS), **more})
    for name, own in scores.items():
        for table, rows in stability_tables(name, evidence_of(own), BINS, 200).items():
            tables[table] += rows
    return ReportInputs(study, WEB_ORGANIZER, tables.__getitem__)


def test_a_bin_that_stands_out_comes_before_the_noise_around_it():
    first, second, overview = opening_findings(report_of({"flat": planted(0), "social": planted(1, {BLOG: 10})}))
    assert re.fullmatch(
        r"For social, Social Life × Personal Blog \(z = .*\) stands out as supportive, alone among 576 bins\. "
        r"As a whole the map is mostly noise \(reliability 0\.\d\d\)\.",
        first,
    )
    assert second.startswith("For flat, no bin stands out as supportive.")
    assert overview.startswith("Both benchmark maps are mostly noise. In such a map, rely on the bins that stand out")


def test_pure_noise_opens_with_its_verdict():
    overview, *maps = opening_findings(report_of({"a": planted(0), "b": planted(2)}))
    assert overview.startswith("Both benchmark maps are mostly noise. What would help most")
    assert all("no bin stands out" in text for text in maps)


def test_a_lead_that_rests_on_one_wild_document_is_not_confirmed():
    scores = planted(0)
    scores[:, :, 0, BLOG] += 60
    (text,) = opening_findings(report_of({"a": scores}))
    assert "Social Life × Personal Blog" in text
    assert "chance among 576 bins" in text
    assert not re.search(r"\) stands out", text)


def test_an_opposing_bin_is_named():
    (text,) = opening_findings(report_of({"a": planted(1, {BLOG: 10, TUTORIAL: -10})}))
    assert re.search(r"Games × Tutorial \(z = −.*\) stands out as below the average", text)


@pytest.mark.parametrize(
    ("projections", "caution"), [(1, "leave out noise from projections"), (2, "With only two projections")]
)
def test_a_bin_that_stands_out_says_what_its_test_cannot_see(projections, caution):
    findings = opening_findings(report_of({name: planted(1, {BLOG: 15}, projections=projections) for name in "ab"}))
    assert caution in findings[0]


def test_the_advice_on_documents_is_one_that_this_study_can_follow():
    scores = {"a": planted(0, query=0.1, projection=0.1)}

    def advice(report):
        return opening_findings(report)[0].partition("What would help most")[2]

    report = report_of(scores)
    assert "(sample.docs_per_bin)" in advice(report)
    assert "(score the remaining waves)" in advice(replace(report, partial=True))
    assert "(sample.tokens_per_bin)" in advice(report_of(scores, {"tokens_per_bin": 1000}))
    assert "most have run out" in advice(report_of(scores, underfilled_bins=[{"doc_count": 4}] * 400))


def test_a_map_that_differs_only_by_being_noise_does_not_stand_apart():
    rng = np.random.default_rng(3)
    shared, own = 3 * rng.normal(size=(2, len(BINS)))
    for truth, expected in ((own, True), (0 * own, False)):
        scores = {"a": simulate(rng, shared), "b": simulate(rng, shared), "odd": simulate(rng, truth)}
        maps = {name: standardize(values.mean((0, 1, 2))) for name, values in scores.items()}
        (row,) = [row for row in deltas(maps, BINS, 100) if (row["benchmark"], row["level"]) == ("odd", "grid")]
        assert row["low"] > 0
        assert row["permutation_p"] < 0.05
        noisy = {name: noisy_map(evidence_of(own), 200, 0, name).standardized() for name, own in scores.items()}
        row |= delta_noise(noisy, BINS).get(("odd", "grid"), dict.fromkeys(("true_delta", "p_value", "q_value")))
        report = report_of({"odd": scores["odd"]}, deltas=[row])
        assert stands_apart(report, row) == expected
        _, table = _delta_blocks(report, ["odd"])
        assert (table.rows[0][-1] != "n/a") == expected
