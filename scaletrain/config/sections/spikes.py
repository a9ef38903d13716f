"""The keys of the `spikes` section."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from scaletrain.config.sections.base import Amount, Positive, Section


def spell_out_switch(value: Any) -> Any:
    """Turn `"spikes": true` or `false` into the two keys that it stands for."""
    if isinstance(value, bool):
        return {"skip": value, "rollback": value}
    return value


class SpikesConfig(Section):
    """The `spikes` section: what a run does by itself when its loss jumps."""

    skip: bool = False
    """Skip an update whose loss or gradient norm is [far above](spikes.md#what-counts-as-a-spike) its recent values."""
    rollback: bool = False
    """When the loss stays high or isn't finite, [go back](spikes.md#rolling-back) to the last good checkpoint, and
    pass over the batches that did it."""
    max_rollbacks: Positive = 5
    """In the whole run. The need for one more stops it."""
    patience: Positive = 5
    """A loss stays high if it is high in this many updates in a row. Otherwise, so many spikes are a new level."""
    window: Annotated[Positive, Field(ge=20, le=10_000)] = 100
    """How many updates count as recent."""
    deviations: Amount = 8.0
    """A spike is at least this many standard deviations above the recent level."""
    factor: Annotated[float, Field(ge=1)] = 2.0
    """A spike is also at least this many times that level."""

    @model_validator(mode="before")
    @classmethod
    def _both_or_neither(cls, value: Any) -> Any:
        return spell_out_switch(value)

    @property
    def is_on(self) -> bool:
        return self.skip or self.rollback
