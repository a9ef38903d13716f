"""Settles, on rank 0, what a start descends from and what it must keep, and puts its folder on that line."""

import logging
from dataclasses import dataclass
from pathlib import Path

from scaletrain.checkpoint.folder.identity import Identity
from scaletrain.checkpoint.folder.layout import step_of
from scaletrain.checkpoint.folder.lineage import Lineage, Saved, continue_line
from scaletrain.checkpoint.folder.retention import Retention
from scaletrain.checkpoint.folder.store import Store
from scaletrain.checkpoint.manifest import Origin
from scaletrain.config.schema import Config
from scaletrain.run_folder.starting_point import canonical_path
from scaletrain.run_folder.task_identity import other_task

log = logging.getLogger("scaletrain")


def return_to(store: Store, resumed: Saved, path: Path, damaged: list[Path]) -> None:
    """Make `resumed` the folder's newest checkpoint, and all others its ancestors. Nothing is deleted."""
    for spoilt in damaged:
        if (step_of(spoilt.name) or 0) > resumed.step:
            log.warning("%s is set aside as %s.", spoilt, store.set_aside(spoilt, "damaged").name)
    off_the_line = []
    for step in store.steps():
        saved = None
        if step <= resumed.step:
            saved = store.saved(step)
        if saved and resumed.descends_from(saved):
            break
        if saved or step >= resumed.step:
            off_the_line.append(step)
    store.supersede(off_the_line)
    if path != store.path(resumed.step):  # it was set aside by a rewind, which this start undoes
        store.bring_back(path, resumed)


@dataclass(frozen=True)
class Descent:
    """Works out a start's place among the earlier starts of its run."""

    config: Config
    identity: Identity
    store: Store
    run_id: str
    task_name: str

    def settle(self, start: str, resumed: Saved | None, passed_over: list[Saved]) -> tuple[Origin, Retention]:
        """What this start writes into its manifests, and the rule by which it prunes."""
        lineage = Lineage(self.run_id, start)
        pinned: set[int] = set()
        if resumed:
            passed_over = [*passed_over, *self.store.superseded(), *self.store.saved_aside("damaged").values()]
            lineage = continue_line(self.run_id, start, self._parents(resumed), passed_over)
            pinned = self._pinned_steps(resumed, passed_over)
        origin = self._origin(lineage, pinned)
        named = Path(origin.resume_from or "")
        named_step = step_of(named.name)
        if named_step is not None and named.parent == self.store.folder.resolve():
            pinned.add(named_step)  # for as long as the config names it
        return origin, Retention(lineage, self.config.checkpoint, frozenset(pinned))

    def _origin(self, lineage: Lineage, pinned: set[int]) -> Origin:
        resume_from = None
        if self.config.resume_from:
            resume_from = str(canonical_path(self.config.resume_from))
        keep: int | None = 1
        if "keep" in self.config.checkpoint.model_fields_set:
            keep = self.config.checkpoint.keep
        return Origin(
            start=lineage.start,
            ancestors=lineage.ancestors,
            abandoned=lineage.abandoned,
            folder=str(self.identity.folder),
            inode=self.identity.folder.stat().st_ino,
            task=self.task_name,
            fingerprint=self.identity.fingerprint,
            resume_from=resume_from,
            keep=keep,
            pinned=sorted(pinned),
        )

    def _parents(self, resumed: Saved) -> list[Saved]:
        """A checkpoint that records no descent is taken to come from those beside it, unless they were copied here."""
        if resumed.origin:
            return [resumed]
        beside = [saved for saved in self.store.all_saved() if resumed.descends_from(saved)]
        return [resumed, *(saved for saved in beside if not self.identity.lives_elsewhere(saved))]

    def _pinned_steps(self, resumed: Saved, passed_over: list[Saved]) -> set[int]:
        """The best checkpoints by other metrics than today's, and the last ones of other tasks."""
        pinned = set(self.store.earlier_bests())
        for saved in (resumed, *passed_over):
            if saved.origin and saved.run_id == self.run_id:
                pinned.update(saved.origin.pinned)
        best = self.store.best()
        watched = self.config.checkpoint.best or self.config.early_stopping
        if best and not (watched and (watched.metric, watched.mode) == (best["metric"], best["mode"])):
            pinned.add(best["step"])
        earlier = other_task(resumed, self.task_name, self.config.task, self.identity.fingerprint)
        if earlier:
            pinned.add(resumed.step)
            log.warning(
                "Step %d was trained by the task %s, and this start has %s. It goes on from that checkpoint, which is "
                "never pruned.",
                resumed.step,
                earlier,
                self.task_name,
            )
        return {step for step in pinned if step <= resumed.step}
