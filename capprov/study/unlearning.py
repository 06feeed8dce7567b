"""The `unlearning` section."""

from capprov.study.base import Settings


class UnlearningSettings(Settings):
    pass
