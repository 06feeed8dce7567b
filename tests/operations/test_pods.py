"""The deployment's manifests, and the pods that Dagster makes from them, against the Kubernetes schemas."""

import os
import runpy
import subprocess

import dagster as dg
import kubernetes_validate
import pytest
import yaml
from dagster._config import process_config
from dagster_k8s import K8sRunLauncher, k8s_job_executor
from dagster_k8s.container_context import K8sContainerContext
from dagster_k8s.job import (
    DagsterK8sJobConfig,
    UserDefinedDagsterK8sConfig,
    construct_dagster_k8s_job,
    get_user_defined_k8s_config,
)
from kubernetes.client import ApiClient
from kubernetes.utils import parse_quantity
from operations_support import REPOSITORY, definitions, quick_example, require, toy

from capprov import CapprovError, open_study
from capprov.study.operations import bytes_in

K8S = REPOSITORY / "k8s"
INSTANCE = yaml.safe_load((K8S / "dagster.yaml").read_text())
FILES = yaml.safe_load((K8S / "kustomization.yaml").read_text())["resources"]
MANIFESTS = [manifest for name in FILES for manifest in yaml.safe_load_all((K8S / name).read_text())]


def validate(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)


def assert_restricted(pod):
    assert pod["securityContext"]["runAsNonRoot"]
    assert not any("hostPath" in volume for volume in pod.get("volumes", []))
    for container in pod["containers"]:
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert all("valueFrom" in variable for variable in container.get("env", []) if "PASSWORD" in variable["name"])


def op_of(pipeline, name):
    on_cluster = definitions(pipeline, pods=k8s_job_executor)
    return on_cluster.resolve_job_def("run_study").graph.node_named(name).definition


def step_job(pipeline, name):
    """As dagster-k8s builds it: the launcher's settings, then the asset's."""
    shared = UserDefinedDagsterK8sConfig.from_dict(INSTANCE["run_launcher"]["config"]["run_k8s_config"])
    own = get_user_defined_k8s_config(op_of(pipeline, name).tags)
    merged = K8sContainerContext(run_k8s_config=shared).merge(K8sContainerContext(run_k8s_config=own))
    job = construct_dagster_k8s_job(DagsterK8sJobConfig("image"), ["dagster"], "step", merged.run_k8s_config)
    return ApiClient().sanitize_for_serialization(job)


def test_the_manifests_are_valid_restricted_and_closed():
    for manifest in MANIFESTS:
        validate(manifest)
        if manifest["kind"] in ("Deployment", "StatefulSet"):
            assert_restricted(manifest["spec"]["template"]["spec"])
            assert "livenessProbe" in manifest["spec"]["template"]["spec"]["containers"][0]
        if manifest["kind"] == "Service":
            assert "type" not in manifest["spec"]
            assert manifest["spec"]["selector"] != {"app": "capprov-webserver"}
        for rule in manifest.get("rules", []):
            assert set(rule["resources"]) <= {"jobs", "jobs/status", "pods", "pods/log", "events"}
    assert not {"Ingress", "Secret", "ClusterRole"} & {manifest["kind"] for manifest in MANIFESTS}


def test_dagster_accepts_the_launcher_settings(monkeypatch):
    monkeypatch.setenv("CAPPROV_NAMESPACE", "capprov")
    result = process_config(K8sRunLauncher.config_type(), INSTANCE["run_launcher"]["config"])
    assert result.success, result.errors


def test_the_deploy_script_puts_in_the_image_and_the_study(tmp_path):
    require("kubectl")
    study = tmp_path / "my study.yaml"
    study.write_text("name: '$HOME `x`'\n")
    options = ["-p", "-n", "lab", "-s", study, "-r", "s3://bucket/store", "-c", "nfs", "registry:5000/capprov:1"]
    manifests = list(yaml.safe_load_all(subprocess.check_output([K8S / "deploy.sh", *options])))
    for manifest in manifests:
        validate(manifest)
    maps = {manifest["metadata"]["name"]: manifest.get("data") for manifest in manifests}
    assert maps["capprov-study"] == {"study.yaml": study.read_text()}
    assert maps["capprov-settings"]["CAPPROV_ROOT"] == "s3://bucket/store"
    [claim] = [manifest for manifest in manifests if manifest["kind"] == "PersistentVolumeClaim"]
    assert claim["spec"]["storageClassName"] == "nfs"
    pods = [manifest["spec"]["template"]["spec"] for manifest in manifests if manifest["kind"] == "Deployment"]
    assert {pod["containers"][0]["image"] for pod in pods} == {maps["capprov-settings"]["DAGSTER_CURRENT_IMAGE"]}


