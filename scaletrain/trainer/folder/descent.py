"""Settles, on rank 0, what a start descends from and what it must keep, and puts its folder on that line."""

import logging
from pathlib import Path

from scaletrain.checkpoint.folder.identity import Identity
from scaletrain.checkpoint.folder.lineage import Lineage, Saved, continue_line
from scaletrain.checkpoint.folder.retention import Retention
from scaletrain.checkpoint.folder.store import Store, step_of
from scaletrain.checkpoint.manifest import Origin
from scaletrain.trainer.folder.starting_point import canonical_path
from scaletrain.trainer.folder.task_identity import other_task, task_name
from scaletrain.trainer.run import Run

log = logging.getLogger("scaletrain")


def return_to(store: Store, resumed: Saved, path: Path, damaged: list[Path]) -> None:
    """Make `resumed` the folder's newest checkpoint, and all others its ancestors. Nothing is deleted."""
    for spoilt in damaged:
        if (step_of(spoilt.name) or 0) > resumed.step:
            log.warning("%s is set aside as %s.", spoilt, store.set_aside(spoilt, "damaged").name)
    off_the_line = []
    for step in store.steps():
        saved = store.saved(step) if step <= resumed.step else None
        if saved and resumed.descends_from(saved):
            break
        if saved or step >= resumed.step:
            off_the_line.append(step)
    store.supersede(off_the_line)
    if path != store.path(resumed.step):  # it was set aside by a rewind, which this start undoes
        store.bring_back(path, resumed)


def settle_descent(
    run: Run, identity: Identity, store: Store, resumed: Saved | None, passed_over: list[Saved]
) -> tuple[Origin, Retention]:
    """What this start writes into its manifests, and the rule by which it prunes."""
    config = run.config
    lineage = Lineage(run.id, run.world.token)
    pinned: set[int] = set()
    if resumed:
        passed_over = [*passed_over, *store.superseded(), *store.saved_aside("damaged").values()]
        lineage = continue_line(run.id, run.world.token, _parents(identity, store, resumed), passed_over)
        pinned = _pinned_steps(run, identity, store, resumed, passed_over)
    origin = Origin(
        start=lineage.start,
        ancestors=lineage.ancestors,
        abandoned=lineage.abandoned,
        folder=str(identity.folder),
        inode=identity.folder.stat().st_ino,
        task=task_name(run.task),
        fingerprint=identity.fingerprint,
        resume_from=str(canonical_path(config.resume_from)) if config.resume_from else None,
        keep=config.checkpoint.keep if "keep" in config.checkpoint.model_fields_set else 1,
        pinned=sorted(pinned),
    )
    named = Path(origin.resume_from or "")
    named_step = step_of(named.name)
    if named_step is not None and named.parent == store.folder.resolve():
        pinned.add(named_step)  # for as long as the config names it
    return origin, Retention(lineage, config.checkpoint, frozenset(pinned))


def _parents(identity: Identity, store: Store, resumed: Saved) -> list[Saved]:
    """A checkpoint that records no descent is taken to come from the ones beside it, unless those were copied here."""
    if resumed.origin:
        return [resumed]
    beside = [saved for saved in store.all_saved() if resumed.descends_from(saved)]
    return [resumed, *(saved for saved in beside if not identity.lives_elsewhere(saved))]


def _pinned_steps(run: Run, identity: Identity, store: Store, resumed: Saved, passed_over: list[Saved]) -> set[int]:
    """The best checkpoints by other metrics than today's, and the last ones of other tasks."""
    pinned = set(store.earlier_bests())
    for saved in (resumed, *passed_over):
        if saved.origin and saved.run_id == run.id:
            pinned.update(saved.origin.pinned)
    best = store.best()
    watched = run.monitors.records.get("best")
    if best and not (watched and (watched.metric, watched.mode) == (best["metric"], best["mode"])):
        pinned.add(best["step"])
    name = task_name(run.task)
    earlier = other_task(resumed, name, run.config.task, identity.fingerprint)
    if earlier:
        pinned.add(resumed.step)
        log.warning(
            "Step %d was trained by the task %s, and this start has %s. It goes on from that checkpoint, which is "
            "never pruned.",
            resumed.step,
            earlier,
            name,
        )
    return {step for step in pinned if step <= resumed.step}
