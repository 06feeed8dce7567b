"""The check that ends a deployment: a run with one trial pod of each kind that the study will ask for.

`deploy.sh` runs this module in the webserver's pod.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from capprov.messages import CapprovError, console
from capprov_assets import remote
from capprov_assets.trials import LOCK_TAG, LONGEST_SECONDS, trials
from capprov_resources.scheduling import Outlook
from capprov_resources.study import deployed_study

SHARED = Path("/shared")
_URL = "http://127.0.0.1:3000"
_VERDICTS = {
    Outlook.HOPELESS.value: "error: {key}: {reason}",
    Outlook.BUSY.value: "warning: {key}: not checked. {reason}",
}
_PATIENCE_SECONDS = 20
"""How long the check goes on once no pod that is left can start."""


def _verdicts(run_id: str, keys: dict[str, str]) -> Iterator[str]:
    """A line for each trial. `keys` has each step's section of the study."""
    stuck, start, last_news = dict[str, str](), time.monotonic(), time.monotonic()
    for run in remote.poll(_URL, run_id):
        for event in run["eventConnection"]["events"]:
            step, kind, last_news = event.get("stepKey"), event["__typename"], time.monotonic()
            if news := re.fullmatch(r"The pod of the step (\w+) ([\w ]+)\. (.*)", event["message"], re.DOTALL):
                console.print(f"{keys.get(news[1], news[1])}: its pod {news[2]}. {news[3]}")
                stuck[news[1]] = _VERDICTS.get(news[2], "").format(key=keys.get(news[1]), reason=news[3])
            elif kind == "ExecutionStepStartEvent":
                stuck[step] = ""
            elif kind == "ExecutionStepOutputEvent":
                yield f"{keys.pop(step)}: {remote.output_text(event)}."
            elif kind == "ExecutionStepFailureEvent":
                yield f"error: {keys.pop(step)}: {remote.failure_text(event)}"
        if run["status"] in remote.ENDS or not keys:
            break
        all_stuck = all(map(stuck.get, keys)) and time.monotonic() - last_news > _PATIENCE_SECONDS
        if all_stuck or time.monotonic() - start > LONGEST_SECONDS:
            remote.client(_URL).terminate_run(run_id)
            break
    yield from (
        stuck.get(step) or f"error: {key}: its pod did not finish in the run {run_id}." for step, key in keys.items()
    )


def main() -> bool:
    pipeline, is_sound = deployed_study(), True
    compute = pipeline.study.compute
    if (size := shutil.disk_usage(SHARED).total) < 0.9 * compute.volume_bytes:  # a filesystem takes its own share
        console.print(f"warning: {SHARED} holds {size / 2**30:,.0f} GiB, and compute.volume is {compute.volume}.")
    subprocess.run(
        ["dagster", "instance", "concurrency", "set", compute.gpu.pool, str(compute.gpu.max_pods)], check=True
    )
    remote.client(_URL).reload_repository_location("capprov")  # the webserver may have started before it
    if "--no-pods" not in sys.argv:
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=SHARED) as folder, FileLock(lock := f"{folder}/lock"):
            run_id = remote.launch(_URL, "try_pods", tags={LOCK_TAG: lock})
            for line in _verdicts(run_id, {trial.step: trial.key for trial in trials(pipeline)}):
                console.print(line)
                is_sound &= not line.startswith("error: ")
    return is_sound


if __name__ == "__main__":
    try:
        sys.exit(not main())
    except (CapprovError, OSError) as error:
        sys.exit(f"error: {error}")
