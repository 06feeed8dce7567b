"""What a deployment on Kubernetes loads: the same study, with a pod for each step."""

from dagster_k8s import k8s_job_executor

from capprov_assets.graph import build_definitions
from capprov_resources.study import deployed_study

_CPU_PODS = 32
"""How many pods a run may have at once, besides those with a GPU."""
_study = deployed_study()
_most_pods = _CPU_PODS + _study.study.compute.gpu.max_pods
defs = build_definitions(_study, k8s_job_executor.configured({"max_concurrent": _most_pods}))
