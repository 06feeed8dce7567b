"""What the stages that give documents to a model share."""

from functools import cache

from capprov.corpus.rendering import Renderer
from capprov.graph import STUDY, Input, Inputs, Recipe, Setting, stands_for
from capprov.models.loading import load_tokenizer
from capprov.stages.corpus.dedup import DedupManifest
from capprov.stages.models import ModelPins, pinned_model


class Rendering(Inputs):
    """What decides the text and tokens of chats and of records of token ids. Plain texts depend on no model."""

    scanned = Input(DedupManifest)
    pins = Input(ModelPins, optional=True)
    loss = Setting(STUDY.corpus.loss)

    @stands_for(scanned, pins, loss)
    def _model(self) -> Recipe:
        needed = self.pins.on and self.scanned.output.facts.get("chats_and_token_records")
        return {"rendered_by": pinned_model(self.pins, "documents"), "loss": self.loss} if needed else {}

    def renderer(self) -> Renderer:
        tokenizer = cache(lambda: load_tokenizer(pinned_model(self.pins, "documents")))
        return Renderer(tokenizer, self.loss == "replies", has_model=self.pins.on)
