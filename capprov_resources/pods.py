"""The pod that a step asks for."""

import math
from typing import Any

from capprov.study.operations import GpuPodSettings, PodSettings, Toleration


def pod_config(settings: PodSettings) -> dict[str, Any]:
    """The value of an op's `dagster-k8s/config` tag. It adds to what the run launcher gives every pod."""
    limits = {"memory": settings.memory}
    container: dict[str, Any] = {
        # Libraries count the node's cores, not the pod's share of them.
        "env": [{"name": "OMP_NUM_THREADS", "value": str(math.ceil(settings.cpus))}],
    }
    pod: dict[str, Any] = {
        "node_selector": settings.node_selector,
        "tolerations": [_toleration(toleration) for toleration in settings.tolerations],
        "automount_service_account_token": False,
    }
    if isinstance(settings, GpuPodSettings):
        limits[settings.resource] = "1"
        if settings.runtime_class:
            pod["runtime_class_name"] = settings.runtime_class
        container["volume_mounts"] = [{"name": "shared-memory", "mount_path": "/dev/shm"}]
        pod["volumes"] = [
            {"name": "shared-memory", "empty_dir": {"medium": "Memory", "size_limit": settings.shared_memory}}
        ]
    container["resources"] = {"requests": {"cpu": f"{settings.cpus:g}", **limits}, "limits": limits}
    return {
        "container_config": container,
        "pod_spec_config": pod,
        # Dagster retries, not Kubernetes, so that every try shows in the UI.
        "job_spec_config": {"active_deadline_seconds": settings.deadline_seconds, "backoff_limit": 0},
    }


def _toleration(toleration: Toleration) -> dict[str, str]:
    return {"operator": "Exists" if toleration.value is None else "Equal", **toleration.model_dump(exclude_none=True)}