def printed(*options, **variables):
    """The manifests, by kind and name."""
    require("kubectl")
    text = subprocess.check_output([K8S / "deploy.sh", "-p", *options, "image:1"], env=os.environ | variables)
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in yaml.safe_load_all(text)}


def test_the_deploy_script_passes_the_studys_variables_but_no_credential(tmp_path):
    study = tmp_path / "study.yaml"
    study.write_text("# ${IN_A_NOTE}\nname: ${NAME} ${UNSET_HERE:-a} ${HOME} ${HF_TOKEN}\ncompute: {volume: 1.5Ti}\n")
    value = """a="b" #c: $HOME `x` 'é' \\n"""
    manifests = printed("-s", study, NAME=value, IN_A_NOTE="a", UNUSED="a", HF_TOKEN="hidden")
    plain = printed("-s", study)["ConfigMap", "capprov-settings"]["data"]
    assert manifests["ConfigMap", "capprov-settings"]["data"] == plain | {"NAME": value}
    assert (plain["HOME"], "hidden" in str(manifests)) == ("/tmp", False)
    assert manifests["PersistentVolumeClaim", "capprov-shared"]["spec"]["resources"]["requests"] == {"storage": "1.5Ti"}


@pytest.mark.parametrize(("options", "wanted"), [("", None), ("-c nfs", "nfs"), ("-c nfs -d ssd", "ssd")])
def test_the_deploy_script_gives_postgresql_a_storage_class(options, wanted):
    [claim] = printed(*options.split())["StatefulSet", "capprov-postgres"]["spec"]["volumeClaimTemplates"]
    assert claim["spec"].get("storageClassName") == wanted


