"""The deployment on a real cluster. The tests share it, and the later ones use the first one's results."""

import io
import json
import os
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from cluster_support import IMAGE, Deployment
from operations_support import (
    REPOSITORY,
    capprov,
    find_job,
    launch_asset,
    launch_run,
    quick_example,
    require,
    run_log,
    run_state,
    wait_for,
)

from capprov import open_study
from capprov_assets.remote import graphql

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(not os.environ.get("KUBECONFIG"), reason="KUBECONFIG is not set")]

SMALL = {"cpus": 0.1, "memory": "3Gi", "partitions_per_pod": 8}
GPU = {**SMALL, "allow_cpu": not IMAGE, "max_pods": 2}
STEPS = "app.kubernetes.io/component=step_worker"
MATRICES = "SELECT benchmark, bin_id, doc_count, mean_score, zscore FROM bin_matrices ORDER BY ALL"


def study(folder, **gpu):
    unlearning = {"top_topics": 1, "forget_docs": 16, "retain_docs": 32, "trainer": {"max_steps": 4, "batch_size": 4}}
    return quick_example(folder, unlearning=unlearning, compute={"cpu": SMALL, "gpu": GPU | gpu})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("kubectl")
    if not IMAGE:
        require("postgres")
    deployment = Deployment(tmp_path_factory.mktemp("cluster"))
    try:
        deployment.deploy(study(deployment.folder))
        yield deployment
    finally:
        deployment.remove()


def test_the_api_server_admits_the_manifests_as_restricted(cluster):
    name = f"{cluster.namespace}-dry"
    manifests = subprocess.check_output([REPOSITORY / "k8s/deploy.sh", "-p", "-n", name, "image"], text=True)
    subprocess.run(["kubectl", "apply", "-f", "-"], input=manifests.split("\n---\n")[0], text=True, check=True)
    try:
        apply = ["kubectl", "apply", "--dry-run=server", "--warnings-as-errors", "-f", "-"]
        assert "deployment.apps/capprov-daemon" in subprocess.check_output(apply, input=manifests, text=True)
    finally:
        subprocess.run(["kubectl", "delete", "namespace", name, "--wait=false"], check=True)


def running_scorer(pods):
    running = [pod["metadata"] for pod in pods if pod["status"]["phase"] == "Running"]
    return next((pod for pod in running if pod["labels"]["dagster/op"] == "shard_scores"), None)


def evict(cluster, pod):
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    address = f"/api/v1/namespaces/{cluster.namespace}/pods/{pod}/eviction"
    cluster.kubectl("create", "--raw", address, "--filename", "-", input=json.dumps(body))


