"""What a run has skipped and rolled back. Its checkpoints hold this, and so does spikes.json in its folder."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from scaletrain.errors import abridge

SPIKES = "spikes.json"


class Skip(BaseModel):
    """An update that was not made. Steps count from 1, as in the metrics."""

    step: int
    optimizer: str
    cause: str

    def action(self) -> str:
        return "skipped the update"


class Rollback(BaseModel):
    """A return to an earlier checkpoint."""

    step: int  # after which it was decided
    optimizer: str
    cause: str
    since: int  # the first step that is known to be bad
    passed_over: list[int]  # steps that make no update from then on
    to: int = 0  # the checkpoint's step
    resume_from: str | None = None  # of the start that made it

    def action(self) -> str:
        return f"went back to step {self.to}, and passed over {steps_in_words(self.passed_over)}"


class SpikeRecord(BaseModel):
    """The skips on the way to the present step, and all rollbacks."""

    skips: list[Skip] = []
    rollbacks: list[Rollback] = []

    @property
    def is_empty(self) -> bool:
        return not (self.skips or self.rollbacks)

    def passed_over(self) -> set[int]:
        return {step for rollback in self.rollbacks for step in rollback.passed_over}


def read_record(run: Path) -> SpikeRecord | None:
    """None if the run's folder has no such file, or one that no run wrote."""
    try:
        return SpikeRecord.model_validate_json((run / SPIKES).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def steps_in_words(steps: list[int]) -> str:
    """Such as "step 50" or "steps 45 to 54, 70". They come in order."""
    stretches: list[list[int]] = []
    for step in steps:
        if stretches and step == stretches[-1][-1] + 1:
            stretches[-1][1:] = [step]
        else:
            stretches.append([step])
    words = abridge([" to ".join(map(str, ends)) for ends in stretches], 10)
    if len(steps) == 1:
        return f"step {words}"
    return f"steps {words}"
