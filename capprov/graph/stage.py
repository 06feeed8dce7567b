"""What a stage declares. One declaration drives its Dagster asset, its SQL tables, `status` and the store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from capprov.store.recipes import Recipe
from capprov.study import Study

if TYPE_CHECKING:
    from capprov.graph.pipeline import Pipeline

Facts = dict[str, Any]
"""JSON values about a finished output, such as counts and rates. The UI shows them."""


@dataclass(frozen=True)
class Partitions:
    """One dimension that stages are split along. Keys hold only letters, digits, `_`, `-` and `.`."""

    name: str
    keys: Callable[[Pipeline], list[str]]
    found_by: str | None = None
    """The unpartitioned stage whose output lists the keys, or None when the study file does."""


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    message: str


@dataclass(frozen=True)
class Check:
    """A test of an unpartitioned stage's output. A blocking one that fails stops everything downstream."""

    name: str
    description: str
    test: Callable[[Pipeline], CheckResult]
    blocking: bool = True


class Stage(ABC):
    """A step of the graph. The subclass's docstring is its description in the UI, and says what one row is.

    Modules that define stages load with the definitions, so they import torch and other slow libraries in `build`.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the code gives other results for the same recipe."""
    deps: ClassVar[tuple[str, ...]] = ()
    """Upstream stages. Those the study turns off are ignored; those with the same partitions match key to key."""
    partitions: ClassVar[Partitions | None] = None
    tables: ClassVar[Mapping[str, pa.Schema]] = {}
    """Tables of `capprov sql`, checked before publishing. The first is the one that the UI previews."""
    checks: ClassVar[tuple[Check, ...]] = ()
    observes: ClassVar[bool] = False
    """True for a stage that looks at the outside world. It runs every time and is addressed by the bytes it writes,
    which must be reproducible. Its recipe only names what it looks at."""

    def enabled(self, study: Study) -> bool:
        return True

    def uses_gpu(self, study: Study) -> bool:
        return False

    @abstractmethod
    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        """Every setting and input that changes the result, and nothing else. `key` is "" without partitions."""

    @abstractmethod
    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        """Writes the output into the empty local folder `out`. The UI shows any `previews/*.png` and `summary.md`."""
