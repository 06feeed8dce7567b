"""How a batch of files is read, the stage that scans it, and how later stages get at the texts that it kept."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from capprov.corpus.contents import TextFields
from capprov.corpus.documents import RecordLayout
from capprov.corpus.reserve import RESERVE_FILE, UNIFORM_BYTES, Reserve, ReserveReader, reserve_share
from capprov.corpus.scan import Batch, scan_files
from capprov.corpus.sources import SourceFile
from capprov.files.opening import Digests
from capprov.files.records import file_kind
from capprov.graph import STUDY, Facts, Input, Inputs, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import progress
from capprov.schemas.corpus import ID_SCAN, SKIPPED_ROWS
from capprov.stages.corpus.sources import BATCHES, SourceShards, digests_ref, source_batches
from capprov.store import DamagedOutput, Output, fingerprint

_READER_VERSION = 2
"""Raise it when CSV files, chats or token records are read differently. No other corpus is then scanned again."""


class SourceBatch(Inputs):
    """One batch of source files, and the settings with which it is read. Moving the files changes no recipe."""

    listing = Input(SourceShards)
    paths = Setting(STUDY.corpus.paths, changes_result=False)
    id_field = Setting(STUDY.corpus.fields.id)
    text_field = Setting(STUDY.corpus.fields.text)
    prompt_fields = Setting(STUDY.corpus.fields.prompt)
    system_field = Setting(STUDY.corpus.fields.system)
    chat_template = Setting(STUDY.corpus.chat_template)
    loss = Setting(STUDY.corpus.loss)
    may_be_structured = Setting(STUDY.corpus.fields.may_be_structured)
    encoding = Setting(STUDY.corpus.encoding)
    missing_ids = Setting(STUDY.corpus.missing_ids)
    skip_bad_rows = Setting(STUDY.corpus.skip_bad_rows)
    max_line_mb = Setting(STUDY.corpus.max_line_mb)

    @stands_for(listing, id_field, text_field, max_line_mb, loss, may_be_structured)
    def _content_and_fields(self) -> Recipe:
        recipe: dict[str, Any] = {
            "files": fingerprint([[file.name, file.digest] for file in self.files]),
            "fields": [self.id_field, self.text_field],
            # Without skipping, the limit decides only whether there is a result.
            "max_line_mb": self.max_line_mb if self.skip_bad_rows else None,
        }
        if self.may_be_structured or any(file_kind(file.path) == "csv" for file in self.files):
            recipe["reader"] = _READER_VERSION
        return recipe | ({"loss": self.loss} if self.may_be_structured else {})

    @property
    def files(self) -> list[SourceFile]:
        return source_batches(self.listing)[self.key]

    def layout(self, *paths: Iterable[str]) -> RecordLayout:
        """Says where a record holds its id and text. `paths` names further fields to read, such as labels or a URL."""
        fields = self.text_field, tuple(self.prompt_fields), self.system_field
        text = TextFields(*fields, self.chat_template, as_trained=self.loss == "replies")
        return RecordLayout(self.id_field, text, self.missing_ids == "hash", tuple(chain(*paths)), self.encoding)

    def open(self, *paths: Iterable[str]) -> Batch:
        digests = self.listing.cached("digests", lambda: Digests(self.store.read_ref(digests_ref(self.paths))))
        return Batch(self.files, self.layout(*paths), digests, self.max_line_mb * 2**20)


class IdScan(Stage):
    """The id and place of every row of the corpus.

    One row for each row of a batch of source files: its id, the hash of its text and its place.
    """

    name = "id_scan"
    tables = {"id_scan": ID_SCAN, "skipped_rows": SKIPPED_ROWS}
    partitions = BATCHES

    batch = Uses(SourceBatch)
    reserve = Setting(STUDY.corpus.reserve)
    seed = Setting(STUDY.sample.seed)
    labels = Setting(STUDY.labels)
    preset = Setting(STUDY.corpus.preset)
    url_fields = Setting(STUDY.corpus.url_fields)

    @stands_for(reserve, seed, labels, preset, url_fields)
    def _stated_reserve(self) -> Recipe:
        """The reserve is in the recipe only if the study sets it, so a change in the default one causes no new scan."""
        return {"reserve": [self.reserve, self.seed, self._paths]} if self.reserve else {}

    @property
    def _paths(self) -> list[str]:
        return sorted({*self.url_fields, *self.labels.field_paths(self.preset)})

    def _reserve(self) -> Reserve | None:
        """Which texts the scan keeps. By default it keeps none of local files, which are cheap to read again."""
        if not (self.reserve or any("://" in file.path for file in self.batch.files)):
            return None
        size = self.batch.listing.output.facts["bytes"]
        share = reserve_share(self.reserve, size)
        return Reserve(share, min(share, UNIFORM_BYTES / max(size, 1)), self.seed, self._paths)

    def build(self, out: Path) -> Facts:
        if self.batch.skip_bad_rows and (facts := self._take_strict_scan(out)):
            return facts
        reserve = self._reserve()
        batch = self.batch.open(self.batch.layout().text.optional, reserve.paths if reserve else ())
        with progress(f"Scanning {self.key}", sum(file.size for file in batch.files) / 1e6, "MB") as advance:
            counts = scan_files(batch, out, self.batch.skip_bad_rows, reserve, advance)
        return {**counts, "max_line_mb": self.batch.max_line_mb} | ({"reserve": asdict(reserve)} if reserve else {})

    def _take_strict_scan(self, out: Path) -> Facts | None:
        """Reuses a scan that was made without `skip_bad_rows`. It met no bad row, so skipping would change nothing."""
        inputs = self.own.recipe["inputs"] | {"skip_bad_rows": False, "max_line_mb": None}
        recipe = self.own.recipe | {"inputs": inputs}
        strict = Output(self.store, self.name, self.key, recipe, fingerprint(recipe))
        if not (strict.exists and 0 < strict.facts.get("max_line_mb", 0) <= self.batch.max_line_mb):
            return None
        try:
            files = [strict.file(name) for name in strict.names]
        except DamagedOutput:
            return None
        for path in files:
            try:
                os.link(path, out / path.name)
            except OSError:  # not every volume has hard links
                shutil.copyfile(path, out / path.name)
        return strict.facts


class ScannedBatch(SourceBatch):
    """A batch that is read from the texts that its scan kept, and from its files only where those fall short."""

    scan = Input(IdScan)

    @stands_for(scan)
    def _scan_changes_no_document(self) -> Recipe:
        return {}

    def open(self, *paths: Iterable[str]) -> Batch:
        batch, scan = super().open(*paths), self.scan.output
        if (kept := scan.facts.get("reserve")) and set(batch.layout.values) <= set(kept["paths"]):
            return replace(batch, reserve=ReserveReader(scan.file(RESERVE_FILE), kept["paths"]))
        return batch
