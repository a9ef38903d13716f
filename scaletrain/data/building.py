"""Turns the task's sets into feeds, once the ranks agree on them."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from scaletrain.config.schema import Config
from scaletrain.context.slices import require_sequences
from scaletrain.data.feed import Feed, IndexedFeed, Loading
from scaletrain.data.fingerprints.sample import Difference, compare, take_sample
from scaletrain.data.kinds import is_stream
from scaletrain.data.mixing.sampling import changed_sources, digest
from scaletrain.data.order import Position
from scaletrain.data.sets import checked_sets, gains_from_workers, mixture_behind, sources_of
from scaletrain.data.streams.feed import StreamFeed
from scaletrain.distributed.agreement import require_same
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, abridge
from scaletrain.task import Data, Task

log = logging.getLogger("scaletrain")

_SEED_IT = (
    "The usual cause is a random_split or a shuffle without a seed, or an unsorted list of files. Give it a seed, or "
    "move it into data(), which is seeded."
)
_VOUCH = "If they are the same examples after all, say so with st.Data(..., per_rank=False)."


def build_feeds(
    task: Task, config: Config, world: World, first_seed: int, micro_batch_size: int, workers: int
) -> dict[str, Feed]:
    """A feed for each set that the task's data() returns. Every rank calls this."""
    sets = checked_sets(_sets_of(task, world), config, first_seed)
    sizes = {name: _size(data) for name, data in sets.items()}
    _require_same_sets(sets, sizes, world)
    if world.mesh.context_size > 1:
        require_sequences(sets)

    all_have_workers = all(world.all_gather(workers > 0))  # the default depends on each rank's cores
    loading = Loading(
        world,
        config.seed,
        config.batch_size,
        micro_batch_size,
        workers,
        int(config.loader.workers != 0),  # not by the free cores, or the order could depend on the machine
        config.loader.prefetch_steps,
        config.micro_batch_tokens,
        config.loader.skip_limit,
        all_have_workers,
        first_seed,
        bool(config.micro_batch_size),
    )
    feeds: dict[str, Feed] = {}
    for name, data in sets.items():
        size = sizes[name]
        if size is None:
            feeds[name] = StreamFeed(name, data, loading)
            continue
        if config.loader.workers is None and not gains_from_workers(data, micro_batch_size):
            feeds[name] = IndexedFeed(name, data, replace(loading, workers=0))
        else:
            feeds[name] = IndexedFeed(name, data, loading)
        if data.per_rank is None:
            for source, dataset in _sampled_parts(data).items():
                feeds[name].samples[source] = take_sample(dataset)
                _require_same_examples(feeds[name], source, world)
    _warn_if_not_compared(feeds["train"], world)
    return feeds


def feeds_state(feeds: Mapping[str, Feed], position: Position) -> dict[str, Any]:
    """What a checkpoint keeps of the sets, beside the position. Every rank calls this, and rank 0's is stored."""
    state: dict[str, dict[str, Any]] = {}
    for name, feed in feeds.items():
        state[name] = {"size": feed.size, "sample": feed.samples.get("", {}), "skipped": sorted(feed.skips.indices)}
        if feed.sources:
            state[name]["samples"] = {
                source: {"size": len(_sampled_parts(feed.data)[source]), "sample": sample}
                for source, sample in feed.samples.items()
            }
        if feed.sampling:
            state[name]["sampling"] = feed.sampling.state(position)
    return state


def feeds_misfits(feeds: Mapping[str, Feed], state: Mapping[str, Any]) -> list[str]:
    """Why the training can't go on from `state`, if it can't."""
    return changed_sources(feeds["train"].sources, state.get("train", {}).get("sampling", {}))


def load_feeds_state(feeds: Mapping[str, Feed], state: Mapping[str, Any], position: Position) -> None:
    """Every rank calls this in a resume. `state` is empty for a checkpoint of an earlier release."""
    for name, feed in feeds.items():
        stored = state.get(name)
        if stored and stored["size"] == feed.size:
            feed.skips.indices = set(stored["skipped"])
            feed.loading.world.on_main(partial(_require_parts_as_saved, feed, stored))

    train = feeds["train"]
    sampled = state.get("train", {}).get("sampling", {})
    if feeds_misfits(feeds, state):  # only an evaluation gets this far
        return
    if train.sampling:
        train.sampling.resume(position, sampled)
    elif sampled:
        log.warning("The examples had weights at the save, and have none now. From here on they come in plain epochs.")


