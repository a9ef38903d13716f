"""Brings all ranks to the same intact checkpoint."""

import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from scaletrain.backends import Engine
from scaletrain.checkpoint.folder.layout import step_of
from scaletrain.checkpoint.folder.store import Store
from scaletrain.checkpoint.manifest import Manifest
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.loading import differences, to_json
from scaletrain.config.schema import Config
from scaletrain.config.sections.parallel import ParallelConfig
from scaletrain.distributed.world import World
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.run_folder.manifest_fields import States
from scaletrain.run_folder.snapshots import Snapshots
from scaletrain.run_folder.starting_point import StartingPoint, nothing_intact

log = logging.getLogger("scaletrain")


class Resume:
    """Tries the checkpoints that a run may go on from, best first.

    Attributes:
        damaged: Those that it had to pass over, each with the cause.
    """

    def __init__(self, config: Config, snapshots: Snapshots, engines: Iterable[Engine], world: World) -> None:
        self.damaged: dict[Path, str] = {}
        self._config = config
        self._snapshots = snapshots
        self._engines = list(engines)
        self._world = world

    def load_first_intact(self, point: StartingPoint, store: Store, mirror: Mirror | None) -> Checkpoint:
        """Only rank 0 has a `mirror`."""
        mirrored = bool(self._config.checkpoint.mirror) and point.in_folder
        checkpoint = None
        for path in point.candidates:
            checkpoint = self._load(path, self.damaged)
            if checkpoint is None and mirrored and self._world.on_main(partial(_repair, path, store, mirror)):
                del self.damaged[path]
                checkpoint = self._load(path, self.damaged)
            if checkpoint:
                break
        if checkpoint is None and mirrored and not point.named:
            fetched = self._world.on_main(partial(_restore, store, mirror))
            if fetched:
                checkpoint = self._load(fetched, {})
        if checkpoint is None:
            raise nothing_intact("; ".join(f"{path} is damaged: {cause}" for path, cause in self.damaged.items()))
        _announce(checkpoint, self._config)
        return checkpoint

    def _load(self, path: Path, damaged: dict[Path, str]) -> Checkpoint | None:
        """Damage shows as each rank reads its own ranges, so an intact checkpoint is read once and no more."""
        fresh = [(engine.state, dict(engine.state)) for engine in self._engines]
        own_fault = None
        try:
            checkpoint = Checkpoint(path)
            states = self._read(checkpoint)
        except ScaletrainError as error:
            own_fault = error
        faults = [fault for fault in self._world.all_gather(own_fault) if fault]
        if not faults:
            self._snapshots.adopt(states)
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

    def _read(self, checkpoint: Checkpoint) -> States:
        states = self._snapshots.read(checkpoint)
        misfits = self._snapshots.misfits(checkpoint.manifest, states)
        if misfits:
            raise UsageError(
                f"Can't resume from {checkpoint.path}: {'; '.join(misfits)}. Undo the change, or start a new run in "
                "another output_dir, with `weights` pointing at this one to keep what it learned."
            )
        checkpoint.check_files(self._world.rank, self._world.size)
        self._snapshots.fill(checkpoint, states)
        return states


def _announce(checkpoint: Checkpoint, config: Config) -> None:
    manifest = checkpoint.manifest
    log.info(
        "Resumed from %s (%s) at step %d, epoch %d, example %d.",
        checkpoint.path,
        manifest.layout.in_words(),
        manifest.step,
        manifest.data.epoch + 1,
        manifest.data.offset,
    )
    now = to_json(config)
    defaults = {key: value for key, value in now.items() if key not in config.model_fields_set}
    defaults["parallel"] = ParallelConfig().model_dump()
    for change in differences(defaults | manifest.config, now):  # an earlier release had fewer keys
        log.info("  changed since the save: %s", change)


def _repair(path: Path, store: Store, mirror: Mirror | None) -> bool:
    step = step_of(path.name)
    return mirror is not None and step is not None and mirror.repair(store, step)


def _restore(store: Store, mirror: Mirror | None) -> Path | None:
    if mirror is None:
        return None
    return mirror.restore(store)


def newest_manifest(checkpoints: list[Path]) -> Manifest | None:
    """That of the first of `checkpoints` whose manifest is intact."""
    for path in checkpoints:
        try:
            return Checkpoint(path).manifest
        except DamagedError:
            continue
    return None
