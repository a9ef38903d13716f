"""Decides, on rank 0, which run a folder holds and which checkpoints it may go on from."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

from scaletrain.checkpoint.disk import require_mounted
from scaletrain.checkpoint.folder.identity import Identity
from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.folder.store import Store, find_checkpoints, read_saved
from scaletrain.checkpoint.imported.trainers import find_source, refuse_near_miss
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.config.folders import METRICS
from scaletrain.errors import UsageError
from scaletrain.launch.sweeps import trial_of, wandb_trial
from scaletrain.run_folder.spike_file import has_rolled_back_under

log = logging.getLogger("scaletrain")


@dataclass(frozen=True)
class StartingPoint:
    """Where a run resumes from. It is the same on every rank, so that none decides by what it sees of the disk."""

    candidates: list[Path] = field(default_factory=list)  # best first; none for a fresh start
    first_seed: int | None = None
    run_id: str | None = None  # None where a new run begins: afresh, in a copied folder, or from another run
    in_folder: bool = True  # whether the candidates lie in the run's own folder
    named: bool = False  # whether resume_from chose them
    fetched: bool = False
    foreign: Path | None = None  # another trainer's checkpoint, which a new run imports


def find_starting_point(identity: Identity, store: Store, mirror: Mirror | None) -> StartingPoint:
    """Bring the folder up to date from the mirror, and choose between its own checkpoints and resume_from."""
    require_mounted(store.folder)
    store.clear_leftovers()
    newest = store.newest()
    copied = newest is not None and identity.is_copy(store, newest)
    fetched = None
    if newest and newest.folder != identity.folder:
        _warn_of_a_stranger(newest, identity, store)
    if newest and copied:
        log.info("%s is a copy of the run in %s, and goes on as a run of its own.", store.run, newest.folder)
    elif newest and mirror:  # the folder may be a node's own disk, left from before the run went on elsewhere
        fetched = mirror.catch_up(store, newest)
    elif mirror and not (store.checkpoints() and identity.config["resume_from"]):
        fetched = mirror.restore(store)
        restored = store.newest()
        if fetched and restored and identity.branches_from(restored):
            copied = True
            log.warning(
                "%s starts from the mirror's copy of the run in %s, and goes on as a run of its own.",
                store.run,
                restored.folder,
            )
    point = _choose_checkpoints(identity, store, copied, fetched=fetched is not None)
    _refuse_another_trial(point, store)
    return point


def _refuse_another_trial(point: StartingPoint, store: Store) -> None:
    """A sweep's trial that resumed another would be judged by training that its own values had no part in."""
    trial = wandb_trial()
    if not trial or trial_of(point.run_id or "") == trial:
        return
    if point.fetched:
        raise UsageError(
            f"checkpoint.mirror holds another run, which the sweep's trial {trial} would go on from. "
            "Give each trial a mirror of its own."
        )
    if point.run_id:
        raise UsageError(
            f"{store.run} holds another run, which the sweep's trial {trial} would resume. "
            'Give each trial an output_dir of its own, such as f"runs/{run.id}".'
        )


def _choose_checkpoints(identity: Identity, store: Store, copied: bool, fetched: bool) -> StartingPoint:
    """`copied` says that the folder's checkpoints are another run's, so that a new run begins from them."""
    newest = store.newest()
    resume_from = identity.config["resume_from"]
    named = resume_from is not None
    if named and newest and _has_gone_on_from(resume_from, newest, store, copied):
        log.info("This run has already gone on from resume_from, so it continues from its own checkpoints.")
        named = False
        if identity.config["resume_mapping"] != newest.config.get("resume_mapping", identity.config["resume_mapping"]):
            log.warning("The new resume_mapping has no effect on them. To import again, choose a new output_dir.")
    if named:
        foreign = _foreign_checkpoint(Path(resume_from).expanduser(), store)
        if foreign:
            return StartingPoint(in_folder=False, named=True, foreign=foreign)
        candidates = _named_checkpoints(Path(resume_from).expanduser(), store)
    else:
        candidates = _own_checkpoints(store)
    if not candidates:
        return StartingPoint()
    run_id = None
    if newest and not copied:
        run_id = newest.run_id
    return StartingPoint(
        candidates=candidates,
        first_seed=_first_seed(candidates, identity),
        run_id=run_id,
        in_folder=candidates[0].parent == store.folder,
        named=named,
        fetched=fetched,
    )


