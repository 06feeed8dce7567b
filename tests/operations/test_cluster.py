"""The deployment on a real cluster. The tests share it, and the later ones use the first one's results."""

import io
import json
import os
import re
import subprocess
import time
import uuid
from collections import Counter
from contextlib import suppress
from urllib.request import urlopen

import pandas as pd
import pytest
from cluster_support import IMAGE, Deployment
from dagster_k8s.job import DagsterK8sJobConfig, UserDefinedDagsterK8sConfig, construct_dagster_k8s_job
from kubernetes.client import ApiClient
from kubernetes.config import load_kube_config
from operations_support import (
    CAPPROV,
    REPOSITORY,
    backfill_state,
    capprov,
    launch_asset,
    materialize_all,
    quick_example,
    require,
    run_log,
    run_state,
    running,
    wait_for,
)

from capprov import open_study
from capprov.study.operations import GpuPodSettings
from capprov_assets.remote import graphql
from capprov_resources.cluster import Outlook, why_waiting
from capprov_resources.pods import pod_config

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(not os.environ.get("KUBECONFIG"), reason="KUBECONFIG is not set")]

SMALL = {"cpus": 0.1, "memory": "3Gi", "scratch": "1Gi", "partitions_per_pod": 8}
GPU = {**SMALL, "allow_cpu": not IMAGE, "max_pods": "${GPU_PODS:-5}"}
STEPS = "app.kubernetes.io/component=step_worker"
RUNS = "app.kubernetes.io/component=run_worker"
PREFLIGHT_STAGES = ("example_inputs", "model_pins", "model_shapes", "preflight")
TRIALS = f"{STEPS},dagster/job=try_pods"
own_node = pytest.mark.skipif(bool(IMAGE), reason="it needs a node with no GPU, whose labels it may change")
MATRICES = "SELECT benchmark, bin_id, doc_count, mean_score, zscore FROM bin_matrices ORDER BY ALL"


