"""Decides, on rank 0, which run a folder holds and which checkpoints it may go on from."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

from scaletrain.checkpoint.disk import require_mounted
from scaletrain.checkpoint.folder.identity import Identity
from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.folder.store import METRICS, Store, find_checkpoints, read_saved
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.errors import UsageError

log = logging.getLogger("scaletrain")


@dataclass(frozen=True)
class StartingPoint:
    """The same on every rank, so that none decides by what it sees of the disk itself."""

    candidates: list[Path] = field(default_factory=list)  # best first; none for a fresh start
    first_seed: int | None = None
    run_id: str | None = None  # None where a new run begins: afresh, in a copied folder, or from another run
    in_folder: bool = True  # whether the candidates lie in the run's own folder
    named: bool = False  # whether resume_from chose them
    fetched: bool = False


def find_starting_point(identity: Identity, store: Store, mirror: Mirror | None) -> StartingPoint:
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
                *(store.run, restored.folder),
            )
    newest = store.newest()

    resume_from = identity.config["resume_from"]
    named = resume_from is not None
    if named and newest and _has_gone_on_from(resume_from, newest, store, copied):
        log.info("This run has already gone on from resume_from, so it continues from its own checkpoints.")
        named = False
    candidates = _named_checkpoints(Path(resume_from).expanduser(), store) if named else _own_checkpoints(store)
    if not candidates:
        return StartingPoint()
    in_folder = candidates[0].parent == store.folder
    first = next(filter(None, map(read_saved, candidates)), None)
    return StartingPoint(
        candidates=candidates,
        first_seed=first.first_seed if first else identity.config["seed"],
        run_id=newest.run_id if newest and not copied else None,
        in_folder=in_folder,
        named=named,
        fetched=fetched is not None,
    )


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
    earlier = newest.config.get("resume_from")
    if earlier is None:
        return False
    if Path(earlier) == Path(resume_from):
        return True
    now = canonical_path(resume_from)
    recorded = newest.origin.resume_from if newest.origin else None  # `earlier` may be relative to another folder
    then = canonical_path(recorded or earlier)
    if not copied and then.is_relative_to(newest.folder):  # it has moved with the run
        then = canonical_path(str(store.run / then.relative_to(newest.folder)))
    return now == then


def _own_checkpoints(store: Store) -> list[Path]:
    own = store.checkpoints()
    if own:
        return own
    if store.damaged():
        raise nothing_intact(f"{store.folder} holds only checkpoints that were set aside as damaged")
    metrics = store.run / METRICS
    if metrics.exists() and metrics.stat().st_size:
        hint = " If its storage isn't mounted, stop the run and mount it." if store.folder.is_symlink() else ""
        log.warning("%s has metrics, but %s is empty, so the run starts from step 0.%s", store.run, store.folder, hint)
    return []


def _named_checkpoints(named: Path, store: Store) -> list[Path]:
    candidates = find_checkpoints(named)
    first = canonical_path(str(candidates[0]))
    if first.parent == store.folder.resolve():
        return store.checkpoints() if len(candidates) > 1 else [store.folder / first.name]
    if store.checkpoints():
        raise UsageError(
            f"resume_from names {named}, but {store.folder} holds the checkpoints of another run. "
            "Choose a new output_dir, or remove resume_from to continue that run."
        )
    return candidates
