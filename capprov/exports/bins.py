"""Each map as a CSV in the paper's published layout."""

from pathlib import Path

from capprov.analysis.bin_files import write_bin_file
from capprov.files.storage import atomic_file
from capprov.graph.pipeline import Pipeline
from capprov.messages.progress import console
from capprov.operations.previews import study_report_inputs


def export_bins(pipeline: Pipeline, out: Path) -> list[Path]:
    inputs, paths = study_report_inputs(pipeline), []
    label = "_partial" if inputs.partial else ""
    for name in pipeline.study.query_sets:
        rows = inputs.rows("bin_matrices", benchmark=name)
        paths.append(out / f"zscored_{inputs.stem(name)}{label}.csv")
        with atomic_file(paths[-1]) as temporary:
            write_bin_file(temporary, rows)
    # The layout has no place for these.
    for note in [*inputs.notices, *(f"{name}: {warning}" for name, warning in inputs.warnings.items())]:
        console.print(f"note: {note}")
    return paths
