"""The pod that a step asks for."""

import math
from typing import Any

import dagster as dg

from capprov.study.operations import ComputeSettings, GpuPodSettings, PodSettings

H100_LABELS = {
    # An autoscaler knows the first two of a pool that has no node yet. NVIDIA's label comes once a node runs.
    "node.kubernetes.io/instance-type": [
        "p5.4xlarge",
        "p5.48xlarge",
        "Standard_NC40ads_H100_v5",
        "Standard_NC80adis_H100_v5",
        "Standard_ND96isr_H100_v5",
    ],
    "cloud.google.com/gke-accelerator": ["nvidia-h100-80gb", "nvidia-h100-mega-80gb"],
    "nvidia.com/gpu.product": ["NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"],
}
"""A node with any one of these has H100s."""


def op_options(compute: ComputeSettings, stage: str = "", on_gpu: bool = False) -> dict[str, Any]:
    """The pod, pool and retries of a stage's op. Without a stage, those of an op that only reads the store."""
    settings = compute.pod(stage, on_gpu)
    labelled = settings.model_copy(update={"labels": settings.labels | {"capprov/stage": stage}})
    return {
        "tags": {"dagster-k8s/config": pod_config(labelled)},
        "pool": compute.gpu.pool if on_gpu else None,
        "retry_policy": dg.RetryPolicy(settings.retries, delay=5, backoff=dg.Backoff.EXPONENTIAL),
    }


def pod_config(settings: PodSettings) -> dict[str, Any]:
    """The value of an op's `dagster-k8s/config` tag. It adds to what the run launcher gives every pod."""
    limits = {"memory": settings.memory, "ephemeral-storage": settings.scratch}
    shares = {  # libraries count the node's cores and memory, not the pod's share of them
        "OMP_NUM_THREADS": str(math.ceil(settings.cpus)),
        "CAPPROV_DUCKDB_MEMORY": f"{settings.memory_bytes // 2 // 2**20}MiB",
        "CAPPROV_CACHE_BYTES": str(settings.scratch_bytes // 2),
    }
    container: dict[str, Any] = {"env": [{"name": name, "value": value} for name, value in shares.items()]}
    tolerations = [one.model_dump(exclude_none=True) for one in settings.tolerations]
    pod: dict[str, Any] = {
        "node_selector": settings.node_selector or {},
        "tolerations": [{"operator": "Equal" if "value" in one else "Exists", **one} for one in tolerations],
        "automount_service_account_token": False,
    }
    if settings.service_account:
        pod["service_account_name"] = settings.service_account
    if isinstance(settings, GpuPodSettings):
        limits[settings.resource] = "1"
        if settings.node_selector is None:
            tests = ({"key": key, "operator": "In", "values": values} for key, values in H100_LABELS.items())
            nodes = {"node_selector_terms": [{"match_expressions": [test]} for test in tests]}
            pod["affinity"] = {"node_affinity": {"required_during_scheduling_ignored_during_execution": nodes}}
        if settings.runtime_class:
            pod["runtime_class_name"] = settings.runtime_class
        container["volume_mounts"] = [{"name": "shared-memory", "mount_path": "/dev/shm"}]
        pod["volumes"] = [
            {"name": "shared-memory", "empty_dir": {"medium": "Memory", "size_limit": settings.shared_memory}}
        ]
    container["resources"] = {"requests": {"cpu": f"{settings.cpus:g}", **limits}, "limits": limits}
    metadata = {"labels": settings.labels, "annotations": settings.annotations}
    return {
        "container_config": container,
        "pod_spec_config": pod,
        "pod_template_spec_metadata": metadata,
        "job_metadata": metadata,
        # Dagster retries, not Kubernetes, so that every try shows in the UI.
        "job_spec_config": {"active_deadline_seconds": settings.deadline_seconds, "backoff_limit": 0},
    }
