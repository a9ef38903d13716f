"""An evaluation by itself."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from scaletrain.checkpoint.folder.store import Store, damage_report, open_newest
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import BackendConfig, Config
from scaletrain.distributed.device import release_memory
from scaletrain.errors import UsageError
from scaletrain.task import Task
from scaletrain.train_module import evaluation
from scaletrain.trainer.run import NEEDS, Run
from scaletrain.trainer.state import adopt, check_fit, read_tensors
from scaletrain.trainer.supervision import prepared_task, supervised

log = logging.getLogger("scaletrain")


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
    config = load_config(config)
    # What "auto" would choose is a matter of training's memory.
    chosen = {"backend": BackendConfig()} if config.backend.name == "auto" else {}
    config = config.model_copy(update=chosen | ({"micro_batch_size": 1} if config.micro_batch_size == "auto" else {}))
    metrics = _evaluate(config, task, checkpoint)
    release_memory()
    return metrics


def _evaluate(
    config: Config, task: Task | type[Task] | None, checkpoint: str | os.PathLike[str] | None
) -> dict[str, float]:
    with supervised(config) as (world, _, cleanup):
        folder = Path(checkpoint or config.output_dir).expanduser()
        from_weights = checkpoint is None and bool(config.weights)
        path = world.on_main(
            lambda: None if from_weights and not Store(folder).checkpoints() else open_newest(folder).path
        )
        stored = open_newest(path) if path else None
        first_seed = stored.manifest.first_seed if stored else None
        run = Run(config, prepared_task(config, task, world, first_seed), world, first_seed, cleanup)
        if not run.evaluates:
            raise UsageError(f"There is nothing to evaluate: {NEEDS}")
        if stored:
            run.feed.sample = {}  # other training data is no reason to refuse an evaluation
            check_fit(run, stored, training=False)
            try:
                adopt(run, stored.manifest, read_tensors(run, stored, training=False))
            except DamagedError as error:
                raise damage_report(stored.path, error) from None
        log.info("Evaluating %s.", path or "the starting weights")
        metrics = {"step": run.step, **evaluation.evaluate(run)}
    return metrics
