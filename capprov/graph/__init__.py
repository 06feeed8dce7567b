"""The engine: what a stage declares, the addresses that follow, and what is built next. It names no stage."""

from capprov.graph.declarations import Inputs, Setting, Uses, stands_for
from capprov.graph.keys import STUDY, when_on
from capprov.graph.stage import CheckResult, Facts, Input, Partitions, Reader, Stage, check
from capprov.store import Recipe
