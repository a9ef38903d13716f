"""Copies a checkpoint into a mirror that other runs, and other people's files, may share."""

import json
import logging
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.disk import numbered
from scaletrain.checkpoint.folder.lineage import Lineage, Saved
from scaletrain.checkpoint.folder.retention import Retention
from scaletrain.checkpoint.folder.store import BEST, CONFIG, METRICS, STARTS, Store, is_resolved_config
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.mirror.remote import RemoteFolder, checkpoint_path

log = logging.getLogger("scaletrain")

OTHER_RUNS = "other-runs"
_OWNER = "scaletrain-run.json"


def upload(mirror: RemoteFolder, store: Store, checkpoint: Path, saved: Saved, retention: Retention) -> None:
    lineage = retention.lineage
    place = _claim_place(mirror, store, saved.step, lineage)
    _set_abandoned_aside(place, lineage)
    for name in (CONFIG, METRICS, STARTS):
        if (store.run / name).exists() and not (name == CONFIG and _has_foreign_config(place)):
            place.publish(store.run / name)
    there = place.saved(saved.step)
    files = place.names(checkpoint_path(saved.step))
    if there != saved or not set(saved.files) <= set(files):
        if MANIFEST in files:
            place.set_aside(saved.step, "damaged" if there in (None, saved) else "superseded")
        place.upload(checkpoint, saved)
    best = store.best()
    if best and place.saved(best["step"]):  # the mirror's best stays until the run's newer one has arrived
        place.write_json(BEST, best)
    if saved.lineage.start == lineage.start:  # a start that has saved nothing deletes nothing
        for old in retention.expendable(place.steps(), place.saved, [place.best_step(), saved.step]):
            place.delete(old)


def _claim_place(mirror: RemoteFolder, store: Store, step: int, lineage: Lineage) -> RemoteFolder:
    """The mirror's own folder or, if that is taken, one under other-runs/. Each holds one line of one run."""
    owner = {"run_id": lineage.run_id, "folder": str(store.run.resolve())}
    others = map(mirror.subfolder, numbered(f"{OTHER_RUNS}/{lineage.run_id}"))
    for place in chain([mirror], others):
        claimed = _owner(place)
        if not _is_free(place, claimed, owner, step, lineage):
            continue
        if claimed.get("run_id") == lineage.run_id:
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


def _is_free(place: RemoteFolder, claimed: dict[str, Any], owner: dict[str, str], step: int, lineage: Lineage) -> bool:
    newest = place.newest()
    if claimed and claimed.get("run_id") != lineage.run_id:
        # A run that was lost before its first copy had arrived starts afresh, under a new id.
        return newest is None and claimed.get("folder") == owner["folder"]
    if not claimed and newest is None:
        has_run_config = place.has(CONFIG) and not _has_foreign_config(place)
        return not has_run_config and not any(map(place.has, (METRICS, STARTS, BEST)))
    if not claimed and any(saved.run_id != lineage.run_id for saved in place.all_saved()):
        return False  # earlier releases let runs share a folder
    in_the_way = filter(None, [newest, place.saved(step, reread=True)])
    return all(lineage.owns(saved) or lineage.has_left(saved) for saved in in_the_way)


def _set_abandoned_aside(place: RemoteFolder, lineage: Lineage) -> None:
    """Repeat a rewind in the mirror. Nothing is deleted."""
    abandoned = []
    for saved in filter(None, map(place.saved, place.steps())):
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
    return bool(content) and not is_resolved_config(content or b"")
