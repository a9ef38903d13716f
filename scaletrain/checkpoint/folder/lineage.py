"""Which run a checkpoint belongs to, and which checkpoints it descends from.

Every start of a run has an id, and goes through each step at most once. A start and a step so name one checkpoint, and
a line of descent is a list of starts, each with the last of its steps that the line took over.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.manifest import Manifest, Origin, StoredOptimizer
from scaletrain.config.schema import CheckpointConfig


@dataclass(frozen=True)
class Lineage:
    """One start of a run, and what it knows of the earlier ones."""

    run_id: str
    start: str
    ancestors: dict[str, int] = field(default_factory=dict)
    abandoned: dict[str, int] = field(default_factory=dict)  # lines that a rewind or damage made the run leave

    def includes(self, saved: Saved) -> bool:
        """Whether `saved` lies on this line, which may have begun in another run."""
        start = saved.lineage.start
        return start == self.start or saved.step <= self.ancestors.get(start, -1)

    def owns(self, saved: Saved) -> bool:
        """Whether `saved` lies on this line, and was saved by this run."""
        return saved.run_id == self.run_id and self.includes(saved)

    def has_left(self, saved: Saved) -> bool:
        """Whether this run saved `saved`, and has since gone back to before it."""
        known = saved.step <= self.abandoned.get(saved.lineage.start, -1)
        return known and saved.run_id == self.run_id and not self.includes(saved)


@dataclass(frozen=True)
class Saved:
    """What a manifest says about its checkpoint's place in a run. It is small enough to keep for every checkpoint."""

    step: int
    saved_at: str
    lineage: Lineage
    origin: Origin | None  # None in checkpoints of releases that recorded no descent
    config: dict[str, Any]
    first_seed: int
    milestone: bool
    skipping: bool  # whether an optimizer's last update was skipped as non-finite
    files: tuple[str, ...]

    @classmethod
    def of(cls, manifest: Manifest) -> Saved:
        origin = manifest.origin
        if origin:
            lineage = Lineage(manifest.run_id, origin.start, origin.ancestors, origin.abandoned)
        else:  # all that a run saved in one folder counts as one start
            lineage = Lineage(manifest.run_id, f"{manifest.run_id}:{manifest.config.get('output_dir')}")
        skipping = any(_is_skipping(optimizer) for optimizer in manifest.optimizers.values())
        return cls(
            step=manifest.step,
            saved_at=manifest.saved_at,
            lineage=lineage,
            origin=origin,
            config=manifest.config,
            first_seed=manifest.first_seed,
            milestone=manifest.milestone,
            skipping=skipping,
            files=tuple(file.name for file in manifest.files),
        )

    @property
    def run_id(self) -> str:
        return self.lineage.run_id

    @property
    def folder(self) -> Path:
        """The run's folder at the time. If it has left a link behind, where that leads."""
        if self.origin:
            path = self.origin.folder
        else:
            path = str(self.config.get("output_dir"))
        return Path(os.path.realpath(os.path.expanduser(path)))

    @property
    def keep(self) -> int | None:
        """The `checkpoint.keep` that was asked for. The default asks for nothing, and counts as 1."""
        if self.origin:
            return self.origin.keep
        stored = self.config.get("checkpoint", {}).get("keep")
        if stored == CheckpointConfig().keep:
            return 1
        return stored

    @property
    def order(self) -> tuple[int, str]:
        """Sorts a checkpoint after those that it follows, even if the clocks of their nodes disagree."""
        return len(self.lineage.ancestors | self.lineage.abandoned), self.saved_at

    def descends_from(self, other: Saved) -> bool:
        """Whether training went through `other` on its way to this checkpoint. Each descends from itself."""
        if other.step > self.step:
            return False
        if self.origin:
            return self.lineage.includes(other)
        return not other.origin and other.run_id == self.run_id and other.saved_at <= self.saved_at

    def follows(self, other: Saved) -> bool:
        """Whether the same run saved this one later, either going on from `other` or going back from it."""
        if other == self or other.run_id != self.run_id:
            return False
        if self.descends_from(other) or self.lineage.has_left(other):
            return True
        return not self.origin and other.lineage.start == self.lineage.start and other.saved_at < self.saved_at


def reach(checkpoints: Iterable[Saved]) -> dict[str, int]:
    """The highest step of each start among `checkpoints` and their ancestors."""
    steps: dict[str, int] = {}
    for saved in checkpoints:
        _extend(steps, saved.lineage.ancestors)
        _extend(steps, {saved.lineage.start: saved.step})
    return steps


def continue_line(run_id: str, start: str, parents: list[Saved], passed_over: list[Saved]) -> Lineage:
    """The lineage of a start that goes on from `parents`, although it has seen `passed_over`."""
    ancestors = reach(parents)
    of_this_run = [saved for saved in parents + passed_over if saved.run_id == run_id]
    known = reach(of_this_run)
    for saved in of_this_run:
        _extend(known, saved.lineage.abandoned)
    abandoned = {name: step for name, step in known.items() if step > ancestors.get(name, -1)}
    return Lineage(run_id, start, ancestors, abandoned)


def _is_skipping(optimizer: StoredOptimizer) -> bool:
    """Whether its last update was skipped, as non-finite or as an overflow of the loss scale."""
    if optimizer.skips_in_a_row:
        return True
    return optimizer.overflows > 0 and optimizer.updates_at_this_scale == 0


def _extend(steps: dict[str, int], more: dict[str, int]) -> None:
    for start, step in more.items():
        steps[start] = max(step, steps.get(start, step))
