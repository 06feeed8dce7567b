"""What zero-shot labelling compares documents with."""

from collections.abc import Sequence

from capprov.study.corpus import CustomLabel
from capprov.taxonomy import Axis


def describe_labels(axis: Axis, custom: Sequence[CustomLabel] | None) -> list[list[str]]:
    """One or more texts for each label, in the axis's order."""
    if custom:
        return [[label.description or label.name] for label in custom]
    return [[label.name] for label in axis.labels]