def test_the_example_runs_in_pods_survives_an_eviction_and_equals_the_local_run(cluster, tmp_path):
    with cluster.webserver() as url, cluster.watching(STEPS) as seen, ThreadPoolExecutor() as pool:
        command = pool.submit(capprov, "run", "--cluster", url, timeout=3600)
        scorer = wait_for(lambda: command.done() or running_scorer(seen()), "scoring", 3600)
        assert not command.done(), command.result()
        evict(cluster, scorer["name"])
        assert "Report: /shared/store/reports/synthetic-example/" in command.result().stdout
        evicted_run = scorer["labels"]["dagster/run-id"]
        assert "ExecutionStepRestartEvent" in run_log(url, evicted_run)
        assert run_state(url, evicted_run) == "SUCCESS"

    local = open_study(study(tmp_path), tmp_path / "root")
    nodes = json.loads(cluster.kubectl("get", "nodes", "--output", "json"))["items"]
    products = {node["metadata"]["name"]: node["metadata"]["labels"].get("nvidia.com/gpu.product") for node in nodes}
    pods = [pod for pod in seen() if "nodeName" in pod["spec"]]
    assert {pod["metadata"]["labels"]["dagster/op"] for pod in pods} == set(local.stages)
    for pod in pods:
        on_gpu = local.stage(pod["metadata"]["labels"]["dagster/op"]).uses_gpu(local.study)
        assert pod["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == ("1" if on_gpu else None)
        assert not on_gpu or products[pod["spec"]["nodeName"]] == "NVIDIA-H100-80GB-HBM3"

    sql = ["capprov", "sql", "/etc/capprov/study.yaml", "--csv", "--query", MATRICES]
    theirs = pd.read_csv(io.StringIO(cluster.kubectl("exec", "deployment/capprov-code", "--", *sql)))
    capprov("run", local.file, "--root", local.store.root, "--until", "bin_matrices")
    ours = capprov("sql", local.file, "--root", local.store.root, "--csv", "--query", MATRICES).stdout
    assert theirs["mean_score"].notna().sum() == 4 * 4 * 24
    # Another machine's kernels round differently, in training the example's model too.
    pd.testing.assert_frame_equal(theirs, pd.read_csv(io.StringIO(ours)), rtol=0, atol=0.02 if IMAGE else 1e-6)


def claimed_slots(url):
    query = '{ instance { concurrencyLimit(concurrencyKey: "gpu") { slotCount activeSlotCount } } }'
    pool = graphql(url, query)["instance"]["concurrencyLimit"]
    return pool["activeSlotCount"], pool["slotCount"]


def test_a_killed_run_pod_leaves_no_gpu_pod_and_frees_its_slot(cluster):
    with cluster.webserver() as url:
        wait_for(lambda: claimed_slots(url) == (0, 2), "the pool")
        run_id = launch_asset(url, "benchmark_results", "stem_knowledge")
        step = f"dagster/run-id={run_id},{STEPS}"
        cluster.signal(wait_for(lambda: cluster.running_pod(step), "the GPU pod", 600)["name"], "SIGSTOP")
        assert claimed_slots(url) == (1, 2)
        worker = cluster.running_pod(f"dagster/run-id={run_id},app.kubernetes.io/component=run_worker")
        cluster.signal(worker["name"], "SIGKILL")
        wait_for(lambda: run_state(url, run_id) == "FAILURE", "run monitoring", 300)
        wait_for(lambda: not cluster.pods(step), "the GPU pod to go", 300)
        wait_for(lambda: claimed_slots(url) == (0, 2), "the slot to be freed", 300)


def suspended_step(cluster, name, location):
    """A step Job of a run that this instance does not know."""
    labels = dict([STEPS.split("=")]) | {"dagster/code-location": location, "dagster/run-id": str(uuid.uuid4())}
    pod = {"restartPolicy": "Never", "containers": [{"name": "step", "image": "none"}]}
    job = {"metadata": {"name": name, "labels": labels}, "spec": {"suspend": True, "template": {"spec": pod}}}
    cluster.kubectl("create", "--filename", "-", input=json.dumps({"apiVersion": "batch/v1", "kind": "Job", **job}))


def test_the_runs_of_a_killed_study_are_stopped_and_only_our_jobs_are_removed(cluster):
    suspended_step(cluster, "of-a-deleted-run", "capprov")
    suspended_step(cluster, "of-another-deployment", "other")
    with cluster.webserver() as url:
        study_id = launch_run(url, selector=find_job(url, "run_study"))
        step = wait_for(lambda: cluster.running_pod(STEPS), "a step", 600)
        cluster.signal(step["name"], "SIGSTOP")
        child_id = step["labels"]["dagster/run-id"]
        cluster.signal(cluster.running_pod(f"dagster/run-id={study_id}")["name"], "SIGKILL")
        wait_for(lambda: run_state(url, child_id) == "CANCELED", "its run to be stopped", 300)
        wait_for(lambda: not cluster.pods(f"dagster/run-id={child_id}"), "its pods to go", 300)
    jobs = cluster.kubectl("get", "jobs", "--output", "name")
    assert "of-another-deployment" in jobs
    assert "of-a-deleted-run" not in jobs


def test_deploying_again_does_not_fall_back_to_the_example(cluster):
    script = [REPOSITORY / "k8s/deploy.sh", "-n", cluster.namespace, "-k", cluster.overlay, IMAGE or "image"]
    done = subprocess.run(script, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: a study is deployed. Give -s again.\n")


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        pytest.param({"allow_cpu": False}, "finds no GPU", marks=pytest.mark.skipif(bool(IMAGE), reason="real GPUs")),
        ({"node_selector": {"gpu": "none-such"}, "deadline_seconds": 5, "retries": 0}, "deadline_seconds"),
    ],
)
def test_a_gpu_step_that_cannot_run_says_why(cluster, tmp_path, gpu, cause):
    cluster.deploy(study(tmp_path, **gpu))
    with cluster.webserver() as url:
        run_id = launch_asset(url, "benchmark_results", "stem_knowledge")
        wait_for(lambda: run_state(url, run_id) == "FAILURE", "the failure", 600)
        log = run_log(url, run_id)
    assert cause in log
    assert "ExecutionStepRestartEvent" not in log
