"""The stages of the built-in example."""

from pathlib import Path

from capprov.stage import Stage
from capprov.store import Store
from capprov.study.example import ExampleSettings

STUDY_FILE = Path(__file__).parent.parent / "example" / "study.yaml"
STAGES: list[Stage] = []


def folder(store: Store, settings: ExampleSettings) -> Path:
    """Where `example_inputs` is or will be: the value of `${EXAMPLE}`."""
    raise NotImplementedError
