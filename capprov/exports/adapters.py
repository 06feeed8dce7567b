"""Each unlearning run's LoRA adapter, in a folder that `peft.PeftModel.from_pretrained` loads."""

import shutil
from pathlib import Path

from capprov.files.storage import atomic_file
from capprov.graph.pipeline import Pipeline
from capprov.messages.errors import CapprovError
from capprov.schemas.unlearning import ADAPTER_FOLDER
from capprov.stages.unlearning.rounds import AllRounds


def export_adapters(pipeline: Pipeline, out: Path) -> list[Path]:
    if pipeline.study.unlearning is None:
        raise CapprovError("this study has no `unlearning` section, so it has no adapters")
    sources = {
        out / row["run"] / Path(name).name: output.file(name)
        for row, output in AllRounds(pipeline).finished()
        for name in output.names
        if name.startswith(f"{ADAPTER_FOLDER}/")
    }
    if not sources:
        raise CapprovError("no unlearning run has an adapter: see stop_reason in the table unlearning_outcomes")
    for path, source in sources.items():
        with atomic_file(path) as temporary:
            shutil.copyfile(source, temporary)
    return list(sources)
