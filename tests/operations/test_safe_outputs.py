"""No command harms a user's files, and nothing that is meant to be shared holds a URL's secrets."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
from decisions_support import command, documents, planted_study
from support import write_jsonl

from capprov import CapprovError
from capprov.exports import EXPORTS
from capprov.files.writing import published, write_text
from capprov.messages.secrets import masked, masked_url
from capprov_assets.metadata import first_rows

MIX = ("--target", "alpha", "--tokens", 3000)
LINK = "https://ann:MADEUP1@wiki.example/p?page=2&access_token=MADEUP2"
KILLED = """
import os, pathlib, sys
from capprov.files.writing import published
with published(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    os.kill(os.getpid(), 9)
"""


def study_in(folder, model, root=None, **sections):
    rows = [
        row | {"id": f"{LINK}&n={row['id']}", "url": f"{LINK}&k=MADEUP3", "text": f"{row['text']} {LINK * (at % 2)}"}
        for at, row in enumerate(documents())
    ]
    write_jsonl(folder / "pages/a.jsonl", rows[:40])
    write_jsonl(folder / "elsewhere.jsonl", rows[40:50])
    write_jsonl(folder / "more/a.jsonl", rows[50:])
    (folder / "pages/b.jsonl").symlink_to(folder / "elsewhere.jsonl")
    write_jsonl(folder / "real/c.jsonl", rows[:1])
    (folder / "pages/linked").symlink_to(folder / "real")
    (folder / "link").symlink_to(folder / "pages")
    shutil.copytree(model, folder / "model")
    attribution = {"method": "kronecker", "window": "random", "max_tokens": 40, "top_k": 3}
    own = {"corpus": {"paths": ["pages", "more/**/*.jsonl"]}, "attribution": attribution}
    pipeline = planted_study(folder, folder / "model", root, **own | sections)
    pipeline.run()
    return pipeline


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    return study_in(
        tmp_path_factory.mktemp("outputs"), tiny_model, probes={"old": {"kind": "jsonl", "path": "beta.jsonl"}}
    )


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "store" not in path.parts}


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        *(
            (("mix", *MIX, "--out"), path)
            for path in ("alpha.jsonl", "study.yaml", "model/config.json", "link/new.csv")
        ),
        (("mix", *MIX, "--out"), "elsewhere.jsonl"),
        *(
            (("mix", *MIX, "--documents"), path)
            for path in ("pages/chosen", "more/chosen", "model/chosen", "real/chosen")
        ),
        (("export", "--what", "bins", "--out"), "pages"),
        (("export", "--what", "documents", "--out"), "more"),
        (("export", "--what", "tables", "--out"), "store/outputs/report"),
        (("explain", "any", "--out"), "model/config.json"),
        (("score", "BETA", "--out"), "pages/scores.parquet"),
    ],
)
def test_an_output_among_the_inputs_is_refused(study, arguments, path):
    folder = study.file.parent
    before, (name, *rest) = contents(folder), [folder / "beta.jsonl" if one == "BETA" else one for one in arguments]
    with pytest.raises(CapprovError, match="Write it elsewhere"):
        command(name, study, *rest, folder / path)
    assert contents(folder) == before


def test_a_store_inside_the_corpus_is_refused_unless_hidden(tmp_path, tiny_model):
    with pytest.raises(CapprovError, match="lies in the study's corpus"):
        planted_study(tmp_path, tiny_model, tmp_path / "store", corpus={"paths": ["**/corpus.*", "*"]})
    assert planted_study(tmp_path, tiny_model, tmp_path / ".capprov", corpus={"paths": ["*"]})


@contextmanager
def files_of_at_most(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("format", ["csv", "olmo-core", "megatron"])
def test_a_failed_write_publishes_nothing(study, tmp_path, format):
    mixture = study.mix("alpha", 12_000)
    with files_of_at_most(2048), pytest.raises(CapprovError, match="File too large"):
        mixture.export(format, tmp_path / "new/chosen", out=tmp_path / "mixture.txt")
    assert not list(tmp_path.iterdir())


def test_a_failed_export_leaves_the_earlier_one_whole(study, tmp_path):
    command("export", study, "--out", tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    with files_of_at_most(6000), pytest.raises(CapprovError, match="File too large"):
        command("export", study, "--out", tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == before


def test_the_next_write_clears_a_killed_ones_draft_and_spares_a_living_one(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "killed"]).returncode == -9
    assert len(list(tmp_path.iterdir())) == 1
    with published(tmp_path / "slow") as draft:
        draft.write_text("slow")
        write_text(tmp_path / "quick", "quick")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"slow": "slow", "quick": "quick"}


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CapprovError, match="is a device or a pipe"):
        write_text(tmp_path / "pipe", "")


@pytest.mark.parametrize("out", ["chosen", ".", "chosen/rivers-long.jsonl"])
def test_the_mixture_is_not_written_over_its_documents(study, tmp_path, out):
    with pytest.raises(CapprovError, match=r"Name (a|another) file for the mixture"):
        study.mix("alpha", 3000).export("csv", tmp_path / "chosen", out=tmp_path / out)
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_its_own_earlier_one_and_mixes_with_no_other(study, tmp_path, tiny_model):
    def export(pipeline, kind):
        command("export", pipeline, "--what", kind, "--out", out := tmp_path / "export")
        return {path.name for path in out.iterdir()}

    assert "zscored_old.csv" in export(study, "bins")
    later = study_in(tmp_path / "later", tiny_model, study.store.root)
    assert export(later, "bins") == {"zscored_alpha.csv", "zscored_beta.csv"}
    with pytest.raises(CapprovError, match=r"holds zscored_alpha\.csv, zscored_beta\.csv"):
        export(study_in(tmp_path / "other", tiny_model, study.store.root, name="other"), "report")
    regrown = study_in(tmp_path / "regrown", tiny_model, study.store.root, sample={"docs_per_bin": 3})
    with pytest.raises(CapprovError, match=r"holds zscored_alpha\.csv"):
        export(regrown, "scores")
    (own := tmp_path / "export/report.html").write_text("mine")
    with pytest.raises(CapprovError, match=r"holds report\.html"):
        export(later, "report")
    (own := tmp_path / "export/zscored_mine.csv").write_text("mine")
    with pytest.raises(CapprovError, match=r"holds zscored_mine\.csv"):
        export(later, "bins")
    assert own.read_text() == "mine"


def test_no_export_or_preview_holds_a_urls_secrets(study, tmp_path):
    for kind in EXPORTS.keys() - {"adapters", "figures"}:
        command("export", study, "--what", kind, "--out", tmp_path)
    study.explain(study.table("top_documents")["doc_id"][0].as_py(), "alpha").save(tmp_path / "why.json")
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        text = str(pq.read_table(file).to_pylist()) if file.suffix == ".parquet" else file.read_text()
        assert "MADEUP" not in text and "DEUP2" not in text, file.name
    page = (tmp_path / "report.html").read_text()
    assert "wiki.example/p" in page and "This page holds document text" in page and "include_documents: false" in page
    for stage in ("id_scan", "sampled_texts", "document_scores", "bin_documents", "exact_scores"):
        preview = first_rows(study.outputs(stage)[0], next(iter(study.stage(stage).tables)))
        assert "wiki.example" in preview and "MADEUP" not in preview


@pytest.mark.parametrize(
    ("marked", "shown"),
    [
        ("s3://<KEY:a/b+c>@bucket/x", "s3://bucket/x"),
        ("https://h.example/a?X-Amz-Signature=<abc>&id=5#sid=123456789", "https://h.example/a"),
        ("https://h.example/?code=DE&key=<a1b2c3d4e5>", "https://h.example/"),
        ("https://h.example/?to=a%2F%2F<b%3Ac>%40d%3Ftoken%3D<abc>%26n%3D1", "https://h.example/"),
        ("https://<ann:p?w>@h.example", "https://h.example"),
        ("hf://datasets/owner/name@main/x?author=ann", "hf://datasets/owner/name@main/x"),
        ("h.example/a?t=1", "h.example/a"),
    ],
)
def test_only_the_secrets_of_a_url_are_masked(marked, shown):
    url, hidden = re.sub("[<>]", "", marked), re.sub("<(.*?)>", lambda secret: "*" * len(secret[1]), marked)
    assert masked(f"See {url}, or ann@h.example") == f"See {hidden}, or ann@h.example" and masked_url(url) == shown
    assert masked(url.replace("://", r":\/\/")) == hidden.replace("://", r":\/\/")
