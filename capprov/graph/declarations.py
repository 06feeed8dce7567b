"""How a stage declares what it is made from. Its dependencies, its recipe and what it can read all follow from that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, Generic, Protocol, Self, TypeVar, cast, get_args, get_origin, overload

from capprov.messages import WiringError, suggest
from capprov.store import Output, Recipe, Store
from capprov.study import Study
from capprov.study.base import Settings

_Value = TypeVar("_Value")
_Group = TypeVar("_Group", bound="Inputs")
_Section = TypeVar("_Section", bound=Settings)


class KeyPath:
    """The name of a study key, written as `STUDY.sample.seed` so that mypy and the import both check its spelling."""

    def __init__(self, section: type[Settings] | None, *names: str) -> None:
        self._section, self._names = section, names

    def __getattr__(self, name: str) -> KeyPath:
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


def when_on(section: _Value | None) -> _Value:
    """Tells mypy that a section which may be `null` is present whenever the stage that names it is on."""
    return cast(_Value, section)


def key_names(key: Any) -> tuple[str, ...]:
    if not isinstance(key, KeyPath):
        raise WiringError(f"expected a key such as STUDY.sample.seed, not {key!r}")
    return key._names


def look_up(study: Study, names: tuple[str, ...]) -> Any:
    """The value of a study key, or None if a section that holds it is turned off."""
    value: Any = study
    for name in names:
        value = value and getattr(value, name)
    return value


class GraphView(Protocol):
    """The part of `Graph` that a stage needs. It stands here so that the two modules do not import each other."""

    study: Study
    store: Store
    stages: dict[str, Any]

    def order(self, until: str | None = None) -> list[str]: ...
    def keys(self, name: str) -> list[str]: ...
    def usable_keys(self, name: str) -> list[str]: ...
    def output(self, name: str, key: str = "") -> Output: ...
    def cached(self, key: Any, compute: Callable[[], _Value]) -> _Value: ...


class Declaration(ABC, Generic[_Value]):
    """A class attribute that names something a stage is made from. On an instance it gives that thing's value."""

    source: Hashable = None
    """The study key or the stage that the declaration reads."""
    replaces: tuple[Declaration[Any], ...] = ()

    def __init__(self, through: Declaration[Any] | None = None, changes_result: bool = True) -> None:
        """`through` names another input that was made from this one, so the recipe need not repeat this one."""
        self.through, self.changes_result = through, changes_result

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, inputs: None, owner: type) -> Self: ...
    @overload
    def __get__(self, inputs: Inputs, owner: type) -> _Value: ...
    def __get__(self, inputs: Inputs | None, owner: type) -> Self | _Value:
        return self if inputs is None else vars(inputs).setdefault(self.name, self.read(inputs))

    @abstractmethod
    def read(self, inputs: Inputs) -> _Value: ...

    def entries(self, inputs: Inputs) -> Recipe:
        """What the declaration adds to the recipe."""
        return {self.name: getattr(inputs, self.name)}

    def parts(self, study: Study) -> Iterator[Declaration[Any]]:
        yield self


class Inputs:
    """A set of declarations, bound to one study and one partition. It is the base of `Stage` and of shared groups."""

    def __init__(self, graph: GraphView, key: str = "", partitions: object = None) -> None:
        self._graph, self._partitions, self.key, self.store = graph, partitions, key, graph.store

    @classmethod
    def chosen_by(cls, study: Study) -> type[Self]:
        """The subclass that this study uses. Override it where a study key chooses among several."""
        return cls

    @classmethod
    def declarations(cls) -> list[Declaration[Any]]:
        attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        return [value for value in attributes.values() if isinstance(value, Declaration)]

    @classmethod
    def all_declarations(cls, study: Study) -> Iterator[Declaration[Any]]:
        """The class's declarations, with each group that it `Uses` replaced by the declarations in that group."""
        return (part for declared in cls.declarations() for part in declared.parts(study))

    def recipe(self, without: Collection[Declaration[Any]] = ()) -> dict[str, Any]:
        declarations, recipe = self.declarations(), dict[str, Any]()
        left_out = {old.name for declared in declarations for old in declared.replaces} | {d.name for d in without}
        for declared in declarations:
            if declared.changes_result and not declared.through and declared.name not in left_out:
                for name, value in declared.entries(self).items():
                    if recipe.setdefault(name, value) != value:
                        raise WiringError(f"the recipe of {type(self).__name__} has two entries named {name!r}")
        return recipe

    def keys_read(self) -> Iterator[tuple[str, ...]]:
        """The study keys whose values have been read so far through this instance or its groups."""
        for declared in self.declarations():
            if isinstance(declared, Setting) and declared.name in vars(self):
                yield declared.source
            elif isinstance(group := vars(self).get(declared.name), Inputs):
                yield from group.keys_read()

    def declared_part(self, section: _Section) -> _Section:
        """A copy of a section of the study, such as `STUDY.sample`, with only the keys that this class declares."""
        names, part = key_names(section), look_up(self._graph.study, key_names(section)).model_copy()
        declared = {declared.source: declared.name for declared in self.declarations()}
        for key in list(vars(part)):
            if (*names, key) in declared:
                getattr(self, declared[*names, key])  # for `keys_read`
            else:
                del vars(part)[key]
        return part


class Setting(Declaration[_Value]):
    """Declares that a stage reads a key or a section of the study, as in `Setting(STUDY.sample.seed)`."""

    source: tuple[str, ...]

    def __init__(self, key: _Value, through: Declaration[Any] | None = None, changes_result: bool = True) -> None:
        super().__init__(through, changes_result)
        self.source = key_names(key)

    def read(self, inputs: Inputs) -> _Value:
        return look_up(inputs._graph.study, self.source)


class Uses(Declaration[_Group]):
    """Declares a group of declarations that several stages share. The group's entries join the stage's recipe."""

    def __init__(self, group: Callable[..., _Group], through: Declaration[Any] | None = None) -> None:
        super().__init__(through)
        self.group = cast(type[_Group], group)  # mypy takes no abstract class as a `type`

    def read(self, inputs: Inputs) -> _Group:
        return self.group.chosen_by(inputs._graph.study)(inputs._graph, inputs.key, inputs._partitions)

    def entries(self, inputs: Inputs) -> Recipe:
        return getattr(inputs, self.name).recipe()

    def parts(self, study: Study) -> Iterator[Declaration[Any]]:
        return self.group.chosen_by(study).all_declarations(study)


class StandsFor(Declaration[Recipe]):
    def __init__(self, replaces: tuple[Declaration[Any], ...], method: Callable[[Any], Recipe]) -> None:
        super().__init__()
        self.replaces, self.method = replaces, method

    def read(self, inputs: Inputs) -> Recipe:
        return self.method(inputs)

    entries = read


def stands_for(*declared: Declaration[Any]) -> Callable[[Callable[[Any], Recipe]], StandsFor]:
    """Puts the dict that a method returns in the recipe, in place of these declarations and of the partition key.

    A costly stage uses it to name only the part of an input that it reads, so that other changes do not rebuild it.
    """
    return lambda method: StandsFor(declared, method)
