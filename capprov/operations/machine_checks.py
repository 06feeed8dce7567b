"""Whether a machine can work on a study: its volume, the store, the inputs and the GPU."""

import os
import re
import uuid
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from capprov.evaluation.readers.kinds import KINDS
from capprov.files.opening import explaining, filesystem_of
from capprov.files.records import file_kind
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError
from capprov.models.memory import driver_version, no_gpu_message
from capprov.models.pins import pin_model
from capprov.store import Store
from capprov.study import Study

_MOST_FOLDERS = 20


def check_volume(lock: Path) -> str:
    """Another pod holds `lock`, in a folder that it has made."""
    if not lock.exists():
        raise CapprovError(
            f"this pod does not see {lock}, which another has written. The volume must be ReadWriteMany."
        )
    with explaining(f"cannot write and lock files in {lock.parent}"):
        with FileLock(lock.with_name(uuid.uuid4().hex), timeout=0):
            lock.with_name(uuid.uuid4().hex).write_bytes(b"written")
        try:
            FileLock(lock).acquire(timeout=0)
        except Timeout:
            return "the volume is writable and locks"
    raise CapprovError(
        "this pod got a lock that another holds, so two pods could write one checkpoint. The volume must share flock "
        "between nodes: on NFS use version 4 with no `nolock` or `local_lock`, and on Lustre `flock`."
    )


def check_store(store: Store) -> str:
    name = f"trial-{uuid.uuid4().hex}"
    try:
        store.files.write(name, b"written")
        store.files.read(name)
        store.files.remove(name)
    except OSError as error:
        raise CapprovError(f"cannot write to the store {store.files.url}: {error.strerror}") from None
    return "the store is writable"


def check_inputs(study: Study, generated: Path) -> str:
    """Reads a little of each, since a gated repository can be listed by anyone. Nothing is yet in `generated`."""
    places = {place: about for place, about in _inputs(study) if not Path(place).is_relative_to(generated)}
    problems = []
    for place, (key, is_model) in places.items():
        try:
            (pin_model if is_model and not os.path.isabs(place) else _read_a_little)(place)
        except CapprovError as error:
            problems.append(f"{key}: {error}")
    if problems:
        raise CapprovError("\n".join([*problems, "Pods see only /shared, and the keys in capprov-credentials."]))
    return f"{len(places)} inputs can be read" if places else "the inputs are generated"


def _inputs(study: Study) -> Iterator[tuple[str, tuple[str, bool]]]:
    """The place of each input, with its key in the study and whether it is a model."""
    models: dict[str, str | None] = {f"model.{role}": name for role, name in study.model_names.items()}
    for axis, its in study.labels.axes().items():
        models |= {f"labels.{axis}.model": its.model, f"labels.{axis}.url_model": its.url_model}
    yield from ((name, (key, True)) for key, name in models.items() if name)
    yield from ((path, ("corpus.paths", False)) for path in study.corpus.paths)
    for section, own in (("benchmarks", study.benchmarks), ("probes", study.probes)):
        for name, settings in own.items():
            dataset = settings.dataset or (KINDS[settings.kind].dataset if settings.kind in KINDS else "")
            on_hub = f"hf://datasets/{dataset}" if "/" in dataset else None
            source = settings.path or (dataset if os.path.isabs(dataset) else on_hub)
            yield from ((place, (f"{section}.{name}", False)) for place in (source, settings.shots_path) if place)


def _read_a_little(path: str) -> None:
    from huggingface_hub import is_offline_mode

    path = path.rpartition("::")[2]  # the archive, if the path leads into one
    if path.startswith("hf://") and is_offline_mode():
        return
    with explaining(f"cannot read {path}", absent=f"{path}: there is no such file or folder, or no access to it"):
        files, inner = filesystem_of(path)
        top = re.sub(r"/[^/]*[*?\[].*", "", inner)
        if files.info(top)["type"] != "directory":
            files.cat_file(top, 0, 1)
            return
        for folder, _, names in islice(files.walk(top, on_error="raise"), _MOST_FOLDERS):
            if data := [name for name in names if file_kind(name) not in (None, "text")]:
                files.cat_file(f"{folder}/{data[0]}", 0, 1)
                return


def check_gpu(allow_cpu: bool) -> str:
    import torch

    if torch.cuda.is_available():
        with explaining("the GPU cannot multiply matrices"):
            ones = torch.ones(8, 8, device="cuda")
            (ones @ ones).sum().item()
        return f"{torch.cuda.get_device_name()} with driver {driver_version()}"
    if not allow_cpu:
        raise CapprovError(no_gpu_message(driver_version()))
    return "no GPU, which allow_cpu permits"


def findings(pipeline: Pipeline, lock: Path, parts: Collection[str]) -> tuple[list[str], list[str]]:
    """Runs the checks that `parts` names. Gives the messages of those that passed, and of those that failed."""
    checks: dict[str, Callable[[], str]] = {
        "volume": partial(check_volume, lock),
        "store": partial(check_store, pipeline.store),
        "inputs": partial(check_inputs, pipeline.study, pipeline.store.root / "outputs"),
        "gpu": partial(check_gpu, pipeline.study.compute.gpu.allow_cpu),
    }
    passed, failed = [], []
    for part in sorted(parts):
        try:
            passed.append(checks[part]())
        except CapprovError as error:
            failed.append(str(error))
    return passed, failed
