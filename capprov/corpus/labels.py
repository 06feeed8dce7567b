"""Labels of one axis, from record fields or from a model's probabilities."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from capprov.corpus.documents import Documents
from capprov.corpus.sources import SourceFile
from capprov.messages import CapprovError, suggest
from capprov.study.corpus import CustomLabel
from capprov.study.taxonomy import Axis

NO_LABEL = -1
_UNKNOWN = -2
_DESCRIPTIONS = Path(__file__).with_name("descriptions.tsv")
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_DOLMA3_FOLDER = re.compile(r"(?:common_crawl|olmocr_science_pdfs)-([a-z_]+)(?:-\d{4}|-part\d+)?")
_VECTOR = pa.list_(pa.float32())
Predict = Callable[[list[str], list[str | None]], np.ndarray]
"""Takes texts and their URLs, and gives probabilities [documents, labels] in the axis's order."""


@dataclass(frozen=True)
class Labels:
    positions: np.ndarray
    """Each document's position in the axis, or NO_LABEL."""
    confidences: pa.Array
    probabilities: pa.Array


def _without_probabilities(positions: np.ndarray) -> Labels:
    return Labels(positions, pa.nulls(len(positions), pa.float32()), pa.nulls(len(positions), _VECTOR))


@dataclass(frozen=True)
class SameLabel:
    """Gives 0 on an axis that the study does without, and NO_LABEL on one that a model will label later."""

    position: int

    def label(self, documents: Documents) -> Labels:
        return _without_probabilities(np.full(len(documents), self.position, np.int32))


@dataclass(frozen=True)
class ModelLabeller:
    predict: Predict
    url_paths: list[str]

    def label(self, documents: Documents) -> Labels:
        return self.label_texts(documents.texts.to_pylist(), documents.urls(self.url_paths))

    def label_texts(self, texts: list[str], urls: list[str | None]) -> Labels:
        matrix = self.predict(texts, urls if self.url_paths else [None] * len(texts)).astype(np.float32)
        if (broken := np.flatnonzero(~np.isfinite(matrix).all(axis=1))).size:
            raise CapprovError(f"the labelling model gave no finite probabilities for {texts[broken[0]][:200]!r}")
        vectors = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1]).cast(_VECTOR)
        return Labels(matrix.argmax(axis=1).astype(np.int32), pa.array(matrix.max(axis=1)), vectors)


def is_blank(text: str) -> bool:
    return text.strip().casefold() in _BLANKS


def label_text(value: Any, field: str) -> str | None:
    if isinstance(value, list) and len(value) <= 1:  # as fastText returns it
        value = value[0] if value else None
    if value is None:
        return None
    if isinstance(value, Mapping | list):
        raise ValueError(f"the field {field!r} holds several values")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@dataclass
class FieldLabeller:
    axis: Axis
    field: str
    confidence: str
    probabilities: str | None = None
    topic_from_folder: bool = False
    """Dolma3's folders name the topic of records that carry none."""
    skip_unknown: bool = False
    unknown_count: int = 0

    def label(self, documents: Documents) -> Labels:
        values = documents.values[self.field]
        if self.topic_from_folder:
            values = [value or folder_topic(file.path) for value, file in zip(values, documents.files, strict=True)]
        if not set(map(type, values)) <= {str, type(None)}:
            values = _converted(documents, values, self._text)
        positions = np.array(_converted(documents, values, cache(self._position), NO_LABEL), np.int32)
        self.unknown_count += int((positions == _UNKNOWN).sum())
        confidences = _converted(documents, documents.values[self.confidence], _probability)
        scores = documents.values[self.probabilities] if self.probabilities else [None] * len(documents)
        vectors = _converted(documents, scores, self._vector)
        for at, vector in ((at, vector) for at, vector in enumerate(vectors) if vector):
            if positions[at] == NO_LABEL:
                positions[at] = np.argmax(vector)
            if positions[at] >= 0 and confidences[at] is None:
                confidences[at] = vector[positions[at]]
        return Labels(np.maximum(positions, NO_LABEL), pa.array(confidences, pa.float32()), pa.array(vectors, _VECTOR))

    def _position(self, text: str) -> int:
        if (position := self.axis.find(text)) is not None:
            return position
        if is_blank(text) or self.skip_unknown:
            return NO_LABEL if is_blank(text) else _UNKNOWN
        raise ValueError(
            f"unknown {self.axis.name} {text[:100]!r} in the field {self.field!r}. "
            f"{suggest(text[:100], self.axis.slugs)} List labels of your own in labels.taxonomy, "
            "or set labels.skip_unknown: true."
        )

    def _text(self, value: Any) -> str | None:
        try:
            return label_text(value, self.field)
        except ValueError as error:
            raise ValueError(
                f"{error}. Name the field with the one label, or give a mapping from labels to scores as "
                f"labels.{self.axis.name}.probabilities"
            ) from None

    def _vector(self, value: Any) -> list[float] | None:
        """From a mapping or a list of pairs. Labels that it leaves out get 0."""
        if isinstance(value, str):
            value = orjson.loads(value) if value.strip() else {}
        try:
            scores = dict(value)
        except (TypeError, ValueError):
            raise ValueError(f"the field {self.probabilities!r} is not a mapping from labels to numbers") from None
        vector = [0.0] * len(self.axis)
        for name, score in scores.items():
            position = self.axis.find(str(name))
            if position is None and not self.skip_unknown:
                raise ValueError(f"unknown {self.axis.name} {name!r}. {suggest(str(name), self.axis.slugs)}")
            if position is not None and score is not None:
                vector[position] = _probability(score) or 0.0
        return vector if any(vector) else None


