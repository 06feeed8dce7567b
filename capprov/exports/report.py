"""The report, out of the store."""

import shutil
from pathlib import Path

from capprov.pipeline import Pipeline
from capprov.stages.report import REPORT_FILE
from capprov.store import atomic_file


def export_report(run: Pipeline, out: Path) -> list[Path]:
    page = run.output("report").file(REPORT_FILE)
    with atomic_file(out / REPORT_FILE) as temporary:
        shutil.copyfile(page, temporary)
    return [out / REPORT_FILE]