def study(folder, stages=None, **gpu):
    unlearning = {"top_topics": 1, "forget_docs": 16, "retain_docs": 32, "trainer": {"max_steps": 4, "batch_size": 4}}
    compute = {"cpu": SMALL, "gpu": GPU | gpu, "stages": stages or {}, "volume": "20Gi"}
    return quick_example(folder, unlearning=unlearning, compute=compute)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("kubectl")
    if not IMAGE:
        require("postgres")
    deployment = Deployment(tmp_path_factory.mktemp("cluster"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GPU_PODS", "2")
            deployment.deploy(study(deployment.folder))
            yield deployment
    finally:
        deployment.remove()


@pytest.fixture(scope="module")
def seen(cluster):
    with cluster.watching(f"{STEPS},capprov/stage") as steps:
        yield steps


def test_the_api_server_admits_the_manifests_as_restricted(cluster):
    name = f"{cluster.namespace}-dry"
    manifests = subprocess.check_output([REPOSITORY / "k8s/deploy.sh", "-p", "-n", name, "image:1"], text=True)
    subprocess.run(["kubectl", "apply", "-f", "-"], input=manifests.split("\n---\n")[0], text=True, check=True)
    try:
        apply = ["kubectl", "apply", "--dry-run=server", "--warnings-as-errors", "-f", "-"]
        assert "deployment.apps/capprov-daemon" in subprocess.check_output(apply, input=manifests, text=True)
    finally:
        subprocess.run(["kubectl", "delete", "namespace", name, "--wait=false"], check=True)


def evict(cluster, pod):
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    address = f"/api/v1/namespaces/{cluster.namespace}/pods/{pod}/eviction"
    cluster.kubectl("create", "--raw", address, "--filename", "-", input=json.dumps(body))


def cut_off_queries(cluster):
    """Holds every process in the middle of a query, and then closes its connection, as a restart may."""
    sql = """LOCK TABLE runs, event_logs; SELECT pg_sleep(15);
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"""
    psql = 'PGPASSWORD=$POSTGRES_PASSWORD psql --host 127.0.0.1 --username dagster --command "$0"'
    cluster.kubectl("exec", "capprov-postgres-0", "--", "sh", "-c", psql, sql)


def runs(url, **filter):
    """The newest first."""
    query = "query($filter: RunsFilter) { runsOrError(filter: $filter) { ... on Runs { results { id status } } } }"
    return graphql(url, query, filter=filter)["runsOrError"]["results"]


def test_a_study_outlives_its_own_pod_and_postgresql(cluster, seen, tmp_path):
    log, held = tmp_path / "log", []

    def hold_next_gpu_pod():
        def new_pod():
            assert command.poll() is None, log.read_text()
            pods = [
                pod for pod in cluster.pods(f"{STEPS},capprov/stage=preflight") if pod["metadata"]["name"] not in held
            ]
            return next((pod["metadata"] for pod in pods if pod["status"]["phase"] == "Running"), None)

        pod = wait_for(new_pod, "a GPU pod", 900)
        cluster.signal(pod["name"], "SIGSTOP")  # so that its work is under way through what follows
        held.append(pod["name"])
        return cluster.running_pod(f"dagster/run-id={pod['labels']['dagster/run-id']},{RUNS}")["name"]

    with (
        cluster.webserver() as url,
        running([*CAPPROV, "run", "--cluster", url, "--until", "preflight"], log) as command,
    ):
        cluster.signal(hold_next_gpu_pod(), "SIGKILL")  # as when a node is lost
        evict(cluster, hold_next_gpu_pod())
        hold_next_gpu_pod()
        cut_off_queries(cluster)
        cluster.kubectl("scale", "statefulset/capprov-postgres", "--replicas", "0")
        wait_for(lambda: not cluster.pods("app=capprov-postgres"), "PostgreSQL to stop")
        with suppress(AssertionError):  # its run may have stopped it by now
            cluster.signal(held[-1], "SIGCONT")
        time.sleep(45)  # longer than Dagster waits for it
        cluster.kubectl("scale", "statefulset/capprov-postgres", "--replicas", "1")

        assert command.wait(900) == 0, log.read_text()
        assert log.read_text().count("The run was lost") >= 3
        assert runs(url, pipelineName="run_study")[0]["status"] == "SUCCESS"
        wait_for(lambda: not cluster.running_pod(f"{STEPS},capprov/stage=preflight"), "the lost runs' pods to go")
    assert {pod["metadata"]["labels"]["capprov/stage"] for pod in seen()} <= {"", *PREFLIGHT_STAGES}


def test_the_liveness_probes_pass(cluster):
    for pod in cluster.pods("app"):
        name = pod["metadata"]["name"]
        [container] = [one for one in pod["spec"]["containers"] if "livenessProbe" in one]
        if probe := container["livenessProbe"].get("exec"):  # which the kubelet may not have tried yet
            cluster.kubectl("exec", name, "--container", container["name"], "--", *probe["command"])
        else:
            assert "Liveness probe" not in cluster.kubectl("events", "--for", f"pod/{name}")


def report_link(url):
    query = """{ assetNodeOrError(assetKey: {path: ["report"]}) { ... on AssetNode { assetMaterializations(limit: 1) {
        metadataEntries { ... on UrlMetadataEntry { url } }
    } } } }"""
    [last] = graphql(url, query)["assetNodeOrError"]["assetMaterializations"]
    return next(entry["url"] for entry in last["metadataEntries"] if entry)


def test_materialize_all_runs_in_pods_survives_an_eviction_and_equals_the_local_run(cluster, seen, tmp_path):
    def scorer_or_end():
        assert backfill_state(url, backfill) == "REQUESTED"
        return cluster.running_pod(f"{STEPS},capprov/stage=shard_scores")

    with cluster.webserver() as url:
        backfill = materialize_all(url)
        scorer = wait_for(scorer_or_end, "scoring", 3600)
        evict(cluster, scorer["name"])
        wait_for(lambda: backfill_state(url, backfill) != "REQUESTED", "the backfill", 3600)
        assert backfill_state(url, backfill) == "COMPLETED_SUCCESS"
        assert "ExecutionStepRestartEvent" in run_log(url, scorer["labels"]["dagster/run-id"])
        with urlopen(report_link(url).replace(":3001/", f":{cluster.pages_port}/")) as page:
            assert b"synthetic-example" in page.read()
        wait_for(lambda: "STALE" not in str(graphql(url, "{ assetNodes { staleStatus } }")), "the pages to settle", 300)
        again = capprov("run", "--cluster", url, "--until", "model_shapes", timeout=900)
        assert "model_shapes: done" in again.stderr

    local = open_study(study(tmp_path), tmp_path / "root")
    nodes = json.loads(cluster.kubectl("get", "nodes", "--output", "json"))["items"]
    nodes = {node["metadata"]["name"]: str(node["metadata"]["labels"]).replace("p5.", "h100").upper() for node in nodes}
    pods = [pod for pod in seen() if "nodeName" in pod["spec"]]
    stages = {pod["metadata"]["labels"]["capprov/stage"] for pod in pods}
    assert set(local.stages) - stages <= {"followup_runs"}  # which has no partition in this study
    for pod in pods:
        stage = pod["metadata"]["labels"]["capprov/stage"]
        on_gpu = stage and local.stage(stage).uses_gpu(local.study)
        assert pod["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == ("1" if on_gpu else None)
        assert not on_gpu or "H100" in nodes[pod["spec"]["nodeName"]]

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


def terminate(url, run_id):
    graphql(url, "mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run_id)


def suspended_step(cluster, name, location):
    """A step Job of a run that this instance does not know."""
    labels = dict([STEPS.split("=")]) | {"dagster/code-location": location, "dagster/run-id": str(uuid.uuid4())}
    pod = {"restartPolicy": "Never", "containers": [{"name": "step", "image": "none"}]}
    job = {"metadata": {"name": name, "labels": labels}, "spec": {"suspend": True, "template": {"spec": pod}}}
    cluster.create({"apiVersion": "batch/v1", "kind": "Job", **job})


def launch_gpu_work(cluster, url):
    """A run whose GPU step is not in the store."""
    cluster.kubectl("exec", "deployment/capprov-code", "--", "sh", "-c", "rm -rf /shared/store/outputs/preflight")
    return launch_asset(url, "preflight")


def test_a_terminated_run_leaves_no_gpu_pod_and_only_our_jobs_are_removed(cluster):
    suspended_step(cluster, "of-a-deleted-run", "capprov")
    suspended_step(cluster, "of-another-deployment", "other")
    with cluster.webserver() as url:
        wait_for(lambda: claimed_slots(url) == (0, 2), "the pool, sized by the variable")
        run_id = launch_gpu_work(cluster, url)
        step = f"dagster/run-id={run_id},{STEPS},capprov/stage=preflight"
        cluster.signal(wait_for(lambda: cluster.running_pod(step), "the GPU pod", 600)["name"], "SIGSTOP")
        assert claimed_slots(url) == (1, 2)
        terminate(url, run_id)
        wait_for(lambda: run_state(url, run_id) == "CANCELED", "the run to end", 300)
        wait_for(lambda: not cluster.pods(step), "the GPU pod to go", 300)
        wait_for(lambda: claimed_slots(url) == (0, 2), "the slot to be freed", 300)
    jobs = cluster.kubectl("get", "jobs", "--output", "name")
    assert "of-another-deployment" in jobs
    assert "of-a-deleted-run" not in jobs


def test_deploying_again_does_not_fall_back_to_a_default(cluster, tmp_path, monkeypatch):
    done = subprocess.run(cluster.script(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "error: a study is deployed. Give -s again.\n")
    monkeypatch.delenv("GPU_PODS")
    done = subprocess.run(cluster.script("-s", study(tmp_path)), capture_output=True, text=True)
    assert done.returncode == 1
    assert "has a value for GPU_PODS" in done.stderr


def gpu_job(cluster, **job_spec):
    """Starts one with the default node. It lacks its image, so it holds a GPU until it is deleted."""
    name, config = uuid.uuid4().hex, pod_config(GpuPodSettings(**SMALL))
    config["pod_spec_config"]["host_network"] = True  # this node has no other
    config["job_spec_config"] |= job_spec
    image = DagsterK8sJobConfig("absent", image_pull_policy="Never")
    job = construct_dagster_k8s_job(image, ["true"], name, UserDefinedDagsterK8sConfig.from_dict(config))
    cluster.create(ApiClient().sanitize_for_serialization(job))
    return name


@own_node
def test_a_wait_for_a_full_node_or_a_queue_is_not_taken_for_a_mistake(cluster):
    load_kube_config()
    gpus = int(cluster.kubectl("get", "nodes", "--output", r"jsonpath={.items[0].status.allocatable.nvidia\.com/gpu}"))
    names = [*(gpu_job(cluster) for _ in range(gpus + 1)), gpu_job(cluster, suspend=True)]

    def settled():
        waits = [why_waiting(name, cluster.namespace) for name in names]
        return all(wait.outlook is not Outlook.STARTING for wait in waits) and waits

    found = Counter((wait.outlook, re.split("[.:]", wait.reason)[0]) for wait in wait_for(settled, "the scheduler"))
    cluster.kubectl("delete", "jobs", *names, "--cascade=foreground")
    assert found == {
        (Outlook.HOPELESS, "Its container cannot start"): gpus,
        (Outlook.BUSY, "The nodes that suit it have no room now"): 1,
        (Outlook.BUSY, "A queue such as Kueue holds its Job"): 1,
    }


@own_node
@pytest.mark.parametrize(
    ("key", "value", "is_h100"),
    [
        ("cloud.google.com/gke-accelerator", "nvidia-h100-80gb", True),
        ("node.kubernetes.io/instance-type", "p5.48xlarge", True),
        ("node.kubernetes.io/instance-type", "Standard_NC40ads_H100_v5", True),
        ("nvidia.com/gpu.product", "NVIDIA-H100-PCIe", True),
        ("nvidia.com/gpu.product", "NVIDIA-H100-NVL", True),
        ("nvidia.com/gpu.product", "NVIDIA-A100-SXM4-80GB", False),
    ],
)
def test_the_scheduler_gives_a_gpu_pod_any_h100_and_no_other_card(cluster, key, value, is_h100):
    def scheduled():
        conditions = [one for pod in cluster.pods(f"job-name={name}") for one in pod["status"].get("conditions", [])]
        return [one["status"] for one in conditions if one["type"] == "PodScheduled"]

    with cluster.node_labelled({"nvidia.com/gpu.product": None, key: value}):
        name = gpu_job(cluster)
        assert wait_for(scheduled, "the scheduler") == [str(is_h100)]
        cluster.kubectl("delete", "job", name, "--cascade=foreground")


@own_node
def test_the_check_names_a_wrong_selector_within_two_minutes_and_waits_for_a_pool_that_grows(cluster, tmp_path):
    stages = {
        "preflight": {"node_selector": {"pool": "from-zero"}},
        "report": {"memory": "100Ti"},
        "stability": {"service_account": "nobody"},
    }
    path, log = study(tmp_path, stages, node_selector={"gpu": "none-such"}, allow_cpu=False), tmp_path / "log"

    def waiting_for_the_pool():
        return [pod["metadata"] for pod in cluster.pods(TRIALS) if "pool" in pod["spec"].get("nodeSelector", {})]

    with running(cluster.script("-s", path), log) as deploying:
        wait_for(lambda: 'capprov-webserver" successfully rolled out' in log.read_text(), "the services", 900)
        deadline = time.monotonic() + 120
        [pod] = wait_for(waiting_for_the_pool, "the trial pods")
        about = {"kind": "Pod", "name": pod["name"], "namespace": cluster.namespace}
        event = {"involvedObject": about, "reason": "TriggeredScaleUp", "message": "pod triggered scale-up"}
        cluster.create({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "scale-up"}, **event})
        wait_for(
            lambda: "compute.gpu: its pod cannot start" in log.read_text(), "the verdict", deadline - time.monotonic()
        )
        time.sleep(30)  # by now the check would have given up on the other pod too
        with cluster.node_labelled({"pool": "from-zero"}):
            assert deploying.wait(600) == 1
    errors = dict(re.findall(r"^error: compute\.(\S+): (.*)", log.read_text(), re.MULTILINE))
    assert errors.keys() == {"gpu", *(f"stages.{name}" for name in stages)}
    assert re.search("check its node_selector.* gpu=none-such", errors["gpu"])
    assert re.search("check its cpus, memory.* Insufficient memory", errors["stages.report"])
    assert 'serviceaccount "nobody" not found' in errors["stages.stability"]
    assert "finds no GPU. It has no NVIDIA driver" in errors["stages.preflight"]
    assert "the volume is writable and locks" in log.read_text()
    wait_for(lambda: {pod["status"]["phase"] for pod in cluster.pods(TRIALS)} <= {"Succeeded"}, "the others to go")


def printed_by(url, run_id):
    """The stderr of the run's GPU step, as its page shows it."""
    query = """query($id: ID!) { logsForRun(runId: $id) { ... on EventConnection { events {
        ... on LogsCapturedEvent { fileKey stepKeys }
    } } } }"""
    events = graphql(url, query, id=run_id)["logsForRun"]["events"]
    [key] = [event["fileKey"] for event in events if event and "preflight.preflight" in event["stepKeys"][0]]
    query = "query($key: [String!]!) { capturedLogs(logKey: $key) { stderr } }"
    return graphql(url, query, key=[run_id, "compute_logs", key])["capturedLogs"]["stderr"]


def failed_gpu_run(cluster, url):
    run_id = launch_gpu_work(cluster, url)
    wait_for(lambda: run_state(url, run_id) == "FAILURE", "the failure", 600)
    assert "ExecutionStepRestartEvent" not in run_log(url, run_id)
    return run_id


@own_node
def test_a_step_that_finds_no_gpu_says_so_in_a_log_that_outlives_its_pod(cluster, tmp_path):
    cluster.deploy(study(tmp_path, allow_cpu=False), "-q")
    with cluster.webserver() as url:
        run_id = failed_gpu_run(cluster, url)
        cluster.kubectl("delete", "jobs", "--selector", f"dagster/run-id={run_id}", "--cascade=foreground")
        assert "finds no GPU" in run_log(url, run_id)
        assert "finds no GPU" in printed_by(url, run_id)


def test_a_step_that_finds_no_node_says_why(cluster, tmp_path):
    cluster.deploy(study(tmp_path, node_selector={"gpu": "none-such"}, deadline_seconds=130, retries=0), "-q")
    with cluster.webserver() as url:
        run_id = failed_gpu_run(cluster, url)
        said = "preflight.* cannot start.* gpu=none-such.* died.* deadline_seconds"
        wait_for(lambda: re.search(said, run_log(url, run_id)), "the cause")
