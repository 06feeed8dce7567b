"""The `compute` and `schedule` sections. Neither changes any result."""

import re
from functools import partial
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from capprov.study.base import KeyMistake, Settings

_CRON_FIELDS = (
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("weekday", 0, 7, "sun mon tue wed thu fri sat"),
)
_SHORT_MONTHS = {"2": 29, "feb": 29} | dict.fromkeys(["4", "apr", "6", "jun", "9", "sep", "11", "nov"], 30)


def _check_cron(cron: str) -> str:
    if cron in ("@hourly", "@daily", "@weekly", "@monthly"):
        return cron
    if len(cron.split()) != len(_CRON_FIELDS):
        raise ValueError("expected five fields (minute, hour, day, month, weekday), such as '0 * * * *'")
    for text, (field, low, high, names) in zip(cron.lower().split(), _CRON_FIELDS, strict=True):
        value = "|".join([*(f"0?{number}" for number in range(low, high + 1)), *names.split()])
        if not all(re.fullmatch(rf"(\*|({value})(-({value}))?)(/[1-9]\d*)?", part) for part in text.split(",")):
            raise ValueError(f"the {field} must be from {low} to {high}, or a list, range or step of those")
    days, months = (text.split(",") for text in cron.lower().split()[2:4])
    longest = max(_SHORT_MONTHS.get(month.lstrip("0"), 31) for month in months)
    if all(day.isdigit() and int(day) > longest for day in days):
        raise ValueError("that month has no such day")
    return cron


def _check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("expected a time zone such as UTC or Europe/Paris") from None
    return name


def _matching(pattern: str, expected: str, text: str) -> str:
    if not re.fullmatch(pattern, text):
        raise ValueError(f"expected {expected}")
    return text


def bytes_in(amount: str) -> int:
    """The bytes in a Kubernetes amount, such as `64Gi`."""
    number = amount.rstrip("MGTi")
    return int(float(number) * (1024 if amount.endswith("i") else 1000) ** (2 + "MGT".index(amount[len(number)])))


_DOMAIN = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_WORD_RULE = "at most 63 letters, digits and inner `-`, `_` or `.`"


def _check_keys(entries: dict[str, str]) -> dict[str, str]:
    for key in entries:
        if not re.fullmatch(f"({_DOMAIN}/)?{_WORD}", key, re.ASCII):
            raise KeyMistake(f"expected a name of {_WORD_RULE}, optionally after `domain/`", key)
    return entries


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    for key, value in _check_keys(labels).items():
        if key.startswith(("dagster/", "app.kubernetes.io/")):
            raise KeyMistake("Dagster sets the labels with this prefix", key)
        if value and not re.fullmatch(_WORD, value, re.ASCII):
            raise KeyMistake(f"expected a value of {_WORD_RULE}", key)
    return labels


Annotations = Annotated[dict[str, str], AfterValidator(_check_keys)]
Labels = Annotated[dict[str, str], AfterValidator(_check_labels)]
AccountName = Annotated[str, AfterValidator(partial(_matching, _DOMAIN, "lower-case letters, digits, `-` and `.`"))]
Memory = Annotated[str, AfterValidator(partial(_matching, r"\d+(\.\d+)?[MGT]i?", "an amount such as 512Mi or 64Gi"))]
PoolName = Annotated[str, AfterValidator(partial(_matching, r"[A-Za-z0-9_]+", "letters, digits and underscores"))]


