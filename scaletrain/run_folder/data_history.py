"""Finds, in a run's folder, the start that trained a step."""

import logging
from pathlib import Path

from pydantic import ValidationError

from scaletrain.config.folders import STARTS
from scaletrain.config.schema import Config
from scaletrain.data.lookup.beginning import Beginning
from scaletrain.reporting.metrics.history import read_rows

log = logging.getLogger("scaletrain")


def beginning_before(step: int, config: Config) -> tuple[int, Beginning]:
    """The steps that were complete when that start began, and where it stood in the data.

    Without a folder, it is the start that the config would make.
    """
    starts = Path(config.output_dir).expanduser() / STARTS
    rows = list(read_rows(starts, step - 1))
    try:
        return rows[-1]["step"], Beginning.model_validate(rows[-1]["data"])
    except (IndexError, KeyError, ValidationError):
        if starts.exists() or config.resume_from:
            log.warning(
                "%s doesn't say where the data stood before step %d. The examples are right only if the run had "
                "batch_size %d and seed %d from its first step on.",
                starts,
                step,
                config.batch_size,
                config.seed,
            )
    seed = config.seed
    return 0, Beginning(seed=seed, later_seed=seed, first_seed=seed, batch_size=config.batch_size)
