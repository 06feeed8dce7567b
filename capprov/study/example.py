"""The `example` section."""

from pydantic import Field, NonNegativeInt, PositiveInt

from capprov.study.base import Settings


class ExampleSettings(Settings):
    seed: NonNegativeInt = 0
    """Draws the documents, the benchmark items and the model's first weights."""
    topics: int = Field(default=24, ge=4, le=24)
    """How many topics get documents, the four planted ones first. Fewer are quicker, but need more epochs to learn."""
    epochs: PositiveInt = 5
    """Passes over the corpus in training."""