def _sampled_parts(data: Data) -> dict[str, Any]:
    """Each source of a mixture is compared by itself, or a small one would hardly show in the sample."""
    mixture = mixture_behind(data.dataset)
    if mixture is None:
        return {"": data.dataset}
    return mixture.sources


def _sets_of(task: Task, world: World) -> Any:
    """One rank may prepare data for hours. The others wait outside any collective, which would time out."""
    with world.heartbeat.preparing_data():
        sets = task.data()
        world.wait_for_all()
    return sets


def _size(data: Data) -> int | None:
    if is_stream(data.dataset):
        return None
    return len(data.dataset)


def _require_same_sets(sets: Mapping[str, Data], sizes: Mapping[str, int | None], world: World) -> None:
    facts = {f"the size of the set {name!r}": size for name, size in sizes.items()}
    require_same(facts, world, "Every rank needs the whole dataset; scaletrain deals it out.")
    arguments = {f"the arguments of the set {name!r}": _arguments(data) for name, data in sets.items()}
    require_same(arguments, world, "Give st.Data the same ones on every rank.")
    facts = {}
    for name, data in sets.items():
        facts |= _sampling_facts(name, data)
    require_same(facts, world, "Give every rank the same sources and weights, in the same order.")


def _sampling_facts(name: str, data: Data) -> dict[str, Any]:
    sources = sources_of(data.dataset)
    if sources:
        return {
            f"the sources of the set {name!r} and their sizes": list(zip(sources.names, sources.sizes, strict=True)),
            f"the weights of the set {name!r}": sources.shares,
            f"loss_by_source in the set {name!r}": sources.loss_by_source,
        }
    if data.weights is not None:
        return {f"the weights of the set {name!r}": f"the checksum {digest(data.weights)}"}
    return {}


def _warn_if_not_compared(train: Feed, world: World) -> None:
    if train.size and train.data.per_rank is None and not all(train.samples.values()) and world.size > 1:
        log.warning(
            "The examples of the set 'train' can't be compared between ranks. If every rank has the same ones in the "
            "same order, say so with st.Data(..., per_rank=False)."
        )


def _require_same_examples(feed: Feed, source: str, world: World) -> None:
    sample = feed.samples[source]
    size = len(_sampled_parts(feed.data)[source])
    differences = world.all_gather(compare(sample, world.on_main(lambda: sample), size))
    found = [(difference, rank) for rank, difference in enumerate(differences) if difference]
    if not found:
        return
    difference, rank = max(found, key=lambda pair: pair[0].other_examples)
    title = _title(feed, source)
    where = f"on rank {rank} than on rank 0"
    if difference.other_examples:
        raise UsageError(f"{_other_examples(title, difference, where)} {_SEED_IT} {_VOUCH}")
    log.warning("%s So the training depends on the number of ranks.", _other_fields(title, difference, where))


def _require_parts_as_saved(feed: Feed, stored: Mapping[str, Any]) -> None:
    stored_parts = stored.get("samples", {"": stored})
    for source, sample in feed.samples.items():
        size = len(_sampled_parts(feed.data)[source])
        part = stored_parts.get(source)
        if part and part["size"] == size:
            _require_examples_as_saved(feed, source, compare(sample, part["sample"], size))


def _require_examples_as_saved(feed: Feed, source: str, difference: Difference | None) -> None:
    if difference is None:
        return
    title = _title(feed, source)
    where = "now than when the checkpoint was saved"
    if not difference.other_examples:
        log.warning("%s", _other_fields(title, difference, where))
    elif feed.name == "train":
        raise UsageError(
            f"{_other_examples(title, difference, where)} {_SEED_IT} To train on other data, start a new run with "
            f"`weights` pointing at this one. {_VOUCH}"
        )
    else:
        log.warning("%s Its figures can't be compared with earlier ones.", _other_examples(title, difference, where))


def _title(feed: Feed, source: str) -> str:
    if source:
        return f"source {source!r} of the set {feed.name!r}"
    return f"set {feed.name!r}"


def _other_examples(title: str, difference: Difference, where: str) -> str:
    return (
        f"The {title} has different examples {where}: example {difference.index} and most others that were "
        f"compared differ in {abridge(difference.fields, 3)}."
    )


def _other_fields(title: str, difference: Difference, where: str) -> str:
    return f"The examples of the {title} have other values in {abridge(difference.fields, 3)} {where}."


def _arguments(data: Data) -> dict[str, bool | None]:
    """Those that decide which examples a rank takes, or which collectives it joins."""
    return {
        "shuffle": bool(data.shuffle),
        "drop_last": bool(data.drop_last),
        "length": data.length is not None,
        "per_rank": data.per_rank,
        "pack": bool(data.pack),
    }
