"""Brings all ranks to the same intact checkpoint."""

import logging
from functools import partial
from pathlib import Path

from scaletrain.checkpoint.folder.store import Store, step_of
from scaletrain.checkpoint.manifest import Manifest
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.loading import differences, to_json
from scaletrain.errors import ScaletrainError
from scaletrain.trainer.folder.starting_point import StartingPoint, nothing_intact
from scaletrain.trainer.run import Run
from scaletrain.trainer.state import adopt, check_fit, read_tensors

log = logging.getLogger("scaletrain")


def resume(run: Run, point: StartingPoint, store: Store, mirror: Mirror | None) -> tuple[Checkpoint, list[Path]]:
    """Load the first intact candidate. Returns it, and the damaged ones that came before it."""
    world = run.world
    mirrored = bool(run.config.checkpoint.mirror) and point.in_folder  # only rank 0 has the mirror itself
    damaged: dict[Path, str] = {}
    checkpoint = None
    for path in point.candidates:
        checkpoint = _load(run, path, damaged)
        if checkpoint is None and mirrored and world.on_main(partial(_repair, path, store, mirror)):
            del damaged[path]
            checkpoint = _load(run, path, damaged)
        if checkpoint:
            break
    if checkpoint is None and mirrored and not point.named:
        fetched = world.on_main(lambda: mirror.restore(store) if mirror else None)
        checkpoint = _load(run, fetched, {}) if fetched else None
    if checkpoint is None:
        raise nothing_intact("; ".join(f"{path} is damaged: {cause}" for path, cause in damaged.items()))
    layout, position = checkpoint.manifest.layout, run.position
    log.info(
        "Resumed from %s (%s on %d rank(s)) at step %d, epoch %d, example %d.",
        *(checkpoint.path, layout.backend, layout.ranks, run.step, position.epoch + 1, position.offset),
    )
    now = to_json(run.config)
    defaults = {key: value for key, value in now.items() if key not in run.config.model_fields_set}
    for change in differences(defaults | checkpoint.manifest.config, now):  # an earlier release had fewer keys
        log.info("  changed since the save: %s", change)
    return checkpoint, list(damaged)


def _load(run: Run, path: Path, damaged: dict[Path, str]) -> Checkpoint | None:
    """Damage shows as each rank reads its own ranges, so an intact checkpoint is read once and no more."""
    fresh = [(engine.state, dict(engine.state)) for engine in run.backend.engines.values()]
    fault = None
    try:
        checkpoint = Checkpoint(path)
        check_fit(run, checkpoint)
        checkpoint.check_files(run.world.rank, run.world.size)
        state = read_tensors(run, checkpoint)
    except ScaletrainError as error:
        fault = error
    faults = [fault for fault in run.world.all_gather(fault) if fault]
    if not faults:
        adopt(run, checkpoint.manifest, state)
        return checkpoint
    for fault in faults:
        if not isinstance(fault, DamagedError):
            raise fault
    log.warning("The checkpoint %s is damaged: %s.", path, faults[0])
    damaged[path] = str(faults[0])
    for optimizer_state, untouched in fresh:
        optimizer_state.clear()
        optimizer_state.update(untouched)
    return None


def _repair(path: Path, store: Store, mirror: Mirror | None) -> bool:
    step = step_of(path.name)
    return mirror is not None and step is not None and mirror.repair(store, step)


def newest_manifest(checkpoints: list[Path]) -> Manifest | None:
    for path in checkpoints:
        try:
            return Checkpoint(path).manifest
        except DamagedError:
            continue
    return None
