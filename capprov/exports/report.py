"""The report, out of the store."""

import shutil
from pathlib import Path

from capprov.files.storage import atomic_file
from capprov.graph.pipeline import Pipeline
from capprov.stages.report import REPORT_FILE


def export_report(pipeline: Pipeline, out: Path) -> list[Path]:
    page = pipeline.output("report").file(REPORT_FILE)
    with atomic_file(out / REPORT_FILE) as temporary:
        shutil.copyfile(page, temporary)
    return [out / REPORT_FILE]
