"""Capability provenance as plain functions. This package never imports Dagster."""

from importlib import import_module
from typing import TYPE_CHECKING

from capprov.messages import CapprovError

__all__ = ["CapprovError", "Pipeline", "attribute", "open_study"]

if TYPE_CHECKING:
    from capprov.operations.attributing import attribute
    from capprov.public.pipeline import Pipeline, open_study
else:

    def __getattr__(name):
        """Imports on first use, so that the code that runs models needs neither pydantic nor DuckDB."""
        if name not in __all__:
            raise AttributeError(f"module 'capprov' has no attribute {name!r}")
        module = "operations.attributing" if name == "attribute" else "public.pipeline"
        return getattr(import_module(f"capprov.{module}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
