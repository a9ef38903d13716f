"""Weights & Biases, through Accelerate's tracker."""

import logging
from pathlib import Path
from typing import Any

from accelerate.tracking import WandBTracker

from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.launch.sweeps import open_wandb_run, trial_of, wandb_trial
from scaletrain.reporting.settings import flattened, without_secrets
from scaletrain.reporting.sinks.sink import Ending, Sink, numbers
from scaletrain.reporting.sinks.wandb_file import logged_steps

log = logging.getLogger("scaletrain")

_ADAPTED_TO_A_TRIAL = ("output_dir", "checkpoint.mirror", "log.trackers")


class Wandb(Sink):
    """Weights & Biases, online or offline. Every start of a run logs to the same wandb run.

    A run that the user's code has opened for this training is borrowed: it gets the rows, and stays open.
    """

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        import wandb

        self._wandb = wandb
        self._run = open_wandb_run()
        self._is_borrowed = self._run is not None and _is_meant_for(self._run, config)
        if not self._is_borrowed:
            self._run = _start_run(config, folder, run_id, beside_another=self._run is not None)
        self._store_config(without_secrets(to_json(config)))
        # wandb can't take a step back, so steps that a crash made the run repeat keep their first values.
        self.next_step = _next_step(self._run)
        if self.next_step > step + 1:
            log.info("wandb already has the steps up to %d, and gets the ones after it.", self.next_step - 1)

    def _store_config(self, settings: dict[str, Any]) -> None:
        """The values that a sweep or the user's code has put there stay."""
        present = dict(self._run.config)
        if wandb_trial():
            _warn_of_unused_values(present, settings)
        if wandb_trial() or self._is_borrowed:
            settings = {key: value for key, value in settings.items() if key not in present}
        self._run.config.update(settings, allow_val_change=True)

    def log(self, row: dict[str, Any]) -> None:
        values: dict[str, Any] = numbers(row)
        for name, path in self.samples(row):
            if path.suffix == ".png":
                values[name] = self._wandb.Image(str(path))
            else:
                values[f"{name}_text"] = self._wandb.Table(["text"], [[path.read_text("utf-8", "replace")]])
        self._run.log(values, step=row["step"], commit=True)

    def close(self, ending: Ending) -> None:
        if not self._is_borrowed:
            self._run.finish(exit_code=int(ending == "failed"))


def _is_meant_for(run: Any, config: Config) -> bool:
    """An open run that holds other work, as one from a notebook's earlier cell may, would drop this run's steps."""
    if run.id == wandb_trial():
        return True
    if config.log.wandb.get("id", run.id) != run.id:
        return False
    return run.step == 0 or run.config.get("output_dir") == config.output_dir


def _start_run(config: Config, folder: Path, run_id: str, beside_another: bool) -> Any:
    options: dict[str, Any] = {
        "id": trial_of(run_id) or run_id,
        "name": folder.absolute().name,
        "dir": str(folder),
        "resume": "allow",
    }
    if beside_another:
        options["reinit"] = "create_new"
    options.update(config.log.wandb)
    options["settings"] = {"console": "off", "quiet": True} | options.get("settings", {})
    if wandb_trial():  # the agent's variables say which run this is
        for key in ("id", "project", "entity"):
            options.pop(key, None)
    tracker = WandBTracker(options.pop("project", None), **options)
    tracker.start()
    return tracker.run


def _warn_of_unused_values(chosen: dict[str, Any], settings: dict[str, Any]) -> None:
    """Otherwise a sweep would show different values for trials that all train the same."""
    used = flattened(settings)
    for key, value in flattened(chosen).items():
        differs = key in used and value != used[key] and str(value).lower() != str(used[key]).lower()
        if differs and key not in _ADAPTED_TO_A_TRIAL:
            log.warning(
                "The sweep chose %s=%r, but the run has %r. Pass the sweep's values on: ${args} in its command, or "
                "dict(run.config) to st.train.",
                key,
                value,
                used[key],
            )


def _next_step(run: Any) -> int:
    next_step = run.step
    if run.offline:
        wandb_folder = Path(run.dir).parent.parent
        for file in wandb_folder.glob(f"*/run-{run.id}.wandb"):  # one for each start
            for step in logged_steps(file):
                next_step = max(next_step, step + 1)
    return next_step
