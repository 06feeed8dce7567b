"""What a study made for people and for other models: its report, figures and adapters."""

import json
import shutil
from pathlib import Path

from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, tracked
from capprov.schemas.unlearning import ADAPTER_FOLDER
from capprov.stages.report import FIGURES_FILE, REPORT_FILE
from capprov.stages.unlearning.rounds import AllRounds

_PRINT_SCALE = 4.5  # 300 dots an inch when a map fills the width of a page


def export_report(pipeline: Pipeline, out: Path) -> list[Path]:
    return [shutil.copyfile(pipeline.holding("report").output("report").file(REPORT_FILE), out / REPORT_FILE)]


def export_figures(pipeline: Pipeline, out: Path) -> list[Path]:
    from capprov.report.style import render_figure

    figures = json.loads(pipeline.holding("report").output("report").file(FIGURES_FILE).read_text())
    names, captions = [], []
    for figure in tracked("Drawing", figures, "figures"):
        files, least_width = render_figure(figure["spec"], _PRINT_SCALE)
        for suffix, content in files.items():
            names.append(f"{figure['name']}.{suffix}")
            (out / names[-1]).write_bytes(content)
        captions.append(f"{figure['name']}\n{figure['caption']}\nPrint it at least {least_width} mm wide.\n\n")
    (out / "captions.txt").write_text("".join(captions), encoding="utf-8")
    return [out / name for name in [*names, "captions.txt"]]


def export_adapters(pipeline: Pipeline, out: Path) -> list[Path]:
    if pipeline.study.unlearning is None:
        raise CapprovError("this study has no `unlearning` section, so it has no adapters")
    sources = {
        out / row["run"] / Path(name).name: output.file(name)
        for row, output in AllRounds(pipeline.holding("unlearning_outcomes")).finished()
        for name in output.names
        if name.startswith(f"{ADAPTER_FOLDER}/")
    }
    if not sources:
        raise CapprovError("no unlearning run has an adapter: see stop_reason in the table unlearning_outcomes")
    for path, source in sources.items():
        path.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, path)
    return list(sources)
