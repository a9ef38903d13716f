"""Which checkpoints may be deleted. The run's folder and its mirror go by the same rule."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from scaletrain.checkpoint.folder.lineage import Lineage, Saved
from scaletrain.config.schema import CheckpointConfig


@dataclass(frozen=True)
class Retention:
    """A checkpoint may go if it is the run's own, and neither today's settings nor those of its save keep it."""

    lineage: Lineage
    settings: CheckpointConfig
    pinned: frozenset[int]  # steps that stay, whatever the settings

    def expendable(
        self, steps: Iterable[int], read: Callable[[int], Saved | None], spared: Collection[int | None]
    ) -> list[Saved]:
        """Those among `steps` that may go. `read` is slow, and is asked only where its answer matters."""
        keep = self.settings.keep
        if keep is None:
            return []
        steps = sorted(steps, reverse=True)
        spared = {*spared, *_fallbacks(steps, read)}
        found = []
        newer = 0
        newer_and_sound = 0  # saves amid skipped updates must not crowd out those from before the trouble
        for step in steps:
            protected = step in spared or step in self.pinned or self.settings.is_milestone(step)
            if protected and newer_and_sound >= keep:
                newer += 1
                newer_and_sound += 1
                continue
            saved = read(step)
            if saved is None or not self.lineage.includes(saved):
                continue
            if saved.skipping:
                successors = newer
            else:
                successors = newer_and_sound
            outdated = saved.keep is not None and successors >= max(keep, saved.keep)
            if outdated and self.lineage.owns(saved) and not protected and not saved.milestone:
                found.append(saved)
                continue
            newer += 1
            if not saved.skipping:
                newer_and_sound += 1
        return found


def _fallbacks(steps: list[int], read: Callable[[int], Saved | None]) -> list[int]:
    """The checkpoint that a rollback may need, and the one that will take its place. `steps` are newest first."""
    newest = next(filter(None, map(read, steps)), None)
    if newest is None or newest.origin is None or newest.origin.fallback_step is None:
        return []
    old_enough = [step for step in steps if step <= newest.origin.fallback_step]
    too_new = [step for step in steps if step > newest.origin.fallback_step]
    return old_enough[:1] + too_new[-1:]
