"""How a stage says what it is made from. Its dependencies, its recipe and all that its build can read follow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, Generic, Protocol, Self, TypeVar, cast, overload

from capprov.graph.keys import key_names, look_up
from capprov.messages import WiringError
from capprov.store import Output, Recipe, Store
from capprov.study import Study
from capprov.study.base import Settings

_Value = TypeVar("_Value")
_Group = TypeVar("_Group", bound="Inputs")
_Section = TypeVar("_Section", bound=Settings)


class Addresses(Protocol):
    """What declarations ask of the graph. `Graph` says what each method does."""

    study: Study
    store: Store
    stages: dict[str, Any]

    def order(self, until: str | None = None) -> list[str]: ...
    def keys(self, name: str) -> list[str]: ...
    def usable_keys(self, name: str) -> list[str]: ...
    def output(self, name: str, key: str = "") -> Output: ...
    def cached(self, key: Any, compute: Callable[[], _Value]) -> _Value: ...


class Declaration(ABC, Generic[_Value]):
    """A class attribute that gives its value on an instance, and stands in the recipe under its own name."""

    source: Hashable = None
    """The key or stage that it reads."""
    replaces: tuple[Declaration[Any], ...] = ()

    def __init__(self, through: Declaration[Any] | None = None, changes_result: bool = True) -> None:
        """With `through` it stays out of the recipe, because that other input was made from it."""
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

    @abstractmethod
    def entries(self, inputs: Inputs) -> Recipe: ...

    def parts(self, study: Study) -> Iterator[Declaration[Any]]:
        yield self


class Inputs:
    """Declarations, bound to one study and one partition. A `Stage` is one, and so is a group that stages share."""

    def __init__(self, graph: Addresses, key: str = "", dimension: object = None) -> None:
        self._graph, self._dimension, self.key, self.store = graph, dimension, key, graph.store

    @classmethod
    def chosen_by(cls, study: Study) -> type[Self]:
        """The subclass that this study uses, where a key chooses among several."""
        return cls

    @classmethod
    def declarations(cls) -> list[Declaration[Any]]:
        attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        return [value for value in attributes.values() if isinstance(value, Declaration)]

    @classmethod
    def all_declarations(cls, study: Study) -> Iterator[Declaration[Any]]:
        """Those of its groups too."""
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
        """Of the settings that this instance and its groups have been asked for so far."""
        for declared in self.declarations():
            if isinstance(declared, Setting) and declared.name in vars(self):
                yield declared.source
            elif isinstance(group := vars(self).get(declared.name), Inputs):
                yield from group.keys_read()

    def declared_part(self, section: _Section) -> _Section:
        """A section of the study, such as `STUDY.sample`, that has only the keys declared here."""
        names, part = key_names(section), look_up(self._graph.study, key_names(section)).model_copy()
        declared = {declared.source: declared.name for declared in self.declarations()}
        for key in list(vars(part)):
            if (*names, key) in declared:
                getattr(self, declared[*names, key])  # for `keys_read`
            else:
                del vars(part)[key]
        return part


class Setting(Declaration[_Value]):
    """A key or a section of the study, such as `Setting(STUDY.sample.seed)`."""

    source: tuple[str, ...]

    def __init__(self, key: _Value, through: Declaration[Any] | None = None, changes_result: bool = True) -> None:
        super().__init__(through, changes_result)
        self.source = key_names(key)

    def read(self, inputs: Inputs) -> _Value:
        return look_up(inputs._graph.study, self.source)

    def entries(self, inputs: Inputs) -> Recipe:
        return {self.name: getattr(inputs, self.name)}


class Uses(Declaration[_Group]):
    """A group of declarations that several stages share. Its entries join the recipe under their own names."""

    def __init__(self, group: Callable[..., _Group], through: Declaration[Any] | None = None) -> None:
        super().__init__(through)
        self.group = cast(type[_Group], group)  # mypy takes no abstract class as a `type`

    def read(self, inputs: Inputs) -> _Group:
        return self.group.chosen_by(inputs._graph.study)(inputs._graph, inputs.key, inputs._dimension)

    def entries(self, inputs: Inputs) -> Recipe:
        return getattr(inputs, self.name).recipe()

    def parts(self, study: Study) -> Iterator[Declaration[Any]]:
        return self.group.chosen_by(study).all_declarations(study)


class Summary(Declaration[Recipe]):
    def __init__(self, replaces: tuple[Declaration[Any], ...], method: Callable[[Any], Recipe]) -> None:
        super().__init__()
        self.replaces, self.method = replaces, method

    def read(self, inputs: Inputs) -> Recipe:
        return self.method(inputs)

    entries = read


def stands_for(*declared: Declaration[Any]) -> Callable[[Callable[[Any], Recipe]], Summary]:
    """Puts a method's entries in the recipe in place of these declarations, and of the partition key.

    It is for costly stages, which name just the part of an input that they use, so that other changes spare them.
    """
    return lambda method: Summary(declared, method)