class Toleration(Settings):
    key: str
    """The taint's key."""
    operator: Literal["Exists", "Equal"] | None = None
    """Default: `Equal` with a value, `Exists` without."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """Default: any effect."""

    @model_validator(mode="after")
    def _exists_takes_no_value(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise ValueError("the operator Exists takes no value")
        return self


class PodSettings(Settings):
    """The pod of a stage that needs no GPU."""

    node_selector: dict[str, str] | None = None
    """Labels that the node must have."""
    tolerations: list[Toleration] = []
    """Taints that the node may have."""
    cpus: PositiveFloat = 2
    """Cores requested."""
    memory: Memory = "8Gi"
    """Both the request and the limit."""
    scratch: Memory = "10Gi"
    """The node's disk for /tmp, both the request and the limit. A store on S3 has its cache and scratch there."""
    deadline_seconds: PositiveInt = 6 * 3600
    """A pod is stopped after this long, counting the time it waits for a node."""
    retries: NonNegativeInt = 3
    """How often a pod is started again after an eviction or a crash. A mistake in the input is not retried."""
    partitions_per_pod: PositiveInt = 8
    """How many partitions one pod builds in turn."""
    service_account: AccountName | None = None
    """A service account that exists in the namespace. Default: the deployment's own."""
    labels: Labels = {}
    """Labels for the pod and its Job, such as Kueue's queue name."""
    annotations: Annotations = {}
    """Annotations for the pod and its Job."""

    @property
    def memory_bytes(self) -> int:
        return bytes_in(self.memory)

    @property
    def scratch_bytes(self) -> int:
        return bytes_in(self.scratch)


class GpuPodSettings(PodSettings):
    """The pod of a GPU stage. It holds one GPU."""

    resource: str = "nvidia.com/gpu"
    """The name under which nodes advertise their GPUs."""
    runtime_class: str | None = None
    """Such as `nvidia`, where the nodes' default container runtime gives no access to GPUs."""
    node_selector: dict[str, str] | None = None
    """Labels that the node must have. Default: any node with H100s. `{}` takes any GPU."""
    tolerations: list[Toleration] = [
        Toleration(key="nvidia.com/gpu", effect="NoSchedule"),
        Toleration(key="sku", value="gpu", effect="NoSchedule"),
    ]
    """Taints that the node may have. The second default is the custom on AKS."""
    cpus: PositiveFloat = 8
    """Cores requested."""
    memory: Memory = "64Gi"
    """Both the request and the limit."""
    scratch: Memory = "20Gi"
    """The node's disk for /tmp, both the request and the limit. A store on S3 has its cache and scratch there."""
    shared_memory: Memory = "8Gi"
    """The size of /dev/shm."""
    partitions_per_pod: PositiveInt = 1
    """How many partitions one pod builds in turn. It loads the model once."""
    pool: PoolName = "gpu"
    """The Dagster pool that GPU steps wait in."""
    max_pods: PositiveInt = 8
    """The size of that pool: how many GPUs are in use at once."""
    allow_cpu: bool = False
    """Lets a GPU pod that finds no GPU go on with the CPU."""


class ComputeSettings(Settings):
    """Pods on Kubernetes. Local runs ignore this section."""

    gpu: GpuPodSettings = GpuPodSettings()
    """The pods of GPU stages."""
    cpu: PodSettings = PodSettings()
    """The pods of all other stages."""
    stages: dict[str, PodSettings] = {}
    """The pods of single stages. A key left out has its value under `gpu` or `cpu`. Labels and annotations add up."""
    volume: Memory = "500Gi"
    """The size of /shared, which holds the models and by default the store."""

    @property
    def volume_bytes(self) -> int:
        return bytes_in(self.volume)

    def pod(self, stage: str, on_gpu: bool) -> PodSettings:
        usual, own = self.gpu if on_gpu else self.cpu, self.stages.get(stage, PodSettings())
        added = {"labels": usual.labels | own.labels, "annotations": usual.annotations | own.annotations}
        written = {key: value for key, value in own if key in own.model_fields_set and value is not None}
        return usual.model_copy(update=written | added)


class ScheduleSettings(Settings):
    cron: Annotated[str, AfterValidator(_check_cron)] | None = None
    """When to rebuild the maps and the report: five cron fields, or such as `@daily`. Default: there is no schedule."""
    timezone: Annotated[str, AfterValidator(_check_timezone)] = "UTC"
    """The time zone of `cron`."""
    score: bool = False
    """Whether the schedule also reads changed inputs and scores them, which spends GPU time with no one watching."""
