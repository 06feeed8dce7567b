"""The settings that decide which text and tokens of a document a model is given."""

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
    """Turns chats and records of token ids into the model's text and tokens. Plain texts need no model for that."""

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
    """How many tokens the model can read. It is cached, since loading a folder's configuration checks all its files."""
    return context_of(load_config(model))


class Reading(Inputs):
    """Chooses which stretch of a document is scored, and which of its tokens carry loss."""

    scanned = Input(DedupManifest)
    loss = Setting(STUDY.corpus.loss)
    window = Setting(STUDY.attribution.window)
    seed = Setting(STUDY.sample.seed)

    @stands_for(scanned, loss)
    def _mask(self) -> Recipe:
        """`corpus.loss` counts only for chats and token ids, since a plain text has loss on every token."""
        return {"loss": self.loss} if self.scanned.output.facts.get("chats_and_token_records") else {}

    @stands_for(seed)
    def _draw(self) -> Recipe:
        return {"window_seed": self.seed} if self.window == "random" else {}

    def reader(self, model: ModelPin, max_tokens: int) -> WindowReader:
        if max_tokens == BEHAVIOUR_TOKENS:
            max_tokens = min(max_tokens, _context(model) or max_tokens)
        return WindowReader(load_tokenizer(model), max_tokens, self._draw.get("window_seed"))
