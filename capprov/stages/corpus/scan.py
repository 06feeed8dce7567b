"""The stage that reads the corpus, and how later stages get at what it kept."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from capprov.corpus.reserve import RESERVE_FILE, UNIFORM_BYTES, Reserve, ReserveReader, reserve_share
from capprov.corpus.scan import Batch, scan_files
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import progress
from capprov.schemas.corpus import ID_SCAN, SKIPPED_ROWS
from capprov.stages.corpus.sources import BATCHES, SourceBatch
from capprov.store import DamagedOutput, Output, fingerprint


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
        """A reserve that the study asks for is renewed by a new scan when it changes. The default one is not."""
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
