"""What the stages that give documents to a model share."""

from functools import cache

from capprov.corpus.rendering import Renderer
from capprov.graph import STUDY, Input, Inputs, Recipe, Setting, stands_for
from capprov.models.loading import context_of, load_config, load_tokenizer
from capprov.models.pins import ModelPin
from capprov.models.windows import WindowReader
from capprov.stages.corpus.dedup import DedupManifest
from capprov.stages.models import ModelPins, pinned_model
from capprov.study.attribution import BEHAVIOUR_TOKENS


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


@cache
def _context(model: ModelPin) -> int | None:
    """Loading a folder's configuration checks all of its files, so it is done once."""
    return context_of(load_config(model))


class Reading(Inputs):
    scanned = Input(DedupManifest)
    loss = Setting(STUDY.corpus.loss)
    window = Setting(STUDY.attribution.window)
    seed = Setting(STUDY.sample.seed)

    @stands_for(scanned, loss)
    def _mask(self) -> Recipe:
        """A plain text has loss on every token, whatever the key says."""
        return {"loss": self.loss} if self.scanned.output.facts.get("chats_and_token_records") else {}

    @stands_for(seed)
    def _draw(self) -> Recipe:
        return {"window_seed": self.seed} if self.window == "random" else {}

    def reader(self, model: ModelPin, max_tokens: int) -> WindowReader:
        if max_tokens == BEHAVIOUR_TOKENS:
            max_tokens = min(max_tokens, _context(model) or max_tokens)
        return WindowReader(load_tokenizer(model), max_tokens, self._draw.get("window_seed"))
