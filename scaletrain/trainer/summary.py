"""What a run says about itself before its first step, and after its last."""

from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm

from scaletrain.distributed.device import device_name
from scaletrain.reporting.console import memory_words, table
from scaletrain.trainer.run import UNKNOWN, Run


def summary(run: Run) -> str:
    config, world = run.config, run.world
    options = [run.precision + " (auto)" * (config.precision == "auto")]
    options += ["activation checkpointing"] * bool(config.activation_checkpointing) + ["compiled"] * config.compile
    rows = [
        ("backend", f"{config.backend.name} on {world.size} rank(s), {device_name(world.device)}, {', '.join(options)}")
    ]
    for name, (size, trainable) in run.models.sizes.items():
        state = (
            "frozen" + " and sharded" * (name in run.backend.frozen)
            if name not in run.models.trained
            else f"{trainable:,} trainable"
        )
        rows.append((f"model {name}", f"{size:,} parameters, {state}, {len(run.models.blocks[name])} blocks"))
    for name, updater in run.updaters.items():
        engine = updater.engine.title + f", {run.precision} working weights" * updater.engine.half_weights
        clipping = f", clipped at {updater.spec.clip_norm:g}" if updater.spec.clip_norm else ""
        rows.append(
            (f"optimizer {name}", f"{updater.spec.plan.title}, lr {updater.base_rates[0]:g}{clipping} ({engine})")
        )
    room = run.micro_batch_size * world.size * run.rounds
    product = f"{run.micro_batch_size} per micro-batch x {world.size} rank(s) x {run.rounds} accumulated"
    if config.micro_batch_tokens:
        product, room = f"micro-batches of up to {config.micro_batch_tokens:,} tokens on {world.size} rank(s)", 0
    spare = f", {room - config.batch_size} places unused" if room > config.batch_size else ""
    total = f"{config.epochs} epoch(s)" if run.total_steps == UNKNOWN else f"{run.total_steps:,}"
    stop = f", stopping at {run.last_step:,}" if run.last_step < run.total_steps else ""
    rows += [
        ("batch", f"{config.batch_size} = {product}{spare}"),
        ("data", run.feed.describe()),
        ("steps", f"{run.step:,} of {total} done{stop}"),
        ("output", str(run.folder)),
    ]
    if config.ema:
        rows.append(("ema", f"decay {config.ema.decay:g}" + ", and evaluation uses it" * config.ema.evaluate))
    rows += [("adopted", note) for note in config._adopted or ()]
    return table(rows)


def closing_summary(
    run: Run, first_step: int, first_totals: Mapping[str, float], reason: str | None, checkpoint: Path
) -> str:
    """`first_step` and `first_totals` are those that this start began with."""
    if run.step == first_step:
        lines = [f"Nothing was trained: {_why_nothing(run, reason)}"]
    else:
        lines = _what_was_trained(run, first_step, first_totals)
    if (best := run.monitors.records.get("best")) and best.value is not None:
        lines.append(f"Best {best.metric}: {best.value:.4g}, at step {best.step}. `scaletrain export --best` takes it.")
    ending = "Stopped" if run.step < run.total_steps else "Finished"
    if reason or run.monitors.exhausted:
        ending = f"Stopped by {reason or 'early_stopping'}"
    elif run.step == first_step:
        ending = "Still"
    return "\n".join([*lines, f"{ending} at step {run.step}. Checkpoint: {checkpoint}"])


def _what_was_trained(run: Run, first_step: int, first_totals: Mapping[str, float]) -> list[str]:
    totals = run.metrics_log.throughput.totals
    own = {key: total - first_totals.get(key, 0) for key, total in totals.items()}
    lines = [f"Trained on {_amounts(own)}: {run.step - first_step:,} step(s), from step {first_step:,}."]
    if first_step:
        lines.append(f"With its earlier starts, the run has seen {_amounts(totals)}.")
    memory = memory_words(run.metrics_log.last_row, process="process_peak")
    if memory:
        lines.append(f"Memory of the worst rank, with the peaks of its process: {', '.join(memory)}.")
    return lines


def _amounts(totals: Mapping[str, float]) -> str:
    units = [unit for unit in ("examples", "tokens") if f"total/{unit}" in totals]
    amounts = " and ".join(f"{totals[f'total/{unit}']:,.0f} {unit}" for unit in units)
    return f"{amounts} in {tqdm.format_interval(totals['time/total_seconds'])}"


def _why_nothing(run: Run, reason: str | None) -> str:
    if reason:
        return f"{reason} stopped this start before its first step."
    if run.monitors.exhausted:
        cause, fix = "early_stopping had already ended the run", "Raise its patience"
    else:
        key = "steps" if run.config.steps else "epochs"
        if run.step < run.total_steps:
            key = "stop_at_step"
        cause, fix = f"the run is at step {run.step:,}, and `{key}` is {getattr(run.config, key):,}", "Raise that"
    return f"{cause}. {fix} to go on, or choose another output_dir to start afresh."
