"""The check that ends a deployment, as far as it needs no cluster."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext

import pytest
from filelock import FileLock
from hub_support import local_hub
from kubernetes import client
from operations_support import quick_example, require
from support import corpus_rows, write_jsonl, write_study

from capprov import CapprovError, open_study
from capprov.models.memory import driver_version, no_gpu_message, refuse_old_driver
from capprov.operations.machine_checks import check_inputs, check_store, check_volume
from capprov.store import Store
from capprov.study import load_study
from capprov_assets.readiness import trials
from capprov_resources.cluster import Outlook, pending


def test_each_kind_of_pod_is_tried_once(tmp_path):
    stages = {"shard_scores": {"deadline_seconds": 9}, "preflight": {"memory": "1Gi"}, "report": {"cpus": 1}}
    pipeline = open_study(quick_example(tmp_path, compute={"stages": stages}), tmp_path / "root")
    assert {trial.key: trial.parts - {"volume", "store"} for trial in trials(pipeline)} == {
        "compute.cpu": {"inputs"},
        "compute.gpu": {"gpu"},
        "compute.stages.preflight": {"gpu"},
        "compute.stages.report": set(),
    }


def test_a_volume_must_show_another_pods_file_and_its_lock(tmp_path):
    lock = tmp_path / "lock"
    with pytest.raises(CapprovError, match="must be ReadWriteMany"):
        check_volume(lock)
    with FileLock(lock):
        assert "locks" in check_volume(lock)
    lock.touch()  # what a pod sees where each node keeps its locks to itself
    with pytest.raises(CapprovError, match="must share flock"):
        check_volume(lock)


def test_the_store_is_tried_and_left_as_it_was(tmp_path):
    store = Store(tmp_path / "root")
    assert "writable" in check_store(store)
    assert list(store.root.iterdir()) == []
    store.root.rmdir()
    store.root.touch()
    with pytest.raises(CapprovError, match="cannot write to the store"):
        check_store(store)


def test_every_input_that_a_pod_lacks_is_named(tmp_path):
    (tmp_path / "model").mkdir()
    study = load_study(write_study(tmp_path, tmp_path / "model", corpus={"paths": ["corpus*.jsonl", "gone/*.jsonl"]}))
    (tmp_path / "beta.jsonl").unlink()
    with pytest.raises(CapprovError) as raised:
        check_inputs(study, tmp_path / "root")
    named = [line.split(": ")[:2] for line in str(raised.value).splitlines()[:-1]]
    assert named == [["corpus.paths", f"{tmp_path}/gone/*.jsonl"], ["benchmarks.beta", f"{tmp_path}/beta.jsonl"]]


@pytest.mark.slow
def test_gated_inputs_fail_though_they_can_be_listed(tmp_path):
    (tmp_path / "models/lab/model").mkdir(parents=True)
    (tmp_path / "models/lab/model/config.json").write_text("{}")
    (tmp_path / "datasets/lab/web/data/a").mkdir(parents=True)
    write_jsonl(tmp_path / "datasets/lab/web/data/a/0.jsonl", corpus_rows())
    study = write_study(tmp_path, "lab/model", corpus={"paths": "hf://datasets/lab/web/data/*/*.jsonl"})
    own = {"CAPPROV_STUDY": str(study), "CAPPROV_ROOT": str(tmp_path / "root")}

    def findings():
        code = """import json, pathlib, capprov_resources as s, capprov.operations.machine_checks as c
print(json.dumps(c.findings(s.deployed_study(), pathlib.Path("no lock"), ["inputs"])))"""
        return json.loads(subprocess.check_output([sys.executable, "-c", code], env=hub.environment | own, text=True))

    with local_hub(tmp_path) as hub:
        hub.fault = lambda kind, method, name: 401 if kind == "resolvers" else None
        _, [problems] = findings()
        assert re.findall(r"^(\w+\.\w+): ", problems, re.MULTILINE) == ["model.documents", "corpus.paths"]
        hub.fault = lambda kind, method, name: None
        assert findings() == [["4 inputs can be read"], []]


@pytest.mark.parametrize(("version", "is_old"), [("570.172.08", True), ("580.65.06", False)])
def test_an_old_driver_is_named(tmp_path, version, is_old):
    source = f"""#include <cstdio>
    extern "C" int nvmlInit_v2() {{ return 0; }}
    extern "C" int nvmlSystemGetDriverVersion(char *to, unsigned most) {{ snprintf(to, most, "{version}"); return 0; }}
    """
    library = str(tmp_path / "nvml.so")
    assert "no NVIDIA driver" in no_gpu_message(driver_version(f"{library}.absent"))
    subprocess.run([require("g++"), "-shared", "-fPIC", "-xc++", "-", "-o", library], input=source.encode(), check=True)
    assert version in no_gpu_message(driver_version(library))
    with pytest.raises(CapprovError, match=f"driver {version}.* needs 580") if is_old else nullcontext():
        refuse_old_driver(library)


_OTHERS = "2 node(s) didn't match Pod's node affinity/selector"
_NO_HELP = "2 Preemption is not helpful for scheduling"
_FULL = f"0/3 nodes are available: 1 Insufficient nvidia.com/gpu, {_OTHERS}. preemption: 0/3 nodes are available:"


@pytest.mark.parametrize(
    ("verdict", "events", "outlook"),
    [
        (f"{_FULL} 1 No preemption victims found for incoming pod, {_NO_HELP}.", {}, Outlook.BUSY),
        (f"{_FULL} 3 Preemption is not helpful for scheduling.", {}, Outlook.HOPELESS),
        (f"0/2 nodes are available: {_OTHERS}.", {"NotTriggerScaleUp": "pod didn't trigger"}, Outlook.HOPELESS),
        (f"0/2 nodes are available: {_OTHERS}.", {"Nominated": "Pod should schedule on: a"}, Outlook.SCALING),
    ],
)
def test_full_nodes_and_growing_pools_are_told_from_mistakes(verdict, events, outlook):
    container = client.V1Container(name="step", resources=client.V1ResourceRequirements(requests={"cpu": "8"}))
    condition = client.V1PodCondition(type="PodScheduled", status="False", reason="Unschedulable", message=verdict)
    pod = client.V1Pod(spec=client.V1PodSpec(containers=[container]), status=client.V1PodStatus(conditions=[condition]))
    wait = pending(pod, events)
    assert wait.outlook is outlook
    assert all(message in wait.reason for message in events.values())


def test_a_pool_that_cannot_grow_for_want_of_a_disk_names_the_tag_for_eks():
    container = client.V1Container(name="step", resources=client.V1ResourceRequirements(requests={"cpu": "8"}))
    condition = client.V1PodCondition(type="PodScheduled", status="False", reason="Unschedulable", message=_OTHERS)
    pod = client.V1Pod(spec=client.V1PodSpec(containers=[container]), status=client.V1PodStatus(conditions=[condition]))
    wait = pending(pod, {"NotTriggerScaleUp": "pod didn't trigger scale-up: 1 Insufficient ephemeral-storage"})
    assert "node-template/resources/ephemeral-storage" in wait.reason
