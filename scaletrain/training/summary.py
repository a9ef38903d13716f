"""What a run says about itself before its first step, and after its last."""

from pathlib import Path

from tqdm import tqdm

from scaletrain.cluster.device import device_name
from scaletrain.reporting.console import memory_words, table
from scaletrain.training.run import UNKNOWN, Run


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


def closing_summary(run: Run, reason: str | None, checkpoint: Path) -> str:
    totals, lines = run.journal.pace.totals, []
    amounts = [f"{totals[key]:,.0f} {unit}" for unit in ("examples", "tokens") if (key := f"total/{unit}") in totals]
    lines.append(f"Trained on {' and '.join(amounts)} in {tqdm.format_interval(totals['time/total_seconds'])}.")
    if memory := memory_words(run.journal.last_row, process="process_peak"):
        lines.append(f"Memory of the worst rank, with the peaks of its process: {', '.join(memory)}.")
    if (best := run.monitors.records.get("best")) and best.value is not None:
        lines.append(f"Best {best.metric}: {best.value:.4g}, at step {best.step}. `scaletrain export --best` takes it.")
    ending = "Stopped" if run.step < run.total_steps else "Finished"
    if reason or run.monitors.exhausted:
        ending = f"Stopped by {reason or 'early_stopping'}"
    return "\n".join([*lines, f"{ending} at step {run.step}. Checkpoint: {checkpoint}"])
