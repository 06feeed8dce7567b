"""What a deployment on Kubernetes loads: the same study, with a pod for each step."""

import dagster as dg
from dagster_k8s import k8s_job_executor

from capprov_assets.graph import build_definitions
from capprov_assets.readiness import build_trial_job
from capprov_resources import deployed_study
from capprov_resources.cluster import housekeeping

_CPU_PODS = 32
"""How many pods a run may have at once, besides those with a GPU."""
_study = deployed_study()
_pods = k8s_job_executor.configured({"max_concurrent": _CPU_PODS + _study.study.compute.gpu.max_pods})
_for_pods = dg.Definitions(jobs=[build_trial_job(_study)], sensors=[housekeeping])
defs = dg.Definitions.merge(build_definitions(_study, _pods), _for_pods)
