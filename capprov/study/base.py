"""What every section of a study file shares."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo

from capprov.files.records.encodings import codec_name
from capprov.messages import suggest
from capprov.study.limits import require_few_entries, require_small_number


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
        if isinstance(value, list | dict):  # before it is gone through
            require_few_entries(cls, str(info.field_name), len(value))
        result = handler(value)
        if type(result) in (int, float):
            require_small_number(cls, str(info.field_name), result)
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
