"""The section that says exactly how the results were made."""

from collections.abc import Sequence
from typing import Any

import yaml

from capprov.messages.secrets import masked_url
from capprov.report.sections import Block, Code, Folded, ReportInputs, Section, Table
from capprov.study import Study

_NO_EFFECT_ON_RESULTS = {"batch_tokens", "checkpoint_seconds"}


def public_location(text: str, publishing: bool = False) -> str:
    """A report gets shared, so a local path loses its folders, and a URL its password and query.

    For publishing, a URL loses its host and folders too.
    """
    if "://" in text:
        text = masked_url(text)
    if text.startswith(("/", "file://")) or (publishing and "://" in text):
        return f"…/{text.rstrip('/').rpartition('/')[2]}"
    return text


def _public(value: Any, publishing: bool) -> Any:
    if isinstance(value, dict):
        if publishing and value.get("known_answer"):  # its text is a document's
            value = value | {"known_answer": value["known_answer"] | {"text": "…"}}
        return {key: _public(child, publishing) for key, child in value.items() if key not in _NO_EFFECT_ON_RESULTS}
    if isinstance(value, list):
        return [_public(child, publishing) for child in value]
    return public_location(value, publishing) if isinstance(value, str) else value


def settings_text(study: Study) -> str:
    """Every setting that bears on a result, with its default filled in."""
    publishing, sections = not study.report.include_documents, ("benchmarks", "probes")
    everything = study.model_dump(mode="json", by_alias=True, exclude={"compute", "schedule"})
    settings = _public(everything | dict.fromkeys(sections), publishing)
    for section in sections:
        # Their unset keys follow the study's own sections, so the defaults here would mislead.
        settings[section] = {
            name: _public(own.model_dump(mode="json", exclude_unset=True), publishing)
            for name, own in getattr(study, section).items()
        }
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=110, default_flow_style=None)


def recipe_section(inputs: ReportInputs, addresses: Sequence[Sequence[str]]) -> Section:
    """`addresses` holds each asset's name, code version, number of partitions and fingerprint."""
    models = [[row["role"], public_location(row["name"]), row["revision"]] for row in inputs.rows("model_pins")]
    chosen = [
        f"The precision “auto” is {row['precision']}, as chosen on {row['device']}, since {row['reason']}."
        for row in inputs.rows("precision_trial")
    ]
    if inputs.study.report.include_documents:
        commits = inputs.listing.get("commits", {}).items()
        chosen += [f"The corpus {public_location(path)} was read at the commit {commit}." for path, commit in commits]
    note = "A fingerprint covers an asset's settings, code version and inputs, down to the bytes of the corpus."
    columns = ["Asset", "Version", "Partitions", "Fingerprint"]
    blocks: list[Block] = [
        "The method follows Matlin et al., “Capability Provenance in Language Models” (arXiv 2606.19625). A score is "
        "the similarity of a document's and a benchmark's projected loss gradients. It shows association, and only "
        "unlearning tests cause.",
        "Figures that would show only noise are left out. The tables behind them are all in the store.",
        Table("Models", ["Role", "Name", "Revision"], models),
        *chosen,
        Folded("Every setting", [Code(settings_text(inputs.study))]),
        Table("Every asset's fingerprint", columns, addresses, note, folded=True),
    ]
    return Section("recipe", "How was this made?", [], blocks, "The method, models and settings")
