"""Deploys k8s/ for tests, into a namespace of its own.

With CAPPROV_TEST_IMAGE the manifests are used as they are. Without it the cluster must be one node on this machine
with an empty image `localhost/host:dev`, and the pods borrow this machine's Python, checkout and PostgreSQL.
"""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import yaml
from operations_support import REPOSITORY, find_job, free_port, running, wait_for

IMAGE = os.environ.get("CAPPROV_TEST_IMAGE")
HOST_IMAGE = "localhost/host:dev"
TAINT = {"key": "nvidia.com/gpu", "operator": "Exists"}
START_POSTGRES = """
if [ ! -e "$PGDATA" ]; then
  printf %s "$POSTGRES_PASSWORD" > /tmp/password
  initdb --username dagster --pwfile /tmp/password --auth scram-sha-256 --no-sync --encoding UTF8
  echo 'CREATE DATABASE dagster' | postgres --single postgres
fi
rm -f "$PGDATA/postmaster.pid"  # process ids repeat from one pod to the next
postgres -k /tmp -c listen_addresses='*' -c fsync=off &
trap 'kill -INT $!; wait' TERM  # the image's stop signal, which cuts off the clients
wait
"""


class Deployment:
    def __init__(self, folder):
        self.folder, self.namespace = folder, f"capprov-test-{uuid.uuid4().hex[:6]}"
        self.overlay = REPOSITORY / "k8s" if IMAGE else _host_overlay(folder, self.namespace)

    def kubectl(self, *arguments, check=True, **options):
        command = ["kubectl", "--namespace", self.namespace, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def pods(self, labels):
        return json.loads(self.kubectl("get", "pods", "--selector", labels, "--output", "json"))["items"]

    @contextmanager
    def watching(self, labels):
        """Gives a function that lists every such pod seen so far, since a pod may be deleted as soon as it ends."""
        log = self.folder / f"pods-{uuid.uuid4().hex}.jsonl"
        get = f"kubectl -n {self.namespace} get pods --selector {labels} --watch".split()
        # The API server ends a watch after half an hour or so.
        again = ["sh", "-c", 'while "$@"; do :; done', "sh"]

        def seen():
            pods = [json.loads(line) for line in log.read_text().split("\n")[:-1] if line.startswith("{")]
            return list({pod["metadata"]["name"]: pod for pod in pods}.values())

        with running([*again, *get, "--output", 'jsonpath={@}{"\\n"}'], log):
            yield seen

    def running_pod(self, labels):
        return next((p["metadata"] for p in self.pods(labels) if p["status"]["phase"] == "Running"), None)

    def signal(self, pod, name):
        """Signals the Dagster process of one of this deployment's pods."""
        code = (
            "import psutil, signal\n"
            "[worker] = [p for p in psutil.process_iter() if p.pid != 1 and 'api' in p.cmdline()]\n"
            f"worker.send_signal(signal.{name})"
        )
        self.kubectl("exec", pod, "--", "python", "-c", code, check=name != "SIGKILL")

    def script(self, *options):
        return [REPOSITORY / "k8s/deploy.sh", "-n", self.namespace, "-k", self.overlay, *options, IMAGE or HOST_IMAGE]

    def deploy(self, study, *options):
        subprocess.run(self.script("-s", study, *options), check=True)

    def create(self, manifest):
        self.kubectl("create", "--filename", "-", input=json.dumps(manifest))

    @contextmanager
    def node_labelled(self, labels):
        """The only node has these labels for the block. None removes one."""
        [node] = json.loads(self.kubectl("get", "nodes", "--output", "json"))["items"]
        before = {key: node["metadata"]["labels"].get(key) for key in labels}
        patch = ["patch", "node", node["metadata"]["name"], "--patch"]
        self.kubectl(*patch, json.dumps({"metadata": {"labels": labels}}))
        try:
            yield
        finally:
            self.kubectl(*patch, json.dumps({"metadata": {"labels": before}}))

    @contextmanager
    def webserver(self):
        port = free_port()
        forward = ["kubectl", "-n", self.namespace, "port-forward", "deployment/capprov-webserver", f"{port}:3000"]
        self.pages_port = free_port()
        forward.append(f"{self.pages_port}:3001")
        with running(forward, self.folder / "forward.log"):
            url = f"http://127.0.0.1:{port}"
            wait_for(lambda: find_job(url, "run_study"), "the code location", 300)
            yield url

    def remove(self):
        self.kubectl("delete", "namespace", self.namespace, "--timeout", "3m", check=False)
        self.kubectl("delete", "pv", "--selector", f"test={self.namespace}", "--wait=false", check=False)


def _host_overlay(folder, namespace):
    overlay = folder / "overlay"
    overlay.mkdir()
    (folder / "passwd").write_text("postgres:x:999:999::/tmp:/bin/sh\ncapprov:x:1000:1000::/tmp:/bin/sh\n")
    postgres = Path(shutil.which("postgres")).resolve().parent
    borrowed = sorted({"/usr", sys.base_prefix, sys.prefix, str(REPOSITORY), str(postgres.parent)})
    paths = {**{path: path for path in borrowed}, "/etc/passwd": str(folder / "passwd")}
    pod = {
        "hostNetwork": True,
        "shareProcessNamespace": True,  # in place of the image's init process
        "hostAliases": [{"ip": "127.0.0.1", "hostnames": ["capprov-code", "capprov-postgres"]}],
        "tolerations": [TAINT],
        "volumes": [{"name": f"host-{i}", "hostPath": {"path": path}} for i, path in enumerate(paths.values())],
    }
    container = {
        "env": [
            {"name": "PATH", "value": f"{sys.prefix}/bin:{postgres}:/usr/bin"},
            {"name": "PYTHONPATH", "value": str(REPOSITORY)},
        ],
        "volumeMounts": [{"name": f"host-{i}", "mountPath": path, "readOnly": True} for i, path in enumerate(paths)],
    }

    def patch(kind, name, **more):
        names = [name, "pages"] if name == "webserver" else [name]
        spec = {**pod, "containers": [{"name": one, **container, **more} for one in names]}
        head = {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": f"capprov-{name}"}}
        return {"patch": json.dumps({**head, "spec": {"template": {"spec": spec}}})}

    kustomization = {
        "resources": [os.path.relpath(REPOSITORY / "k8s", overlay), "volumes.yaml"],
        "generatorOptions": {"disableNameSuffixHash": True},
        "configMapGenerator": [{"name": "capprov-instance", "behavior": "merge", "files": ["dagster.yaml"]}],
        "patches": [
            *(patch("Deployment", name) for name in ("code", "daemon", "webserver")),
            patch("StatefulSet", "postgres", image=HOST_IMAGE, args=["sh", "-ec", START_POSTGRES]),
            {"target": {"kind": "Namespace"}, "patch": json.dumps([{"op": "remove", "path": "/metadata/labels"}])},
        ],
    }
    volumes = [
        _volume(folder, namespace, "capprov-shared", "ReadWriteMany"),
        _volume(folder, namespace, "data-capprov-postgres-0", "ReadWriteOnce"),
    ]
    (overlay / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    (overlay / "volumes.yaml").write_text(yaml.safe_dump_all(volumes))
    (overlay / "dagster.yaml").write_text(yaml.safe_dump(_host_instance(pod, container)))
    return overlay


def _host_instance(pod, container):
    instance = yaml.safe_load((REPOSITORY / "k8s/dagster.yaml").read_text())
    instance["concurrency"]["runs"]["max_concurrent_runs"] = 4
    instance["run_monitoring"] |= {"poll_interval_seconds": 10, "free_slots_after_run_end_seconds": 5}
    config = instance["run_launcher"]["config"]["run_k8s_config"]
    config["pod_spec_config"] |= {**pod, "volumes": config["pod_spec_config"]["volumes"] + pod["volumes"]}
    config["container_config"]["env"] = container["env"]
    config["container_config"]["volume_mounts"] += container["volumeMounts"]
    return instance


def _volume(folder, namespace, claim, mode):
    (folder / claim).mkdir()
    (folder / claim).chmod(0o777)
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": f"{namespace}-{claim}", "labels": {"test": namespace}},
        "spec": {
            "capacity": {"storage": "1Ti"},
            "accessModes": [mode],
            "hostPath": {"path": str(folder / claim)},
            "claimRef": {"namespace": namespace, "name": claim},
        },
    }
