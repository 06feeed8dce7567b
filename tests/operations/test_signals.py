import signal

import psutil
import pytest
from operations_support import CAPPROV, find_job, free_port, running, wait_for
from support import write_study


@pytest.mark.slow
def test_kill_stops_a_ui_that_a_script_started_in_the_background(tmp_path, tiny_model):
    port = free_port()
    command = [*CAPPROV, "ui", write_study(tmp_path, tiny_model), "--root", tmp_path / "store", "--port", port]
    with running(command, tmp_path / "ui.log", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)) as ui:
        wait_for(lambda: find_job(f"http://127.0.0.1:{port}", "run_study"), "the UI", 300)
        family = psutil.Process(ui.pid).children(recursive=True)
        ui.terminate()
        ui.wait(60)
        _, alive = psutil.wait_procs(family, 60)
    assert family
    assert not alive
