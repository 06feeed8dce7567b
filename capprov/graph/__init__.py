"""The engine: how stages are declared, where their outputs are stored, and which is built next. It names no stage."""

from capprov.graph.declarations import STUDY, Inputs, Setting, Uses, stands_for, when_on
from capprov.graph.stage import CheckResult, Facts, Input, Partitions, Reader, Stage, check
from capprov.store import Recipe
