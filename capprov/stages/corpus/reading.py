"""What decides the tokens that a model reads of a stored document, and which of them carry loss."""

from functools import cache

from capprov.graph import STUDY, Input, Inputs, Recipe, Setting, stands_for
from capprov.models.loading import context_of, load_config, load_tokenizer
from capprov.models.pins import ModelPin
from capprov.models.windows import WindowReader
from capprov.stages.corpus.dedup import DedupManifest
from capprov.study.attribution import BEHAVIOUR_TOKENS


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
