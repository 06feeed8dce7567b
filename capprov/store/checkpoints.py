"""The saved progress of an unfinished output."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from capprov.files.opening import file_digest
from capprov.files.storage import Bucket, Folder, atomic_file
from capprov.messages import console


@dataclass(frozen=True)
class Checkpoints:
    """Named files that outlive a killed job and go when its output is published."""

    folder: Path
    bucket: Bucket | None = None
    """With one, `folder` only holds local copies of the files under `prefix` there."""
    prefix: str = "."

    @property
    def _files(self) -> Folder | Bucket:
        return self.bucket or Folder(self.folder)

    def _digests(self, name: str) -> list[bytes]:
        return (self._files.read(f"{self.prefix}/{name}.sha256") or b"").split()

    @contextmanager
    def saving(self, name: str) -> Iterator[Path]:
        """Gives a local path to write; the checkpoint is replaced atomically when the block ends."""
        with atomic_file(self.folder / name) as temporary:
            yield temporary
            # Earlier digests stay valid, so a kill between the two writes keeps the checkpoint before this one.
            digests = [file_digest(temporary).encode(), *self._digests(name)[:7]]
            self._files.write(f"{self.prefix}/{name}.sha256", b"\n".join(digests))
            if self.bucket:
                self.bucket.upload(temporary, f"{self.prefix}/{name}")

    def load(self, name: str) -> Path | None:
        """A local path to the checkpoint, or None if there is none or it is damaged."""
        path = self.folder / name
        if not (self.bucket.download(f"{self.prefix}/{name}", path) if self.bucket else path.exists()):
            return None
        if file_digest(path).encode() not in self._digests(name):
            console.print(f"The checkpoint {path} is damaged, so its work is done again.")
            return None
        return path

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.bucket:
            self.bucket.remove(self.prefix)
