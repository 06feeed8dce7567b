import json
import os

import fsspec
import pytest

from capprov import CapprovError
from capprov.files.opening import Digests

ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # the SHA-256 standard's own example


def test_local_and_remote_files_have_their_sha256(tmp_path):
    (tmp_path / "f[1]").write_bytes(b"abc")
    fsspec.filesystem("memory").pipe_file(f"{tmp_path}/f[1]", b"abc")
    assert Digests().measure(f"{tmp_path}/f[1]") == Digests().measure(f"memory://{tmp_path}/f[1]") == (3, ABC)
    for prefix in ("", "memory://"):
        with pytest.raises(CapprovError, match="gone: cannot read it"):
            Digests().measure(f"{prefix}{tmp_path}/gone")


def test_a_later_process_reads_only_what_was_touched(tmp_path):
    path, first = tmp_path / "f", Digests()
    path.write_bytes(b"abc")
    first.local(path)
    later = Digests(json.loads(json.dumps(first.known).replace(ABC, "not read again")))
    assert later.local(path) == "not read again"
    os.utime(path, (1, 1))
    assert later.local(path) == ABC


def test_a_replacement_with_the_same_size_and_date_is_noticed(tmp_path):
    digests = Digests()
    for name, data in {"a": b"xyz", "b": b"abc"}.items():
        (tmp_path / name).write_bytes(data)
        os.utime(tmp_path / name, (1, 1))
    assert digests.local(tmp_path / "a") != ABC
    (tmp_path / "b").replace(tmp_path / "a")
    assert digests.local(tmp_path / "a") == ABC
