"""`st.evaluate`: an evaluation by itself."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from scaletrain.checkpoint.folder.store import Store, damage_report, open_newest
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.environment import launched_ranks
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import BackendConfig, Config
from scaletrain.config.sections.parallel import ParallelConfig
from scaletrain.distributed.device import release_memory
from scaletrain.errors import UsageError
from scaletrain.task import Task
from scaletrain.train_module import evaluation
from scaletrain.trainer.assembly import Assembly, assemble
from scaletrain.trainer.supervision import prepared_task, supervised

log = logging.getLogger("scaletrain")

_ONLY_FOR_TRAINING = ("optimizers", "position", "feeds")  # these need not fit, and their tensors aren't read


def evaluate(
    config: Source | Sequence[Source],
    task: Task | type[Task] | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Evaluate a checkpoint, and return its step and metrics. Only samples are written, so training may be running.

    Args:
        checkpoint: A checkpoint or a run. Default: the newest in `output_dir`, or else the config's `weights`.
    """
    metrics = _evaluate(_without_auto(load_config(config)), task, checkpoint)
    release_memory()
    return metrics


def _without_auto(config: Config) -> Config:
    """What "auto" would choose is a matter of training's memory."""
    chosen: dict[str, Any] = {}
    if config.backend.name == "auto":
        chosen["backend"] = BackendConfig()
    if config.micro_batch_size == "auto":
        chosen["micro_batch_size"] = 1
    return config.model_copy(update=chosen)


def _evaluate(
    config: Config, task: Task | type[Task] | None, checkpoint: str | os.PathLike[str] | None
) -> dict[str, float]:
    is_undivided = config.parallel.group_size > 1 and _is_alone()
    if is_undivided:
        config = config.model_copy(update={"parallel": ParallelConfig()})
    with supervised(config) as (world, _, cleanup):
        if is_undivided:
            log.info("One process evaluates without `parallel`. If that doesn't fit, start as many ranks as it takes.")
        path = world.on_main(lambda: _find_checkpoint(config, checkpoint))
        stored = None
        first_seed = None
        if path:
            stored = open_newest(path)
            first_seed = stored.manifest.first_seed
        prepared = prepared_task(config, task, world, first_seed, needs_step=False)
        built = assemble(config, prepared, world, first_seed, cleanup)
        inputs = built.evaluation_inputs()
        if not inputs.is_possible:
            raise UsageError(f"There is nothing to evaluate: {evaluation.NEEDS}")
        if stored:
            _load(built, stored)
        log.info("Evaluating %s.", path or "the starting weights")
        metrics = {"step": built.state.step, **evaluation.evaluate(inputs, built.ema.for_evaluation())}
    return metrics


def _is_alone() -> bool:
    return launched_ranks() == 1 and not (dist.is_initialized() and dist.get_world_size() > 1)


def _find_checkpoint(config: Config, named: str | os.PathLike[str] | None) -> Path | None:
    """None where the config's `weights` are to be evaluated."""
    folder = Path(named or config.output_dir).expanduser()
    if named is None and config.weights and not Store(folder).checkpoints():
        return None
    return open_newest(folder).path


def _load(built: Assembly, checkpoint: Checkpoint) -> None:
    built.feeds["train"].samples = {}  # other training data is no reason to refuse an evaluation
    snapshots = built.snapshots()
    try:
        states = snapshots.read(checkpoint)
        misfits = snapshots.misfits(checkpoint.manifest, states, without=_ONLY_FOR_TRAINING)
        if misfits:
            raise UsageError(f"{checkpoint.path} doesn't fit the task's models: {'; '.join(misfits)}.")
        snapshots.fill(checkpoint, states, without=_ONLY_FOR_TRAINING)
        snapshots.adopt(states)
    except DamagedError as error:
        raise damage_report(checkpoint.path, error) from None
