"""The working set as the paper's scoring jobs read it: `{id, text}` lines, dealt round-robin into shards."""

import json
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from capprov.files.storage import atomic_file
from capprov.graph.pipeline import Pipeline
from capprov.messages.progress import progress
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.schemas.documents import stored_documents

_MOST_FILES = 128
"""All are open at once, and some systems allow a process only 256 files."""


def export_documents(pipeline: Pipeline, out: Path) -> list[Path]:
    """As many files as the study has shards, up to 128."""
    shards = pipeline.outputs("working_set")
    count = min(len(shards), _MOST_FILES)
    paths = [out / "documents" / f"shard_{index:03d}_of_{count:03d}.jsonl" for index in range(count)]
    with ExitStack() as stack, progress("Exporting documents", len(shards), "shards") as advance:
        temporaries = [stack.enter_context(atomic_file(path)) for path in paths]
        files = cycle([stack.enter_context(path.open("w", encoding="utf-8")) for path in temporaries])
        for shard in shards:
            for record in stored_documents(shard.file(DOCUMENTS_FILE)):
                next(files).write(json.dumps({"id": record["id"], "text": record["text"]}) + "\n")
            advance(1)
    for earlier in set((out / "documents").glob("shard_???_of_???.jsonl")) - set(paths):
        earlier.unlink()  # of an export with another number of files, whose documents would be there twice
    return paths
