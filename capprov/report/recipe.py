"""The section that says exactly how the results were made."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from capprov.report.sections import Block, Code, Folded, ReportInputs, Section, Table
from capprov.study import Study

_NO_EFFECT_ON_RESULTS = {"batch_tokens", "checkpoint_seconds"}


def public_location(text: str) -> str:
    """A report gets shared, so a local path loses its folders, and a URL its password and query."""
    if text.startswith("/"):
        return f"…/{text.rstrip('/').rpartition('/')[2]}"
    if "://" in text:
        return re.sub(r"://[^/]*@", "://", text).partition("?")[0]
    return text


def _public(value: Any, names: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _public(child) for key, child in value.items() if names or key not in _NO_EFFECT_ON_RESULTS}
    if isinstance(value, list):
        return [_public(child) for child in value]
    return public_location(value) if isinstance(value, str) else value


def settings_text(study: Study) -> str:
    """Every setting that bears on a result, with its default filled in."""
    settings = _public(study.model_dump(mode="json", by_alias=True, exclude={"compute", "schedule"}))
    for section in ("benchmarks", "probes"):
        # Their unset keys follow the study's own sections, so the defaults here would mislead.
        written = {
            name: own.model_dump(mode="json", exclude_unset=True) for name, own in getattr(study, section).items()
        }
        settings[section] = _public(written, names=True)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=110, default_flow_style=None)


def recipe_section(inputs: ReportInputs, addresses: Sequence[Sequence[str]]) -> Section:
    """`addresses` holds each asset's name, code version, number of partitions and fingerprint."""
    models = [[row["role"], public_location(row["name"]), row["revision"]] for row in inputs.rows("model_pins")]
    note = "A fingerprint covers an asset's settings, code version and inputs, down to the bytes of the corpus."
    blocks: list[Block] = [
        "The method follows Matlin et al., “Capability Provenance in Language Models” (arXiv 2606.19625). A score is "
        "the similarity of a document's and a benchmark's projected loss gradients. It shows association, and only "
        "unlearning tests cause.",
        Table("Models", ["Role", "Name", "Revision"], models),
        Folded("Every setting", [Code(settings_text(inputs.study))]),
        Table(
            "Every asset's fingerprint", ["Asset", "Version", "Partitions", "Fingerprint"], addresses, note, folded=True
        ),
    ]
    return Section("recipe", "Recipe", [], blocks)
