"""The `corpus`, `labels` and `sample` sections."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from capprov.study.base import Encoding, KeyMistake, ModelName, Names, OneOrMany, Settings, StudyPath
from capprov.study.taxonomy import WEB_ORGANIZER, Axis, Label, Taxonomy

LabelSource = Literal["fields", "folder", "classifier", "zero_shot"]
AxisName = Literal["topic", "format"]
_DOLMA3_URLS = ["metadata.warc_url", "metadata.url", "metadata.source_url", "metadata.WARC-Target-URI"]
DOLMA3_LABELS = {"topic": "metadata.weborganizer_max", "format": "metadata.weborganizer_format_max"}
AXES: tuple[AxisName, ...] = ("topic", "format")
ID_FIELDS = ("id", "doc_id", "document_id", "_id", "uuid")
TEXT_FIELDS = ("text", "content", "body", "document", "raw_content")
_MOST_WHOLE, MOST_TRACED_WHOLE = 5_000, 50_000
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class FieldSettings(Settings):
    id: str | None = "id"
    """The dotted path of a record's id. With `null` it is the hash of the text."""
    text: str = "text"
    """The dotted path of its text, its list of turns or its token ids. With `prompt`, that of the answer."""
    prompt: Names = []
    """For instruction data: the paths of what the user says, in order, such as `[instruction, input]`."""
    system: str | None = None
    """The path of a chat's system message, where that is not among its turns. A record need not have one."""
    url: Names | None = None
    """The dotted path of its URL, or several to try in turn. Default: `url`. A record need not have one."""

    @model_validator(mode="after")
    def _the_id_is_no_text(self) -> Self:
        if self.text == self.id and self.text in ID_FIELDS:
            message = "this is the id's field. Name the one with the text, the chat or the token ids"
            raise KeyMistake(message, "text")
        return self

    @property
    def may_be_structured(self) -> bool:
        """Whether these could be the fields of chats or of token ids."""
        return bool(self.prompt or self.system or self.text not in TEXT_FIELDS)


class CorpusSettings(Settings):
    paths: Annotated[list[StudyPath], OneOrMany, Field(min_length=1)]
    """Files, folders and globs, local or through fsspec (`hf://`, `s3://`)."""
    exclude: Names = []
    """Files to leave out: names as in the table `source_shards`, folders, or globs in which `*` also matches `/`."""
    file_share: float = Field(default=1, gt=0, le=1)
    """For a first look: reads this share of each folder's files, and at least one, chosen by `sample.seed`."""
    reserve: float | None = Field(default=None, gt=0, le=1)
    """The share of the documents, first in priority, whose texts the scan keeps. Default: 64 GiB of remote files."""
    preset: Literal["dolma3"] | None = None
    """`dolma3` takes URLs and topics from `metadata`, and a missing topic from the folder's name."""
    fields: FieldSettings = FieldSettings()
    """Where a record keeps its id, text and URL. Default: as found in the corpus."""
    chat_template: bool = True
    """Writes chats, and then queries too, in the document model's chat template. Without one, turns are joined."""
    loss: Literal["replies", "all"] = "replies"
    """What carries loss: a chat's replies, and the tokens that a record's `labels` name; or every token as written."""
    encoding: Encoding | None = None
    """The encoding of files that are not Unicode, such as `cp1251` or `gbk`. A CSV file in Windows-1252 needs none."""
    missing_ids: Literal["error", "hash"] = "error"
    """`hash` gives a record without an id the hash of its text."""
    skip_bad_rows: bool = False
    """Lists unreadable rows in the table `skipped_rows` and goes on. A cut-off compressed file still fails."""
    max_line_mb: int = Field(default=64, ge=1, le=1024)
    """A longer line or text file is a bad row. In MiB."""
    dedup: Literal["exact", "bloom"] = "exact"
    """`bloom` is the paper's filter, which loses up to 0.1% of unique documents."""
    token_count: Literal["tokenizer", "estimate"] = "tokenizer"
    """The document model's tokenizer, or 1.35 times the words. Token ids and templated chats are always counted."""
    files_per_batch: PositiveInt = 256
    """About how many files one job reads. Large files make smaller batches. It changes no result."""

    @property
    def url_fields(self) -> list[str]:
        if self.fields.url is not None:
            return self.fields.url
        return _DOLMA3_URLS if self.preset == "dolma3" else ["url"]


class KnownAnswer(Settings):
    text: str
    """A text whose label is beyond doubt."""
    label: str
    """The label that the classifier must give it."""


class AxisSettings(Settings):
    source: LabelSource | None = None
    """Where this axis's labels come from. Default: `labels.source`."""
    field: str | None = None
    """For `fields`: the dotted path of the label. Default: the axis's name."""
    confidence: str | None = None
    """For `fields`: the path of the label's confidence. Default: `<field>_confidence`, where records have it."""
    probabilities: str | None = None
    """For `fields`: the path of a mapping from labels to their probabilities. It also fills in a missing label."""
    model: ModelName | None = None
    """The classifier or embedding model: a Hub id or a folder. Default: WebOrganizer's, or all-MiniLM-L6-v2."""
    url_model: ModelName | None = None
    """For `classifier`: the model for documents that have a URL. It reads the URL, a blank line and the text."""
    max_tokens: PositiveInt | None = None
    """How much of a document a model reads. Default: all it can, up to 8,192; 256 for `zero_shot`."""
    known_answer: KnownAnswer | None = None
    """For `classifier`: checked before any labelling. WebOrganizer's models have one built in."""


