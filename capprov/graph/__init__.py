"""The engine: what a stage declares, the addresses that follow, and what is built next. It names no stage."""

from capprov.graph.declarations import Inputs, Setting, Uses, stands_for
from capprov.graph.keys import STUDY, when_on
from capprov.graph.stage import CheckResult, Facts, Input, Partitions, Reader, Stage, check
from capprov.store.recipes import Recipe

__all__ = [
    "STUDY", "CheckResult", "Facts", "Input", "Inputs", "Partitions", "Reader", "Recipe", "Setting", "Stage", "Uses",
    "check", "stands_for", "when_on",
]  # fmt: skip
