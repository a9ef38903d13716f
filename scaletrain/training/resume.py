"""Decides where a run starts, and brings all ranks to the same intact checkpoint."""

import logging
from pathlib import Path

from scaletrain.checkpoint.manifest import Manifest
from scaletrain.checkpoint.mirror import Mirror
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.store import Store, find_checkpoints, step_of
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.loading import differences, to_json
from scaletrain.config.schema import Config
from scaletrain.errors import ScaletrainError, UsageError, explained
from scaletrain.training.run import Run
from scaletrain.training.state import adopt, check_fit, read_tensors

log = logging.getLogger("scaletrain")


def find_candidates(config: Config, store: Store, mirror: Mirror | None) -> list[Path]:
    """The checkpoints to try, best first, or none for a fresh start. Runs on rank 0."""
    with explained(f"read {store.folder}"):
        store.clear_leftovers()
        local = newest_manifest(store.checkpoints())
        # The folder may be a node's own disk, left from before the run went on elsewhere.
        if mirror and (not store.checkpoints() or (local and local.config.get("resume_from") == config.resume_from)):
            mirror.restore(store, local)
        own = store.checkpoints()
        if config.resume_from is None:
            if not own and store.damaged():
                raise _all_damaged(f"{store.folder} holds only checkpoints that were set aside as damaged")
            return own
        named = Path(config.resume_from).expanduser()
        if own_path := _within(store, named):
            store.spare(own_path)
        # A requeued job repeats its command, resume_from included, and must not lose what it has done since.
        if (newest := newest_manifest(own)) and newest.config.get("resume_from") == config.resume_from:
            log.info("This run has already gone on from resume_from, so it continues from its own checkpoints.")
            return own
        candidates = find_checkpoints(named)
        if own_path := _within(store, candidates[0]):
            return own if len(candidates) > 1 else [own_path]
        if own:
            raise UsageError(
                f"resume_from names {named}, but {store.folder} holds the checkpoints of another run. "
                "Choose a new output_dir, or remove resume_from to continue that run."
            )
        return candidates


def resume(run: Run, candidates: list[Path], store: Store, mirror: Mirror | None) -> Checkpoint:
    world = run.world
    damaged: dict[Path, str] = {}
    checkpoint = _first_intact(run, candidates, damaged)
    if checkpoint is None and run.config.checkpoint.mirror and not run.config.resume_from:
        fetched = world.on_main(lambda: mirror.restore(store) if mirror else None)
        checkpoint = _first_intact(run, [fetched] if fetched else [], {})
    if checkpoint is None:
        raise _all_damaged("; ".join(f"{path} is damaged: {cause}" for path, cause in damaged.items()))
    if _within(store, checkpoint.path):
        run.id = checkpoint.manifest.run_id
        world.on_main(lambda: _clear_the_way(store, checkpoint.path, damaged))
    layout, position = checkpoint.manifest.layout, run.position
    log.info(
        "Resumed from %s (%s on %d rank(s)) at step %d, epoch %d, example %d.",
        *(checkpoint.path, layout.backend, layout.ranks, run.step, position.epoch + 1, position.offset),
    )
    now = to_json(run.config)
    defaults = {key: value for key, value in now.items() if key not in run.config.model_fields_set}
    for change in differences(defaults | checkpoint.manifest.config, now):  # an earlier release had fewer keys
        log.info("  changed since the save: %s", change)
    return checkpoint


def _first_intact(run: Run, candidates: list[Path], damaged: dict[Path, str]) -> Checkpoint | None:
    """Damage shows as each rank reads its own ranges, so an intact checkpoint is read once and no more."""
    fresh = [(engine.state, dict(engine.state)) for engine in run.backend.engines.values()]
    for path in candidates:
        fault = None
        try:
            checkpoint = Checkpoint(path)
            check_fit(run, checkpoint)
            checkpoint.check_files(run.world.rank, run.world.size)
            state = read_tensors(run, checkpoint)
        except ScaletrainError as error:
            fault = error
        if not (faults := [fault for fault in run.world.gather(fault) if fault]):
            adopt(run, checkpoint.manifest, state)
            return checkpoint
        if other := next((fault for fault in faults if not isinstance(fault, DamagedError)), None):
            raise other
        log.warning("The checkpoint %s is damaged: %s.", path, faults[0])
        damaged[path] = str(faults[0])
        for optimizer_state, untouched in fresh:
            optimizer_state.clear()
            optimizer_state.update(untouched)
    return None


def _clear_the_way(store: Store, resumed: Path, damaged: dict[Path, str]) -> None:
    """Rename what would otherwise be taken for this run's newest checkpoint. Nothing is deleted."""
    with explained(f"write to {store.folder}"):
        for path in store.checkpoints():
            if (step_of(path.name) or 0) > (step_of(resumed.name) or 0):
                moved = store.set_aside(path, "damaged" if path in damaged else "superseded")
                log.warning("%s is set aside as %s.", path, moved.name)


def newest_manifest(checkpoints: list[Path]) -> Manifest | None:
    for path in checkpoints:
        try:
            return Checkpoint(path).manifest
        except DamagedError:
            continue
    return None


def _within(store: Store, path: Path) -> Path | None:
    inside = path.absolute().parent.resolve() == store.folder.resolve() and step_of(path.name) is not None
    return store.folder / path.name if inside else None


def _all_damaged(cause: str) -> UsageError:
    return UsageError(f"No intact checkpoint to resume from: {cause}. To start afresh, choose another output_dir.")