def _field_by_name(value: Any) -> Any:
    return {"source": "fields", "field": value} if isinstance(value, str) else value


class CustomLabel(Settings):
    name: str = Field(min_length=1)
    """The label as tables and figures show it. Records may spell it in any letter case."""
    aliases: Names = []
    """Other names that records or a classifier use for it."""
    description: str = ""
    """For `zero_shot`: what such a document is like. Default: the name."""
    centre: Annotated[str, Field(pattern=r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$")] = ""
    """For `zero_shot`, in place of the description: its embedding, as int8 in base64. `init --clusters` writes it."""


def _label_by_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _axis_labels(value: Any) -> Any:
    if value == []:
        raise ValueError("give at least one label, or `weborganizer`")
    return [] if value == "weborganizer" else value


CustomAxis = Annotated[
    list[Annotated[CustomLabel, BeforeValidator(_label_by_name)]] | None, BeforeValidator(_axis_labels)
]
"""Empty for WebOrganizer's labels."""


class TaxonomySettings(Settings):
    topics: CustomAxis = None
    """The labels in order, or `weborganizer`. Left out, the study has formats alone."""
    formats: CustomAxis = None
    """The labels in order, or `weborganizer`. Left out, the study has topics alone."""


_SIGNED_NAME = re.compile(r"\A(-\d+|-?\d*\.\d+)\Z|(?<=\w)([+#]+(?!\w)|-+$)")
"""A name such as `C++`, `C#`, `A-`, `-1` or `1.5` is its own slug. Stored tables hold slugs, so the rule is fixed."""


def _custom_axis(name: str, labels: list[CustomLabel]) -> Axis:
    """A slug is the name in lower case with `_` for spaces and punctuation, unless that could merge two labels."""
    slugs = [re.sub(r"[^a-z0-9\x80-\U0010ffff]+", "_", label.name.lower()).strip("_") for label in labels]
    made = []
    for slug, custom in zip(slugs, labels, strict=True):
        is_safe = slug and slugs.count(slug) == 1 and not _SIGNED_NAME.search(custom.name)
        made.append(Label(slug if is_safe else custom.name, custom.name, tuple(custom.aliases)))
    axis = Axis(name, tuple(made))
    for position, label in enumerate(axis.labels):
        for text in (label.name, *label.aliases):
            if axis.find(text) != position:
                raise ValueError(f"two {name}s are called {text!r}")
    return axis


_KEYS_OF_SOURCE = {
    "fields": {"field", "confidence", "probabilities"},
    "folder": set(),
    "classifier": {"model", "url_model", "max_tokens", "known_answer"},
    "zero_shot": {"model", "max_tokens"},
}


class LabelSettings(Settings):
    source: LabelSource = "fields"
    """Record fields, a file's deepest folder that the taxonomy lists, classifiers, or likeness to descriptions."""
    scope: Literal["all", "sample"] = "all"
    """`sample` labels in priority order until the bins are full. It draws the same sample, and estimates bin sizes."""
    max_docs: PositiveInt | None = None
    """Under `scope: sample`, the most documents to look at. Default: 20 million, or `corpus.reserve` if less."""
    topic: Annotated[AxisSettings | None, BeforeValidator(_field_by_name)] = AxisSettings()
    """The field that holds the topic, or this axis's own settings. `null` drops the axis."""
    format: Annotated[AxisSettings | None, BeforeValidator(_field_by_name)] = AxisSettings()
    """The field that holds the format, or this axis's own settings. `null` drops the axis."""
    taxonomy: TaxonomySettings | None = None
    """Labels of your own. Default: WebOrganizer's 24 topics and 24 formats."""
    skip_unknown: bool = False
    """Leaves a document unlabelled, and counts it, when its field holds a label that the taxonomy lacks."""
    trust_remote_code: bool = False
    """Lets the labelling models run the Python code in their repositories, as WebOrganizer's must."""

    @model_validator(mode="after")
    def _axes_are_usable(self) -> Self:
        if not self.axes():
            raise ValueError("a study needs topics or formats")
        if self.scope == "all" and self.max_docs:
            raise KeyMistake("this caps `scope: sample`, and the scope is `all`", "max_docs")
        self.build_taxonomy()
        for name in AXES:
            if name not in self.axes() and getattr(self, name) not in (None, AxisSettings()):
                raise ValueError(f"{name} is set, but the taxonomy has no {name}s. List them, or write `weborganizer`")
        if self.source != "fields" and all(axis.source != self.source for axis in self.axes().values()):
            raise ValueError(f"no axis uses the source {self.source}. A bare name after `topic:` means a field")
        for name, axis in self.axes().items():
            given = (getattr(self, name)).model_dump(exclude_none=True)
            if extra := sorted(set(given) - _KEYS_OF_SOURCE[axis.source or self.source] - {"source"}):
                raise ValueError(f"{name}.{extra[0]} does not apply to the source {axis.source}")
            if axis.source == "classifier" and given.get("model") is None:
                if self.custom_labels(name):
                    raise ValueError(f"{name}.model is required to classify into labels of your own")
                if not self.trust_remote_code:
                    raise ValueError(
                        "WebOrganizer's classifiers run Python code from their repositories. "
                        "Allow it with `trust_remote_code: true` in this section, or use `source: zero_shot`"
                    )
        return self

    @property
    def only_sample(self) -> bool:
        return self.scope == "sample"

    def custom_labels(self, name: AxisName) -> list[CustomLabel] | None:
        """Empty for WebOrganizer's labels, and None if the taxonomy lacks this axis."""
        if self.taxonomy is None:
            return []
        return self.taxonomy.topics if name == "topic" else self.taxonomy.formats

    def axes(self, preset: str | None = None) -> dict[AxisName, AxisSettings]:
        """The axes in use, with their defaults filled in."""
        axes = {}
        for name, axis in zip(AXES, (self.topic, self.format), strict=True):
            if axis is None or self.custom_labels(name) is None:
                continue
            defaults: dict[str, str] = {"source": axis.source or self.source}
            if defaults["source"] == "fields":
                path = axis.field or (DOLMA3_LABELS[name] if preset == "dolma3" else name)
                defaults |= {"field": path, "confidence": axis.confidence or f"{path}_confidence"}
            elif axis.model is None and defaults["source"] == "zero_shot":
                defaults["model"] = EMBEDDING_MODEL
            elif axis.model is None and defaults["source"] == "classifier":
                classifier = f"WebOrganizer/{name.title()}Classifier"
                defaults |= {"model": f"{classifier}-NoURL", "url_model": axis.url_model or classifier}
            axes[name] = axis.model_copy(update=defaults)
        return axes

    def field_paths(self, preset: str | None) -> list[str]:
        """The dotted paths from which labels, confidences and probabilities are read."""
        axes = self.axes(preset).values()
        return [path for axis in axes for path in (axis.field, axis.confidence, axis.probabilities) if path]

    @cached_property
    def _taxonomy(self) -> Taxonomy:
        def axis(name: AxisName, standard: Axis) -> Axis:
            if name not in self.axes():
                return Axis(name, (Label("all", "All"),))  # stands in for the axis that the study does without
            labels = self.custom_labels(name)
            return _custom_axis(name, labels) if labels else standard

        return Taxonomy(axis("topic", WEB_ORGANIZER.topics), axis("format", WEB_ORGANIZER.formats))

    def build_taxonomy(self) -> Taxonomy:
        return self._taxonomy


def whole_corpus_quota(records: int | None, traces_behaviour: bool) -> int | None:
    """The `docs_per_bin` that takes all of a small corpus. A sample would miss the few sources of a behaviour."""
    most = MOST_TRACED_WHOLE if traces_behaviour else _MOST_WHOLE
    return most if records is not None and records <= most else None


def first_docs_per_bin(bins: int) -> int:
    """A map of few bins gets more documents in each, so that it is no noisier as a whole."""
    return max(2, min(2304 // bins, 48))


class SampleSettings(Settings):
    docs_per_bin: PositiveInt = 500
    """Documents drawn from each bin. Default: all of a small corpus, or else 2 to 48. The paper has 10,000."""
    tokens_per_bin: PositiveInt | None = None
    """In place of `docs_per_bin`, draws from each bin until it holds this many tokens."""
    proportional_docs: PositiveInt | None = None
    """In place of `docs_per_bin`, draws this many documents in all, each bin in proportion to its size."""
    min_tokens: NonNegativeInt = 2
    """Shorter documents are not drawn. The paper uses 512."""
    seed: int = Field(default=42, ge=-(2**63), lt=2**64)
    """Keys the hash that orders the documents."""
    wave_size: PositiveInt = 500
    """Documents of each bin in one shard. It changes no score."""
    until_reliability: float | None = Field(default=None, gt=0, lt=1)
    """Scores wave after wave, and stops once each benchmark's map is this reliable or more documents cannot help."""

    @model_validator(mode="after")
    def _one_draw(self) -> Self:
        by_count = not (self.tokens_per_bin or self.proportional_docs)
        one_wave = by_count and self.docs_per_bin <= self.wave_size and "wave_size" not in self.model_fields_set
        if self.until_reliability and one_wave:
            message = f"it can stop only between waves, and one wave is {self.wave_size} documents a bin. Set wave_size"
            raise KeyMistake(message, "until_reliability")
        draws = [key for key in ("docs_per_bin", "tokens_per_bin", "proportional_docs") if getattr(self, key)]
        if len(given := [key for key in draws if key in self.model_fields_set]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} are two ways to draw: give only one")
        return self
