"""The pages and subjects of the signal yardstick, split into a set for choosing and a held-out set."""

import argparse
import hashlib
import json
import os
from collections import defaultdict
from pathlib import Path

import yaml

import capprov
from capprov.files.records import read_records

SUBJECTS = {
    "choosing": [
        "high_school_biology", "astronomy", "high_school_macroeconomics", "high_school_government_and_politics",
        "philosophy", "computer_security", "college_computer_science", "high_school_geography", "human_sexuality",
    ],
    "held_out": [
        "college_biology", "high_school_chemistry", "conceptual_physics", "high_school_statistics",
        "high_school_microeconomics", "business_ethics", "public_relations", "us_foreign_policy", "security_studies",
        "high_school_computer_science", "electrical_engineering", "professional_psychology",
    ],
}  # fmt: skip
CHOOSING_PAGES_PER_BIN = 2
TRACKSTAR = {"method": "trackstar", "window": "start"}
BASE_TEXT = {"variant": "base", "objective": "text"}
VARIANTS = {
    "paper": {"attribution": TRACKSTAR | {"projections": 1}, "queries": {"objective": "answer"}},
    "trackstar_answer": {"attribution": TRACKSTAR, "queries": {"objective": "answer"}},
    "trackstar_text": {"attribution": TRACKSTAR, "queries": {"objective": "text"}},
    "kronecker_text": {"attribution": {"method": "kronecker", "window": "start"}, "queries": BASE_TEXT},
    "kronecker_text_random": {"attribution": {"method": "kronecker"}, "queries": BASE_TEXT},
    "step_text": {"attribution": {"window": "start"}, "queries": BASE_TEXT},
    "step_answer": {"attribution": {"window": "start"}, "queries": {"variant": "base"}},
    "defaults": {"attribution": {}, "queries": {"variant": "base"}},
}
"""What both yardsticks compare."""


def yardstick_parser(description, splits):
    """With the options that the yardsticks share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=lambda text: Path(text).absolute(), required=True)
    data = os.environ.get("CAPPROV_REFERENCE_DATA")
    parser.add_argument("--data", type=lambda text: Path(text).absolute(), default=data, required=not data)
    parser.add_argument("--split", choices=splits, default="choosing")
    parser.add_argument("--json", action="store_true")
    return parser


def open_variant(study, root):
    (path := root / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return capprov.open_study(path, root / "store")


def write_lines(path, rows):
    """Leaves an equal file alone, which spares the study from reading it again."""
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def all_pages(data):
    """In an order that is random and the same everywhere."""
    files = sorted((data / "corpus/web_pages").glob("*.jsonl.gz"))
    keys = ("id", "text", "topic", "format")
    pages = [{key: record[key] for key in keys} for file in files for _, record in read_records(str(file))]
    return sorted(pages, key=lambda page: hashlib.sha256(page["id"].encode()).digest())


def pages_of(data, split):
    bins = defaultdict(list)
    for page in all_pages(data):
        bins[page["topic"], page["format"]].append(page)
    part = slice(CHOOSING_PAGES_PER_BIN) if split == "choosing" else slice(CHOOSING_PAGES_PER_BIN, None)
    return [page for pages in bins.values() for page in pages[part]]
