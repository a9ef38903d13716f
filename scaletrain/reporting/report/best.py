"""Each run's best figure, and the metric that it is judged by."""

from collections.abc import Sequence

from scaletrain.reporting.metrics.record import Record
from scaletrain.reporting.report.runs import Run
from scaletrain.reporting.report.titles import optimizers_among
from scaletrain.reporting.settings import flattened

RULE = (
    "A run is judged by the metric of its checkpoint.best or early_stopping. Without one, it is judged by that of "
    "another run here, or else by its lowest evaluation loss, or else by its lowest running training loss."
)


def best_figures(runs: Sequence[Run]) -> list[Record | None]:
    """For each run, None if it logged nothing to judge it by. A record without a value had no finite one."""
    watched = [_watched(run) for run in runs]
    shared = [choice for choice in watched if choice]
    records: list[Record | None] = []
    for run, own in zip(runs, watched, strict=True):
        choice = own or _default_choice(run, shared)
        if choice:
            records.append(_best(run, *choice))
        else:
            records.append(None)
    return records


def _watched(run: Run) -> tuple[str, str] | None:
    """The metric and mode that the run's config names."""
    settings = flattened(run.config)
    for section in ("checkpoint.best", "early_stopping"):
        if f"{section}.metric" in settings:
            return settings[f"{section}.metric"], settings.get(f"{section}.mode", "min")
    return None


def _default_choice(run: Run, shared: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
    names = run.metric_names()
    optimizers = optimizers_among(names)
    training = [f"{optimizer}/{key}" for key in ("loss_running", "loss") for optimizer in optimizers]
    evaluation = [name for name in names if name.endswith("/loss") and name not in training]
    losses = [(name, "min") for name in ("val/loss", *evaluation, *training)]
    for metric, mode in (*shared, *losses):
        if metric in names:
            return metric, mode
    return None


def _best(run: Run, metric: str, mode: str) -> Record:
    """best.json comes first, so that the figure is that of the checkpoint which `export --best` takes."""
    if (run.best.get("metric"), run.best.get("mode")) == (metric, mode) and run.best.keys() >= {"value", "step"}:
        return Record(metric, mode, run.best["value"], run.best["step"])
    record = Record(metric, mode)
    for step, value in zip(*run.series(metric), strict=True):
        record.improves({metric: value}, step, 0.0)
    return record
