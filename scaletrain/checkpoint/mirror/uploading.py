"""Copies a checkpoint into a mirror that other runs, and other people's files, may share."""

import json
import logging
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.disk import numbered
from scaletrain.checkpoint.folder.layout import BEST, CONFIG, is_resolved_config
from scaletrain.checkpoint.folder.lineage import Lineage, Saved
from scaletrain.checkpoint.folder.retention import Retention
from scaletrain.checkpoint.folder.store import Store
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.mirror.remote import RemoteFolder, checkpoint_path
from scaletrain.config.folders import METRICS, STARTS

log = logging.getLogger("scaletrain")

OTHER_RUNS = "other-runs"
_OWNER = "scaletrain-run.json"


def upload(mirror: RemoteFolder, store: Store, checkpoint: Path, saved: Saved, retention: Retention) -> None:
    """Copy the run's records and `checkpoint` to the mirror, and only then prune the mirror's older copies."""
    lineage = retention.lineage
    place = _choose_place(mirror, store, saved.step, lineage)
    _set_abandoned_aside(place, lineage)
    _upload_records(place, store)
    _upload_unless_there(place, checkpoint, saved)
    best = store.best()
    if best and place.saved(best["step"]):  # the mirror's best stays until the run's newer one has arrived
        place.write_json(BEST, best)
    if saved.lineage.start == lineage.start:  # a start that has saved nothing deletes nothing
        steps = place.steps()
        spared = [place.best_step(), saved.step]
        for old in retention.expendable(steps, place.saved, spared):
            place.delete(old)


def _upload_records(place: RemoteFolder, store: Store) -> None:
    for name in (CONFIG, METRICS, STARTS):
        if not (store.run / name).exists():
            continue
        if name == CONFIG and _has_foreign_config(place):
            continue
        place.publish(store.run / name)


def _upload_unless_there(place: RemoteFolder, checkpoint: Path, saved: Saved) -> None:
    """Whatever else has that step's name in the mirror is set aside first."""
    mirrored = place.saved(saved.step)
    files = place.names(checkpoint_path(saved.step))
    if mirrored == saved and set(saved.files) <= set(files):
        return
    if MANIFEST in files:
        if mirrored is None or mirrored == saved:
            place.set_aside(saved.step, "damaged")
        else:
            place.set_aside(saved.step, "superseded")
    place.upload(checkpoint, saved)


def _choose_place(mirror: RemoteFolder, store: Store, step: int, lineage: Lineage) -> RemoteFolder:
    """The mirror's own folder or, if that is taken, one under other-runs/. Each holds one line of one run."""
    owner = {"run_id": lineage.run_id, "folder": str(store.run.resolve())}
    others = map(mirror.subfolder, numbered(f"{OTHER_RUNS}/{lineage.run_id}"))
    for place in chain([mirror], others):
        holder = _owner(place)
        if not _is_free(place, holder, owner, step, lineage):
            continue
        if holder.get("run_id") == lineage.run_id:
            return place
        place.write_json(_OWNER, owner)
        if _owner(place) != owner:  # a run that started at the same moment has won it
            continue
        if place is not mirror:
            log.warning(
                "The mirror holds the files of another run, so this run's copies go to its folder %s.",
                place.root.removeprefix(f"{mirror.root}/"),
            )
        elif _has_foreign_config(place):
            log.warning("The mirror holds a %s that no run wrote. It is left as it is.", CONFIG)
        return place
    raise AssertionError("the names never end")


def _is_free(place: RemoteFolder, holder: dict[str, Any], owner: dict[str, str], step: int, lineage: Lineage) -> bool:
    """Whether this run may write to `place`. `holder` is the owner that it records, and `owner` is this run."""
    newest = place.newest()
    if holder and holder.get("run_id") != lineage.run_id:
        # A run that was lost before its first copy had arrived starts afresh, under a new id.
        return newest is None and holder.get("folder") == owner["folder"]
    if not holder and newest is None:
        has_run_config = place.has(CONFIG) and not _has_foreign_config(place)
        return not has_run_config and not any(place.has(name) for name in (METRICS, STARTS, BEST))
    if not holder and any(saved.run_id != lineage.run_id for saved in place.all_saved()):
        return False  # earlier releases let runs share a folder
    in_the_way = [saved for saved in (newest, place.saved(step, reread=True)) if saved]
    return all(lineage.owns(saved) or lineage.has_left(saved) for saved in in_the_way)


def _set_abandoned_aside(place: RemoteFolder, lineage: Lineage) -> None:
    """Repeat a rewind in the mirror. Nothing is deleted."""
    abandoned = []
    for step in place.steps():
        saved = place.saved(step)
        if saved is None:
            continue
        if not lineage.has_left(saved):
            break
        abandoned.append(saved.step)
    if not abandoned:
        return
    place.set_file_aside(METRICS)
    if place.best_step() in abandoned:
        place.set_file_aside(BEST)
    for step in abandoned:
        place.set_aside(step, "superseded")


def _owner(place: RemoteFolder) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(place.read(_OWNER) or b"{}"))
    return {}


def _has_foreign_config(place: RemoteFolder) -> bool:
    content = place.read(CONFIG)
    if not content:
        return False
    return not is_resolved_config(content)
