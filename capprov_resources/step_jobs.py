"""Looks after the Kubernetes Jobs of steps. Dagster neither says why one waits or died, nor always removes it."""

import os
from datetime import UTC, datetime, timedelta

import dagster as dg
from kubernetes import client, config

from capprov_resources.cluster import causes_of_death, delete_job, last_lines
from capprov_resources.internals import tell_run
from capprov_resources.scheduling import Outlook, why_waiting

_OUR_STEPS = "app.kubernetes.io/component=step_worker,dagster/code-location=capprov"
_PATIENCE = timedelta(minutes=1)


def tend_step_jobs(instance: dg.DagsterInstance, told: dict[str, str]) -> dict[str, str]:
    """`told` has the state of each Job that its run has heard of. The result has the same, after this look."""
    config.load_incluster_config()
    namespace, states = os.environ["CAPPROV_NAMESPACE"], dict[str, str]()
    jobs = client.BatchV1Api().list_namespaced_job(namespace, label_selector=_OUR_STEPS).items
    for job in (job for job in jobs if not job.status.succeeded):
        name, labels, news = job.metadata.name, job.metadata.labels, ""
        run = instance.get_run_by_id(labels.get("dagster/run-id", ""))
        if job.status.failed:
            states[name] = "failed"
            if told.get(name) != "failed":
                printed = last_lines(name, namespace)
                news = " ".join(["died.", *causes_of_death(name, namespace), printed and f"Its last lines:\n{printed}"])
        elif run is None or run.is_finished:  # it would keep its GPU
            delete_job(name, namespace)
        elif datetime.now(UTC) - job.metadata.creation_timestamp > _PATIENCE and (wait := why_waiting(name, namespace)):
            states[name] = wait.outlook.name
            if states[name] != told.get(name, Outlook.STARTING.name):
                news = f"{wait.outlook.value}. {wait.reason}"
        if run and news:
            tell_run(instance, run, f"The pod of the step {labels['dagster/op']} {news}")
    return states
