"""Writes what a user asked for so that it appears whole or not at all, and leaves nothing behind."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from capprov.files.storage import sync
from capprov.messages import CapprovError

_DRAFT = ".capprov-draft-"


@contextmanager
def draft_folder(place: Path) -> Iterator[Path]:
    """A hidden folder in `place`, or in its nearest parent that exists, from which a rename can publish files."""
    home = next(folder for folder in (place, *place.parents) if folder.exists())
    try:
        for abandoned in (draft for folder in (home, *home.absolute().parents) for draft in folder.glob(f"{_DRAFT}*")):
            with suppress(OSError), FileLock(abandoned / "lock", timeout=0):  # a killed process holds no lock
                shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=home) as work, FileLock(Path(work, "lock")):
            (files := Path(work, "files")).mkdir()
            yield files
    except OSError as error:
        cause = error.strerror or error
        raise CapprovError(f"cannot write in {place}: {cause}. What was there is unchanged.") from None


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """Gives a name for a file or a folder, which takes the place of `path` if the block succeeds."""
    is_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))  # it may lead to a user's log
    if is_stream or (path.exists() and not (path.is_file() or path.is_dir())):
        raise CapprovError(f"{path} is a device or a pipe. Name a file.")
    path = Path(os.path.realpath(path))
    with draft_folder(path.parent) as work:
        yield (draft := work / "draft")
        publish(draft, path)


def publish(draft: Path, path: Path) -> None:
    for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
        sync(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with published(path) as draft:
        draft.write_text(text, encoding="utf-8")
