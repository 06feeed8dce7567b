"""A study over local files needs no network, and its libraries print nothing."""

import subprocess
import sys

from support import write_study

RUN = """
import sys

def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print("network:", arguments)
        raise OSError("no network")

sys.addaudithook(refuse)
import capprov
from capprov.messages import console

console.quiet = True
study = capprov.open_study("study.yaml", "store")
study.run()
print(len(study.table("findings")) > 0)
"""


def test_a_local_study_runs_to_its_report_offline_and_without_noise(tmp_path, tiny_model):
    unlearning = {"experiments": "single_topic", "topics": "software", "trainer": {"max_steps": 1, "max_tokens": 32}}
    write_study(tmp_path, tiny_model, unlearning=unlearning)
    result = subprocess.run([sys.executable, "-c", RUN], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("True\n", "")
