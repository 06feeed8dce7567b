"""Every figure of the report as PNG and PDF, with the captions in one text file."""

import json
from pathlib import Path

from capprov.files.storage import atomic_file
from capprov.graph.pipeline import Pipeline
from capprov.messages.progress import progress
from capprov.report.style import render_figure
from capprov.stages.report import FIGURES_FILE

_PRINT_SCALE = 3  # over 300 dots an inch when a map fills the width of a page


def export_figures(pipeline: Pipeline, out: Path) -> list[Path]:
    figures = json.loads(pipeline.output("report").file(FIGURES_FILE).read_text())
    paths = []

    def write(name: str, content: bytes) -> None:
        with atomic_file(out / name) as temporary:
            temporary.write_bytes(content)
        paths.append(out / name)

    with progress("Drawing", len(figures), "figures") as advance:
        for figure in figures:
            for suffix, content in render_figure(figure["spec"], _PRINT_SCALE).items():
                write(f"{figure['name']}.{suffix}", content)
            advance(1)
    write("captions.txt", "".join(f"{figure['name']}\n{figure['caption']}\n\n" for figure in figures).encode())
    return paths
