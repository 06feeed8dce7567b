"""The local Dagster instance, which lives beside the store."""

import re
import shutil
from pathlib import Path

import dagster as dg

from capprov.files.storage import Folder
from capprov.store import Store

SETTINGS = Path(__file__).with_name("dagster.yaml")
UNDER_WAY = [dg.DagsterRunStatus[name] for name in ("QUEUED", "STARTING", "STARTED", "CANCELING")]
_EARLIER_CLASS = re.compile(r"^instance_class:.*(\n[ \t]+.*)*\n?", re.MULTILINE)


def instance_home(store: Store) -> Path:
    """Makes the instance if need be. It appears whole or not at all, since Dagster cannot open half of one."""
    home = store.root / "dagster"
    if not home.exists():
        with store.lock("dagster"), store.scratch() as folder:
            if not home.exists():
                shutil.copyfile(SETTINGS, folder / SETTINGS.name)
                with dg.DagsterInstance.local_temp(str(folder)) as instance:
                    instance.get_asset_keys()
                folder.rename(home)
    if "StudyInstance" in (settings := (home / SETTINGS.name).read_text()):  # a class that an earlier release had
        Folder(home).write(SETTINGS.name, _EARLIER_CLASS.sub("", settings).encode())
    return home


def open_instance(store: Store) -> dg.DagsterInstance:
    return dg.DagsterInstance.local_temp(str(instance_home(store)))
