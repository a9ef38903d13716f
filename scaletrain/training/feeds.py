"""Turns the task's sets into feeds, once the ranks agree on them."""

from collections.abc import Mapping
from typing import Any

from scaletrain.cluster.world import World
from scaletrain.config.schema import Config
from scaletrain.data.feed import Feed, IndexedFeed, Loading
from scaletrain.data.sets import checked_sets, is_stream
from scaletrain.data.streams import StreamFeed
from scaletrain.task import Data, Task
from scaletrain.training.agreement import require_same


def build_feeds(
    task: Task, config: Config, world: World, first_seed: int, micro_batch_size: int, workers: int
) -> dict[str, Feed]:
    sets = checked_sets(task.data(), config, first_seed)
    sizes = {name: None if is_stream(data.dataset) else len(data.dataset) for name, data in sets.items()}
    facts = {f"the size of the set {name!r}": size for name, size in sizes.items()}
    require_same(facts, world, "Every rank needs the whole dataset; scaletrain deals it out.")
    arguments = {f"the arguments of the set {name!r}": _arguments(data) for name, data in sets.items()}
    require_same(arguments, world, "Give st.Data the same ones on every rank.")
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
        all(world.gather(workers > 0)),  # the default depends on each rank's cores
    )
    return {name: (IndexedFeed if sizes[name] else StreamFeed)(name, data, loading) for name, data in sets.items()}


def feeds_state(feeds: Mapping[str, Feed]) -> dict[str, Any]:
    """What a checkpoint keeps of the sets, beside the position. Every rank calls this, and rank 0's is stored."""
    return {"skipped": {name: sorted(feed.skips.indices) for name, feed in feeds.items()}}


def load_feeds_state(feeds: Mapping[str, Feed], state: Mapping[str, Any]) -> None:
    """Every rank calls this in a resume. `state` is empty for a checkpoint of an earlier release."""
    for name, feed in feeds.items():
        feed.skips.indices = set(state.get("skipped", {}).get(name, ()))


def _arguments(data: Data) -> dict[str, bool | None]:
    """Those that decide which examples a rank takes, or which collectives it joins."""
    chosen = {"shuffle": bool(data.shuffle), "drop_last": bool(data.drop_last), "length": data.length is not None}
    return chosen | {"per_rank": data.per_rank}