def _first_seed(candidates: list[Path], identity: Identity) -> int | None:
    """The seed that the run began with, by the first intact manifest. Without one, the config's."""
    for candidate in candidates:
        saved = read_saved(candidate)
        if saved:
            return saved.first_seed
    return identity.config["seed"]


def canonical_path(resume_from: str) -> Path:
    """One spelling for all that name the same checkpoint or run. A checkpoint that is a link keeps its own name."""
    path = Path(os.path.abspath(os.path.expanduser(resume_from)))
    if path.name in (MANIFEST, "checkpoints"):
        path = path.parent
    if path.parent.name == "checkpoints":
        return path.parent.resolve() / path.name
    return path.resolve()


def nothing_intact(cause: str) -> UsageError:
    return UsageError(f"No intact checkpoint to resume from: {cause}. To start afresh, choose another output_dir.")


def _warn_of_a_stranger(newest: Saved, identity: Identity, store: Store) -> None:
    """Another run's checkpoint, put into this folder, takes the place of its own if its step is higher."""
    for saved in store.all_saved():
        if saved.folder == identity.folder and saved.run_id != newest.run_id and not newest.descends_from(saved):
            log.warning(
                "%s is of the run in %s, and not of the one that saved step %d here. To go on with that, stop and "
                "move it away.",
                store.path(newest.step),
                newest.folder,
                saved.step,
            )
            return


def _has_gone_on_from(resume_from: str, newest: Saved, store: Store, copied: bool) -> bool:
    """A requeued job repeats its command, resume_from included, and must not lose what it has done since."""
    if not copied and has_rolled_back_under(resume_from, store.run, newest.step):
        return True
    earlier = newest.config.get("resume_from")
    if earlier is None:
        return False
    if Path(earlier) == Path(resume_from):
        return True
    asked_now = canonical_path(resume_from)
    if newest.origin and newest.origin.resume_from:  # the config's may be relative to another folder
        earlier = newest.origin.resume_from
    asked_then = canonical_path(earlier)
    if not copied and asked_then.is_relative_to(newest.folder):  # it has moved with the run
        moved = store.run / asked_then.relative_to(newest.folder)
        asked_then = canonical_path(str(moved))
    return asked_now == asked_then


def _own_checkpoints(store: Store) -> list[Path]:
    checkpoints = store.checkpoints()
    if checkpoints:
        return checkpoints
    if store.damaged():
        raise nothing_intact(f"{store.folder} holds only checkpoints that were set aside as damaged")
    metrics = store.run / METRICS
    if metrics.exists() and metrics.stat().st_size:
        hint = ""
        if store.folder.is_symlink():
            hint = " If its storage isn't mounted, stop the run and mount it."
        log.warning("%s has metrics, but %s is empty, so the run starts from step 0.%s", store.run, store.folder, hint)
    return []


def _foreign_checkpoint(named: Path, store: Store) -> Path | None:
    foreign = find_source(named)
    if foreign:
        _require_no_checkpoints(named, store)
    else:
        refuse_near_miss(named)
    return foreign


def _named_checkpoints(named: Path, store: Store) -> list[Path]:
    candidates = find_checkpoints(named)
    first = canonical_path(str(candidates[0]))
    if first.parent == store.folder.resolve():
        if len(candidates) > 1:
            return store.checkpoints()
        return [store.folder / first.name]
    _require_no_checkpoints(named, store)
    return candidates


def _require_no_checkpoints(named: Path, store: Store) -> None:
    if store.checkpoints():
        raise UsageError(
            f"resume_from names {named}, but {store.folder} holds the checkpoints of another run. "
            "Choose a new output_dir, or remove resume_from to continue that run."
        )