def _converted(documents: Documents, values: list[Any], convert: Callable[[Any], Any], absent: Any = None) -> list[Any]:
    """Converts the values that are there, and names the place of one that cannot be converted."""
    converted = [absent] * len(values)
    for at, value in ((at, value) for at, value in enumerate(values) if value is not None):
        try:
            converted[at] = convert(value)
        except ValueError as error:
            raise CapprovError(f"{documents.files[at].path}:{documents.rows[at]}: {error}") from None
    return converted


@dataclass
class FolderLabeller:
    """A document's label is the deepest folder of its file, from the corpus's root, that the axis names."""

    axis: Axis
    skip_unknown: bool = False
    unknown_count: int = 0

    def label(self, documents: Documents) -> Labels:
        lookup = {file.name: self.position_of(file) for file in set(documents.files)}
        positions = np.fromiter((lookup[file.name] for file in documents.files), np.int32, len(documents))
        self.unknown_count += int((positions == _UNKNOWN).sum())
        return _without_probabilities(np.maximum(positions, NO_LABEL))

    def position_of(self, file: SourceFile) -> int:
        folders = [str(folder) for folder in PurePosixPath(file.name).parents][:-1]
        position = next((found for folder in folders if (found := self.axis.find(folder)) is not None), _UNKNOWN)
        if folders and position == _UNKNOWN and not self.skip_unknown:
            raise CapprovError(
                f"{file.path}: no {self.axis.name} is called {folders[0]!r}. {suggest(folders[0], self.axis.slugs)} "
                "List the folder in labels.taxonomy, or set labels.skip_unknown: true."
            )
        return position if folders else NO_LABEL


Labeller = SameLabel | ModelLabeller | FieldLabeller | FolderLabeller


def _probability(value: Any) -> float | None:
    try:
        if isinstance(value, str):
            text = value.strip().replace(",", ".")  # no probability has thousands
            if is_blank(text):
                return None
            value = float(text[:-1]) / 100 if text.endswith("%") else text
        number = float(value)
    except (TypeError, ValueError):
        number = -1
    if number != number:
        return None
    if not 0 <= number <= 1.001:  # fastText gives up to 1.00001
        raise ValueError(f"{str(value)[:60]!r} is not a probability between 0 and 1")
    return number


def folder_topic(path: str) -> str | None:
    """From Dolma3's folder names. None for the code, maths, arXiv and Wikipedia folders, which have no topic."""
    match = _DOLMA3_FOLDER.fullmatch(path.split("/")[-2])
    return match[1] if match else None


# An embedding follows subject more than form, so formats also get phrases of the kind that such pages contain.
def describe_labels(axis: Axis, custom: Sequence[CustomLabel] | None) -> list[list[str]]:
    """One or more texts for each label, in the axis's order."""
    if custom:
        return [[label.description or label.name] for label in custom]
    lines = [line.split("\t") for line in _DESCRIPTIONS.read_text("utf-8").splitlines()]
    return [[text for label, text in lines if label == slug] for slug in axis.slugs]
