"""`st.train`: starts the ranks if asked to, settles what is left to "auto", and hands the rest to the loop."""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from json import dumps
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.folder.store import Store
from scaletrain.config.environment import launched_ranks
from scaletrain.config.loading import Source, given_values, load_config
from scaletrain.config.schema import Config
from scaletrain.distributed.device import capacity, release_memory
from scaletrain.distributed.mesh import data_ranks
from scaletrain.distributed.world import World
from scaletrain.launch.spawn.launcher import SAVE_SECONDS, checked_nproc, spawn
from scaletrain.launch.spawn.settings import ProcessSettings
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.launch.sweeps import Caller, is_pruning
from scaletrain.reporting.console import console
from scaletrain.run_folder.resume import newest_manifest
from scaletrain.task import Task
from scaletrain.torch_internals import tree_leaves
from scaletrain.trainer.result import Result
from scaletrain.trainer.supervision import general_memory_advice
from scaletrain.trainer.trainer import train_task


def train(
    config: Source | Sequence[Source], task: Task | type[Task] | None = None, *, nproc: int | None = None
) -> Result:
    """Train to the end, resuming if `output_dir` holds a checkpoint. Under a launcher, every rank calls this.

    Args:
        config: A path, a dict or an `st.Config`, or a list of them to merge from left to right.
        task: A Task or its class, in place of the config's `task`.
        nproc: Start so many ranks on this machine, from a script or a notebook. They get copies of the task and the
            config, so the caller's objects don't change. With 1, as without it, this process trains.
    """
    if nproc is not None:
        nproc = checked_nproc(nproc)
    config = load_config(config, ranks=nproc)
    if nproc and nproc > 1:
        data_ranks(config.parallel, nproc)  # one quick failure, before any rank starts
        named = _named_in_main(config)
        caller = Caller(uses_wandb="wandb" in config.log.trackers)
        settings = ProcessSettings()
        return spawn(_train_as_rank, nproc, config=config, task=task, settings=settings, main=named, caller=caller)
    if "auto" in (config.backend.name, config.micro_batch_size):
        return _train_automatically(config, task)
    result = train_task(config, task, partial(_planners_advice, config, task))
    release_memory()
    return result


def _named_in_main(config: Config) -> dict[str, Any]:
    """What the config names by an import path such as "__main__:Watch". A rank's own __main__ is empty."""
    texts = [value for value in tree_leaves(given_values(config)) if isinstance(value, str)]
    names = re.findall(r"(?m)^__main__[:.](\w+)$", "\n".join(texts))
    defined = vars(sys.modules["__main__"])
    return {name: defined[name] for name in names if name in defined}


def _train_as_rank(
    config: Config, task: Task | type[Task] | None, settings: ProcessSettings, main: dict[str, Any], caller: Caller
) -> Result:
    settings.apply()
    caller.apply()
    vars(sys.modules["__main__"]).update(main)
    return train(config, task)


def _train_automatically(config: Config, task: Task | type[Task] | None) -> Result:
    """With an automatic micro-batch size, a run that runs out of memory goes on with half of it."""
    from scaletrain.tools.batch_finder import find_batch_size
    from scaletrain.tools.estimates import evened
    from scaletrain.tools.planner import noted, with_backend

    config = with_backend(config, task)
    if config.micro_batch_size != "auto":
        return train(config, task)
    size = _earlier_size(config)
    reason = "before the resume"
    if size is None:
        size = find_batch_size(config, task)["micro_batch_size"]
        reason = "the search found"
    while True:
        sized = noted(config, {"micro_batch_size": size}, reason)
        outcome = run_in_subprocesses(partial(_train_in_subprocess, sized, task), None, False, SAVE_SECONDS)
        if not outcome.fault or outcome.fault[0] != "memory" or size == 1:
            result = outcome.result()
            if is_pruning(result):
                raise result
            return result
        reason = f"a micro-batch of {size} ran out of memory"
        size = evened(max(1, size // 2), math.ceil(config.batch_size / data_ranks(config.parallel, launched_ranks())))


def _train_in_subprocess(config: Config, task: Task | type[Task] | None, note: Note) -> Result | Exception:
    """A trial's pruning is no fault, so its exception comes back as the value."""
    Caller(uses_wandb="wandb" in config.log.trackers).apply()
    try:
        if config.micro_batch_size == 1:
            return train_task(config, task, partial(_planners_advice, config, task))
        return train_task(config, task, lambda world: "It goes on with a smaller micro-batch.")
    except Exception as error:
        if is_pruning(error):
            return error
        raise


def _earlier_size(config: Config) -> int | None:
    """Dropout depends on the size, so a run keeps the one it has for as long as its memory needs are the same."""
    manifest = newest_manifest(Store(Path(config.output_dir).expanduser()).checkpoints())
    if not manifest:
        return None
    earlier = {"activation_offload": False} | manifest.config  # older checkpoints lack that key
    keys = ("precision", "activation_checkpointing", "activation_offload", "batch_size")
    same_config = all(earlier.get(key) == getattr(config, key) for key in keys)
    layout = manifest.layout
    same_axes = (layout.context, layout.tensor) == (config.parallel.context, config.parallel.tensor)
    if same_config and same_axes and (layout.backend, layout.ranks) == (config.backend.name, launched_ranks()):
        return layout.micro_batch_size
    return None


def _planners_advice(config: Config, task: Task | type[Task] | None, world: World) -> str:
    from scaletrain.tools.planner import USABLE, node_size_of, plan_here

    variant = "without_checkpointing"
    if config.activation_checkpointing:
        variant = "with_checkpointing"
    with suppress(Exception), console(speaks=False):  # there may be no memory left to plan in
        peak = plan_here(config, task, world.size, None)[config.backend.name][variant]["peak_bytes"]
        budget = min(capacity(world.device, world.local_size), 0.7 * peak / USABLE)  # whatever it is, this was too much
        report = plan_here(config, task, world.size, budget, node_size=node_size_of(world))
        if report["recommended"]:
            choice = dumps(report["recommended"])
            return f"The planner advises {choice}. The same command then resumes from the last checkpoint."
        if "note" in report:  # which names another layout, or what the task lacks for one
            return f"{report['note']} {general_memory_advice(world)}"
    return general_memory_advice(world)