def test_the_deploy_script_annotates_every_account():
    wanted = {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/a", "note": "it's $(a) = b"}
    manifests = printed(*(f"-a{key}={value}" for key, value in wanted.items()))
    accounts = [manifest for (kind, _), manifest in manifests.items() if kind == "ServiceAccount"]
    assert [account["metadata"]["annotations"] for account in accounts] == [wanted] * 3


def test_a_gpu_asset_gets_an_h100_and_a_cpu_asset_none(tmp_path):
    pipeline = toy(tmp_path)
    gpu, cpu = step_job(pipeline, "shard_scores"), step_job(pipeline, "total")
    for job in (gpu, cpu):
        validate(job)
        assert_restricted(job["spec"]["template"]["spec"])
        assert (job["spec"]["backoffLimit"], job["spec"]["activeDeadlineSeconds"]) == (0, 21600)
    pod = gpu["spec"]["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {
        "memory": "64Gi",
        "ephemeral-storage": "20Gi",
        "nvidia.com/gpu": "1",
    }
    assert "NVIDIA-H100-80GB-HBM3" in str(pod["affinity"])
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in pod["tolerations"]
    assert {"/dev/shm", "/shared"} <= {mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    assert pod["automountServiceAccountToken"] is False
    assert "nvidia" not in str(cpu)
    assert [op_of(pipeline, name).pool for name in ("shard_scores", "total")] == ["gpu", None]


def test_another_label_scheme_replaces_the_default(tmp_path):
    gpu = {"node_selector": {"accelerator": "h200"}, "tolerations": [{"key": "sku", "value": "gpu"}], "retries": 7}
    pipeline = toy(tmp_path, compute={"gpu": {**gpu, "runtime_class": "nvidia"}})
    pod = step_job(pipeline, "shard_scores")["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"accelerator": "h200"}
    assert "affinity" not in pod
    assert pod["runtimeClassName"] == "nvidia"
    assert pod["tolerations"] == [{"key": "sku", "operator": "Equal", "value": "gpu"}]
    assert op_of(pipeline, "shard_scores").retry_policy.max_retries == 7


def test_a_stage_has_its_own_sizes_account_and_labels(tmp_path):
    queue = {"kueue.x-k8s.io/queue-name": "h100"}
    own = {"memory": "96Gi", "scratch": "1Ti", "retries": 0, "service_account": "scorer", "labels": {"team": "b"}}
    gpu = {"cpus": 3, "labels": {**queue, "team": "a"}, "annotations": {"example.org/Cost-Centre": "a b"}}
    pipeline = toy(tmp_path, compute={"gpu": gpu, "stages": {"shard_scores": own}})
    job = step_job(pipeline, "shard_scores")
    validate(job)
    pod = job["spec"]["template"]
    for metadata in (job["metadata"], pod["metadata"]):  # Kueue reads the Job's, and most webhooks the pod's
        assert metadata["labels"].items() >= {**queue, "team": "b"}.items()
        assert metadata["annotations"]["example.org/Cost-Centre"] == "a b"
    assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
    assert pod["spec"]["serviceAccountName"] == "scorer"
    requests = pod["spec"]["containers"][0]["resources"]["requests"]
    assert requests == {"cpu": "3", "memory": "96Gi", "ephemeral-storage": "1Ti", "nvidia.com/gpu": "1"}
    assert op_of(pipeline, "shard_scores").retry_policy.max_retries == 0
    assert "scorer" not in str(step_job(pipeline, "total"))


@pytest.mark.parametrize("amount", ["512Mi", "1.5Gi", "2T", "300M", "1Ti"])
def test_an_amount_means_what_it_does_to_kubernetes(amount):
    assert bytes_in(amount) == parse_quantity(amount)


def test_a_misspelt_stage_is_named(tmp_path):
    study = quick_example(tmp_path, compute={"stages": {"shard_score": {"cpus": 1}}})
    with pytest.raises(CapprovError, match=r"compute\.stages\.shard_score: .* Did you mean 'shard_scores'"):
        open_study(study, tmp_path / "root")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"compute": {"gpu": {"labels": {"queue": "a b"}}}}, "compute.gpu.labels.queue: expected a value"),
        ({"compute": {"cpu": {"labels": {"dagster/run-id": "a"}}}}, "Dagster sets the labels"),
        ({"compute": {"cpu": {"annotations": {"a/b/c": "d"}}}}, "compute.cpu.annotations.a/b/c: expected a name"),
        ({"compute": {"stages": {"total": {"service_account": "Me"}}}}, "total.service_account: expected lower-case"),
        ({"compute": {"gpu": {"memory": "64GB"}}}, "compute.gpu.memory: expected an amount"),
        ({"schedule": {"cron": "0 25 * * *"}}, "schedule.cron: the hour must be from 0 to 23"),
        ({"schedule": {"cron": "0 0 30 feb *"}}, "schedule.cron: that month has no such day"),
        ({"compute": {"cpu": {"tolerations": [{"key": "a", "operator": "Exists", "value": "b"}]}}}, "takes no value"),
        ({"schedule": {"cron": "hourly"}}, "five fields"),
        ({"schedule": {"timezone": "Paris"}}, "schedule.timezone"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, section, message):
    with pytest.raises(CapprovError, match=message):
        toy(tmp_path, **section)


@pytest.mark.parametrize("cron", ["*/15 * * * *", "0 6,18 * jan-mar MON-FRI", "0 0 30,31 2,4 *", "@daily"])
def test_the_schedule_runs_on_the_cron_of_the_study(tmp_path, cron):
    schedule = definitions(toy(tmp_path, schedule={"cron": cron})).resolve_schedule_def("reaggregation")
    assert (schedule.cron_schedule, schedule.default_status) == (cron, dg.DefaultScheduleStatus.RUNNING)


@pytest.mark.parametrize("image", ["capprov", "capprov:latest", "registry:5000/capprov"])
def test_the_deploy_script_refuses_an_image_that_may_change(image):
    done = subprocess.run([K8S / "deploy.sh", "-p", image], capture_output=True, text=True)
    assert (done.returncode, "Give each build its own tag" in done.stderr) == (1, True)


def test_a_deployment_also_has_the_trial_job_and_the_sensor_for_its_pods(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPPROV_ROOT", str(tmp_path))
    monkeypatch.setenv("CAPPROV_STUDY", "")
    loaded = runpy.run_module("capprov_assets.cluster_definitions")["defs"]
    job = loaded.resolve_job_def("try_pods")
    assert job.executor_def.name == "k8s" and "study" in job.resource_defs
    assert loaded.resolve_sensor_def("housekeeping").default_status is dg.DefaultSensorStatus.RUNNING
