"""What every section of a study file shares."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo

from capprov.files.records.encodings import codec_name
from capprov.messages import CapprovError, suggest

MOST_FILE_BYTES = 4 * 2**20
MOST_VALUES = 100_000
"""In a study file, with each alias counted as all that it stands for."""
DEEPEST_NESTING = 30

MOST_LABELS, MOST_BINS = 2_000, 20_000
MOST_DRAWN_BINS = 60_000_000
"""Draws times bins. A map's bootstrap holds several arrays of that size."""
MOST_SKETCH_ENTRIES = 2**20
"""Of one module's gradient, over all projections."""
MOST_MAPS = 500
MOST_PARTITIONS = 50_000

_LARGEST_NUMBER, _MOST_ENTRIES, _MOST_TOKENS = 10**15, 10_000, 2**24
_LIMITS = {
    "AnalysisSettings": {"draws": 1_000_000},
    "AttributionSettings": {"projections": 256, "projection_dim": 1024, "top_k": 10**7, "query_top_k": 100_000},
    "CorpusSettings": {"paths": 50_000},
    "ExampleSettings": {"epochs": 1_000},
    "PodSettings": {"cpus": 4096, "retries": 1_000, "max_pods": 100_000, "deadline_seconds": 10**9},
    "Study": {"benchmarks": MOST_MAPS, "probes": MOST_MAPS},
    "TaxonomySettings": {"topics": MOST_LABELS, "formats": MOST_LABELS},
    "TrainerSettings": {"lora_rank": 4096},
    "UnlearningSettings": {"seeds": 100, "group_sizes": 100, "topics": MOST_BINS},
}
"""By section and key: the largest number, or the most entries of a list or mapping."""
_TOKEN_KEYS = {"max_tokens", "max_query_tokens", "max_new_tokens", "reasoning_tokens", "batch_tokens"}
_UNBOUNDED_KEYS = {"seed", "tokens"}  # no size, and one with a bound of its own

_FEWER_PARTITIONS = {
    "shards": "Raise sample.wave_size, or draw fewer documents.",
    "preconditioner_parts": "Raise attribution.preconditioner.docs_per_partition.",
}


def require_few_partitions(dimension: str, count: int) -> None:
    if count > MOST_PARTITIONS:
        message = f"the study has {count:,} {dimension.replace('_', ' ')}, and the limit is {MOST_PARTITIONS:,}."
        raise CapprovError(f"{message} {_FEWER_PARTITIONS.get(dimension, '')}".strip())


class KeyMistake(ValueError):
    """Points at keys below the section that found it, so that the message can give their line."""

    def __init__(self, message: str, *keys: Any) -> None:
        super().__init__(message)
        self.keys = keys


class Settings(BaseModel):
    """A section of the study file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_keys(cls, data: Any) -> Any:
        """A blank value counts as left out, except where the key has a default that it may be meant to replace."""
        if not isinstance(data, dict):
            return data
        for key, value in data.items():
            if key not in cls.model_fields:
                raise KeyMistake(f"unknown key. {cls._hint(str(key))}", key)
            field = cls.model_fields[key]
            if value != "" or field.default_factory or field.default in (None, "", [], {}):
                continue
            if type(None) in get_args(field.annotation):
                raise KeyMistake("no value. Write `null` to turn it off, or remove the line for the default", key)
            if not isinstance(field.default, Settings):
                raise KeyMistake("no value", key)
        return {key: value for key, value in data.items() if value != ""}

    @classmethod
    def _hint(cls, key: str) -> str:
        if re.fullmatch(r"\d{3}", key):
            return "Write numbers without commas."
        if ":" in key:
            return "Put a space after the colon."
        if homes := list(_sections_with(cls, key)):
            return f"It belongs under {' or '.join(f'`{home}`' for home in homes)}."
        return suggest(key, cls.model_fields)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _read_value(cls, value: Any, handler: pydantic.ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        key = str(info.field_name)
        limit = next((own[key] for base in cls.__mro__ if key in (own := _LIMITS.get(base.__name__, {}))), None)
        if isinstance(value, list | dict) and len(value) > (limit or _MOST_ENTRIES):  # before it is gone through
            raise ValueError(f"it has {len(value):,} entries, and the limit is {limit or _MOST_ENTRIES:,}")
        result = handler(value)
        if type(result) is int and key not in _UNBOUNDED_KEYS:
            limit = limit or (_MOST_TOKENS if key in _TOKEN_KEYS else _LARGEST_NUMBER)
        if type(result) in (int, float) and limit and result > limit:
            raise ValueError(f"the limit is {limit:,}")
        if type(result) is int and isinstance(value, str) and value.endswith(".000"):
            raise ValueError(f"{value} could be {result} or {result * 1000}. Write it without the point")
        return result


def _sections_with(section: type[Settings], key: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Settings) and get_origin(field.annotation) is not dict:
                below = [f"{name}.{home}" for home in _sections_with(kind, key)]
                yield from [name] if key in kind.model_fields else below


def resolve_path(path: str, info: ValidationInfo) -> str:
    """A URL as it is, and a relative path from the study file's folder."""
    if not path:
        raise ValueError("the path is empty")
    if "://" in path:
        return path
    folder = (info.context or {}).get("folder", os.getcwd())
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _resolve_model(name: str, info: ValidationInfo) -> str:
    path = resolve_path(name, info)
    return path if name.startswith((".", "~", "/")) or os.path.isdir(path) else name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


StudyPath = Annotated[str, AfterValidator(resolve_path)]
ModelName = Annotated[str, AfterValidator(_resolve_model)]
"""A Hub id, optionally `id@revision`, or a folder, which becomes an absolute path."""
Encoding = Annotated[str, AfterValidator(codec_name)]
OneOrMany = BeforeValidator(_listed)
"""Lets a list key take a single value."""
Names = Annotated[list[str], OneOrMany]
