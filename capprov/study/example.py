"""The `example` section."""

from capprov.study.base import Settings


class ExampleSettings(Settings):
    pass
