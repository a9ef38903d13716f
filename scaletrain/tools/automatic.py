"""`st.train`: settles what the config leaves to "auto", and hands the rest to the loop."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from json import dumps
from pathlib import Path

from scaletrain.checkpoint.folder.store import Store
from scaletrain.config.environment import launched_ranks
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import Config
from scaletrain.distributed.device import capacity, release_memory
from scaletrain.distributed.world import World
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.reporting.console import console
from scaletrain.task import Task
from scaletrain.trainer import loop
from scaletrain.trainer.folder.resume import newest_manifest

_SAVE_SECONDS = 75.0  # that the other ranks get to finish a save, after one has run out of memory


def train(config: Source | Sequence[Source], task: Task | type[Task] | None = None) -> loop.Result:
    """Train to the end, resuming if `output_dir` holds a checkpoint. Every rank calls this.

    Args:
        config: A path, a dict or an `st.Config`, or a list of them to merge from left to right.
        task: A Task or its class, in place of the config's `task`.
    """
    config = load_config(config)
    if "auto" not in (config.backend.name, config.micro_batch_size):
        result = loop.train(config, task, partial(_advice, config, task))
        release_memory()
        return result

    from scaletrain.tools.batch_finder import find_batch_size
    from scaletrain.tools.planner import evened, noted, with_backend

    config = with_backend(config, task)
    if config.micro_batch_size != "auto":
        return train(config, task)
    size, reason = _earlier_size(config), "before the resume"
    if size is None:
        size, reason = find_batch_size(config, task)["micro_batch_size"], "the search found"
    while True:
        sized = noted(config, {"micro_batch_size": size}, reason)
        advice = partial(_advice, sized, task) if size == 1 else lambda _: "It goes on with a smaller micro-batch."
        outcome = run_in_subprocesses(partial(_train_once, sized, task, advice), None, False, _SAVE_SECONDS)
        if not outcome.fault or outcome.fault[0] != "memory" or size == 1:
            return outcome.result()
        smaller = evened(max(1, size // 2), -(-config.batch_size // launched_ranks()))
        size, reason = smaller, f"a micro-batch of {size} ran out of memory"


def _earlier_size(config: Config) -> int | None:
    """Dropout depends on the size, so a run keeps the one it has for as long as its memory needs are the same."""
    if not (manifest := newest_manifest(Store(Path(config.output_dir).expanduser()).checkpoints())):
        return None
    keys = ("precision", "activation_checkpointing", "batch_size")
    same = all(manifest.config.get(key) == getattr(config, key) for key in keys)
    layout = manifest.layout
    return (
        layout.micro_batch_size
        if same and (layout.backend, layout.ranks) == (config.backend.name, launched_ranks())
        else None
    )


def _advice(config: Config, task: Task | type[Task] | None, world: World) -> str:
    from scaletrain.tools.planner import USABLE, plan_here

    resume = "The same command then resumes from the last checkpoint."
    with suppress(Exception), console(speaks=False):  # there may be no memory left to plan in
        own = plan_here(config, task, world.size, None)[config.backend.name]
        peak = own["with_checkpointing" if config.activation_checkpointing else "without_checkpointing"]["peak_bytes"]
        budget = min(capacity(world.device, world.local_size), 0.7 * peak / USABLE)  # whatever it is, this was too much
        if choice := plan_here(config, task, world.size, budget)["recommended"]:
            return f"The planner advises {dumps(choice)}. {resume}"
    return (
        f"Try a smaller micro_batch_size, activation_checkpointing or another backend; see `scaletrain plan`. {resume}"
    )


def _train_once(
    config: Config, task: Task | type[Task] | None, advise: Callable[[World], str], note: Note
) -> loop.Result:
    return loop.train(config, task, advise)
