"""The keys of a study file as objects: `STUDY.sample.seed` names one, and both mypy and the import check its name."""

from typing import Any, TypeVar, cast, get_args, get_origin

from capprov.messages import WiringError, suggest
from capprov.study import Study
from capprov.study.base import Settings

_Section = TypeVar("_Section")


class KeyPath:
    def __init__(self, section: type[Settings] | None, *names: str) -> None:
        self._section, self._names = section, names

    def __getattr__(self, name: str) -> "KeyPath":
        if name.startswith("_"):
            raise AttributeError(name)
        fields = self._section.model_fields if self._section else {}
        if name not in fields and not isinstance(getattr(self._section, name, None), property):
            raise WiringError(f"a study has no key {'.'.join([*self._names, name])}. {suggest(name, fields)}")
        annotation = fields[name].annotation if name in fields else None
        kinds = () if get_origin(annotation) in (dict, list) else (annotation, *get_args(annotation))
        sections = (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings))
        return KeyPath(next(sections, None), *self._names, name)

    def _refuse_as_value(self, *_: Any) -> Any:
        raise WiringError(f"STUDY.{'.'.join(self._names)} names a key. Declare it as a `Setting` to read its value.")

    __bool__ = __eq__ = __format__ = __iter__ = __contains__ = _refuse_as_value


STUDY = cast(Study, KeyPath(Study))


def when_on(section: _Section | None) -> _Section:
    """Tells mypy that a section which can be `null` is there whenever the stage is."""
    return cast(_Section, section)


def key_names(key: Any) -> tuple[str, ...]:
    if not isinstance(key, KeyPath):
        raise WiringError(f"expected a key such as STUDY.sample.seed, not {key!r}")
    return key._names


def look_up(study: Study, names: tuple[str, ...]) -> Any:
    """None below a section that is off."""
    value: Any = study
    for name in names:
        value = value and getattr(value, name)
    return value
