"""What every section of a study file shares."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from capprov.errors import suggest


class Settings(BaseModel):
    """A section of the study file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, dict) else ():
            if key not in known:
                context = {"key": key, "hint": suggest(str(key), known)}
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", context)
        return data


def resolve_path(path: str, info: ValidationInfo) -> str:
    """A URL as it is, and a relative path from the study file's folder."""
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
OneOrMany = BeforeValidator(_listed)
"""Lets a list key take a single value."""
