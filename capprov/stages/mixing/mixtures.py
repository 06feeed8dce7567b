"""The stage for the mixtures that a study names."""

from pathlib import Path
from typing import Any

from capprov.graph import STUDY, Facts, Inputs, Setting, Stage, Uses
from capprov.messages import CapprovError, tracked
from capprov.schemas import Row
from capprov.schemas.requests import MIXTURES
from capprov.stages.mixing.by_maps import MapMixer
from capprov.stages.mixing.by_words import WordMixer
from capprov.study import Study


class _Mixers(Inputs):
    """Each is named by its value of `training`. Mixtures for new models alone wait for no gradient."""

    new = Uses(WordMixer)

    @classmethod
    def chosen_by(cls, study: Study) -> Any:
        return _BothMixers if any(one.training == "continued" for one in study.mixtures.values()) else _Mixers


class _BothMixers(_Mixers):
    continued = Uses(MapMixer)


class Mixtures(Stage):
    """Data mixtures to train on.

    One row for each of the study's mixtures and each region: its share of a token budget.
    """

    name = "mixtures"
    version = 2
    tables = MIXTURES
    only_if = STUDY.mixtures

    mixers = Uses(_Mixers)
    mixtures = Setting(STUDY.mixtures)

    def build(self, out: Path) -> Facts:
        tables: dict[str, list[Row]] = {table: [] for table in self.tables}
        for name in tracked("Mixing", self.mixtures, "mixtures"):
            settings = self.mixtures[name]
            try:
                made = getattr(self.mixers, str(settings.training)).mixture(settings)
            except CapprovError as error:
                raise CapprovError(f"mixtures.{name}: {error}") from None
            parts = made.weights, made.effects, [{"note": note} for note in made.notes]
            for rows, own in zip(tables.values(), parts, strict=True):
                rows += [{"mixture": name, **row} for row in own]
        self.write_tables(out, **tables)
        return {"mixtures": len(self.mixtures)}
