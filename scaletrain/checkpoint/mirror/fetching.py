"""Chooses among a mirror's checkpoints the ones that are this run's, and brings them into its folder."""

import json
from pathlib import Path
from typing import NamedTuple

from scaletrain.checkpoint.disk import keep_copy
from scaletrain.checkpoint.folder.identity import Identity
from scaletrain.checkpoint.folder.layout import BEST, CONFIG, is_resolved_config
from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.folder.store import Store
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.mirror.remote import RemoteFolder, checkpoint_path
from scaletrain.checkpoint.mirror.uploading import OTHER_RUNS
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.config.folders import METRICS, STARTS


class Offer(NamedTuple):
    """A finished copy, and the folder of the mirror that holds it."""

    place: RemoteFolder
    saved: Saved


def places(mirror: RemoteFolder) -> list[RemoteFolder]:
    """The folders that may hold a run: the mirror's own, and those under other-runs/."""
    others = [mirror.subfolder(f"{OTHER_RUNS}/{name}") for name in mirror.names(OTHER_RUNS)]
    return [mirror, *others]


def list_offers(mirror: RemoteFolder, lowest: int) -> list[Offer]:
    """The copies from step `lowest` on. Each folder's newest is among them, since a rewind may have lowered it."""
    offers = []
    for place in places(mirror):
        found: list[Offer] = []
        for step in place.steps():
            if found and step < lowest:
                break
            saved = place.saved(step)
            if saved:
                found.append(Offer(place, saved))
        offers += found
    return offers


def successors(offers: list[Offer], local: Saved, superseded: list[Saved], identity: Identity) -> list[Offer]:
    """What the run has saved on other nodes since `local`, latest first, except what it went back from here."""
    found = []
    for offer in offers:
        left = any(old == offer.saved or old.follows(offer.saved) for old in superseded)
        if not left and identity.can_catch_up(local, offer.saved):
            found.append(offer)
    return _latest_first(found)


def latest_saves(offers: list[Offer]) -> list[Saved]:
    """Where each of the mirror's lines ends."""
    ends: list[Saved] = []
    for _, saved in _latest_first(offers):
        # Without a recorded descent, a save from another folder may be a copy's, and ends nothing here.
        later = [end for end in ends if end.origin or end.lineage.start == saved.lineage.start]
        if not any(end == saved or end.follows(saved) for end in later):
            ends.append(saved)
    return ends


def own_line(offers: list[Offer], identity: Identity) -> list[Offer]:
    """What a folder without checkpoints may go on from, best first."""

    def likeness(saved: Saved) -> tuple[bool, bool, int, str]:
        same_training = not identity.differences(saved)
        step = 0
        if same_training:
            step = saved.step
        return identity.wrote_here(saved), same_training, step, saved.saved_at

    ends = [saved for saved in latest_saves(offers) if not identity.objections(saved)]
    if not ends:
        return []
    end = max(ends, key=likeness)
    earlier = [offer for offer in offers if offer.saved.run_id == end.run_id and end.descends_from(offer.saved)]
    return successors(offers, end, [], identity) + _latest_first(earlier)


def download(offer: Offer, store: Store) -> Path:
    """Fetch a checkpoint into a temporary folder of `store`, and check every byte."""
    place, saved = offer
    partial = store.begin(saved.step)
    try:
        for name in (*saved.files, MANIFEST):
            place.fetch(f"{checkpoint_path(saved.step)}/{name}", partial / name)
        Checkpoint(partial).verify()
    except Exception:
        store.remove(partial)
        raise
    return partial


def fetch_history(offer: Offer, offers: list[Offer], store: Store) -> None:
    """Fetch the metrics and other records that go with a checkpoint."""
    if _records_are_of_another_run(offer, offers):
        return
    for name in (METRICS, STARTS, BEST):
        if not offer.place.has(name):
            continue
        if not store.checkpoints():
            keep_copy(store.run / name, f"superseded-{name}")
        offer.place.fetch(name, store.run / name)


def _records_are_of_another_run(offer: Offer, offers: list[Offer]) -> bool:
    """An earlier release let runs share a folder of the mirror, and its records are of one of them."""
    place, saved = offer
    shared = any(other.place is place and other.saved.lineage.start != saved.lineage.start for other in offers)
    if not shared or saved.origin:
        return False
    config = place.read(CONFIG) or b""
    if not is_resolved_config(config):
        return False
    return json.loads(config).get("output_dir") != saved.config.get("output_dir")


def _latest_first(offers: list[Offer]) -> list[Offer]:
    return sorted(offers, key=lambda offer: offer.saved.order, reverse=True)
