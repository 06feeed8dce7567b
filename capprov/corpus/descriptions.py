"""What zero-shot labelling compares documents with. The texts, in `descriptions.tsv`, are model-written.

An embedding follows subject more than form, so formats also get phrases of the kind that such pages contain.
"""

from collections.abc import Sequence
from pathlib import Path

from capprov.study.corpus import CustomLabel
from capprov.study.taxonomy import Axis


def describe_labels(axis: Axis, custom: Sequence[CustomLabel] | None) -> list[list[str]]:
    """One or more texts for each label, in the axis's order."""
    if custom:
        return [[label.description or label.name] for label in custom]
    lines = [line.split("\t") for line in Path(__file__).with_suffix(".tsv").read_text("utf-8").splitlines()]
    return [[text for label, text in lines if label == slug] for slug in axis.slugs]
