"""What a run says about itself before its first step, and after its last."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm

from scaletrain.config.schema import Config
from scaletrain.config.sections.parallel import ranks_in_words
from scaletrain.config.sections.spikes import SpikesConfig
from scaletrain.data.feed import Feed
from scaletrain.distributed.device import device_name
from scaletrain.optim.updater import Updater
from scaletrain.reporting.console import memory_words, table
from scaletrain.reporting.metrics.record import Record
from scaletrain.spikes.record import SpikeRecord, steps_in_words
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import UNKNOWN, TrainState
from scaletrain.trainer.result import Result

Totals = Mapping[str, float]  # the examples, tokens and seconds of a run so far


def opening_summary(module: TrainModule, state: TrainState, feed: Feed) -> str:
    """A table of what is about to be trained, and how."""
    config = module.config
    rows = [("backend", _backend(module))]
    rows += [(f"model {name}", _model(module, name)) for name in module.models.sizes]
    rows += [(f"optimizer {name}", _optimizer(updater, module.precision)) for name, updater in module.updaters.items()]
    rows.append(("batch", _batch(feed)))
    rows.append(("data", feed.describe()))
    rows.append(("steps", _steps(config, state)))
    rows.append(("output", str(Path(config.output_dir).expanduser())))
    if config.clip_norm:
        rows.append(("clipping", f"at {config.clip_norm:g}, over all the optimizers of an update"))
    if config.ema and config.ema.evaluate:
        rows.append(("ema", f"decay {config.ema.decay:g}, and evaluation uses it"))
    elif config.ema:
        rows.append(("ema", f"decay {config.ema.decay:g}"))
    if config.spikes.is_on:
        rows.append(("spikes", _spikes(config.spikes)))
    rows += [("adopted", note) for note in config._adopted or ()]
    return table(rows)


def _backend(module: TrainModule) -> str:
    config = module.config
    ranks = ranks_in_words(module.world.size, config.parallel.context, config.parallel.tensor)
    words = [f"{config.backend.name} on {ranks}", device_name(module.world.device)]
    if config.precision == "auto":
        words.append(f"{module.precision} (auto)")
    else:
        words.append(module.precision)
    if config.activation_checkpointing:
        words.append("activation checkpointing")
    if config.activation_offload and module.world.device.type == "cpu":
        words.append("activation offload (which saves no memory on a CPU)")
    elif config.activation_offload:
        words.append("activation offload")
    if config.sync_batchnorm:
        words.append("synchronised BatchNorm")
    if config.compile:
        words.append("compiled")
    return ", ".join(words)


def _model(module: TrainModule, name: str) -> str:
    size, trainable = module.models.sizes[name]
    if name in module.models.optimized:
        role = f"{trainable:,} trainable"
    elif name in module.models.trained:
        role = f"following {module.models.specs[name].follows}"
    else:
        role = "frozen"
    if name in module.backend.frozen:
        role += " and sharded"
    return f"{size:,} parameters, {role}, {len(module.models.blocks[name])} blocks"


def _optimizer(updater: Updater, precision: str) -> str:
    settings = f"{updater.spec.plan.title}, lr {updater.base_rates[0]:g}"
    if updater.scheduler:
        settings = f"{updater.spec.plan.title}, lr by {updater.scheduler.recipe.title}"
    if updater.spec.clip_norm:
        settings += f", clipped at {updater.spec.clip_norm:g}"
    engine = updater.engine.title
    if updater.engine.half_weights:
        engine += f", {precision} working weights"
    return f"{settings} ({engine})"


def _batch(feed: Feed) -> str:
    loading = feed.loading
    mesh = loading.world.mesh
    ranks = f"{mesh.data_size} rank(s)"
    if mesh.group_size > 1:
        ranks = f"{mesh.data_size} group(s) of {mesh.group_size} ranks"
    if loading.micro_batch_tokens:
        return f"{loading.batch_size} = micro-batches of up to {loading.micro_batch_tokens:,} tokens on {ranks}"
    if feed.most_rounds > loading.rounds:
        cut = f"up to {loading.micro_batch_size} of one source per micro-batch"
        return f"{loading.batch_size} = {cut} x {ranks} x up to {feed.most_rounds} accumulated"
    product = f"{loading.micro_batch_size} per micro-batch x {ranks} x {loading.rounds} accumulated"
    unused = loading.micro_batch_size * mesh.data_size * loading.rounds - loading.batch_size
    if unused > 0:
        product += f", {unused} places unused"
    return f"{loading.batch_size} = {product}"


def _steps(config: Config, state: TrainState) -> str:
    total = f"{state.total_steps:,}"
    if state.total_steps == UNKNOWN:
        total = f"{config.epochs} epoch(s)"
    text = f"{state.step:,} of {total} done"
    if state.last_step < state.total_steps:
        text += f", stopping at {state.last_step:,}"
    return text


def _spikes(settings: SpikesConfig) -> str:
    words = []
    if settings.skip:
        words.append("skipped")
    if settings.rollback:
        words.append(f"up to {settings.max_rollbacks} rollback(s)")
    return ", ".join(words)


def spike_summary(record: SpikeRecord, run: Path, total_steps: int) -> str:
    """What the whole run has skipped and passed over."""
    skipped = sorted({skip.step for skip in record.skips})
    passed_over = sorted(step for step in record.passed_over() if step <= total_steps)
    words = []
    if skipped:
        words.append(f"skipped {len(record.skips)} update(s), at {steps_in_words(skipped)}")
    if record.rollbacks:
        words.append(f"rolled back {len(record.rollbacks)} time(s), to pass over {steps_in_words(passed_over)}")
    first = min(skipped + [rollback.since for rollback in record.rollbacks])
    command = f"scaletrain preview {shlex.quote(str(run))} --step {first}"
    return f"Loss spikes: the run {', and '.join(words)}. `{command}` prints a step's examples."


def closing_summary(
    result: Result, config: Config, state: TrainState, first_totals: Totals, totals: Totals, best: Record | None
) -> str:
    """`first_totals` are those that this start began with."""
    if result.steps_trained:
        lines = _what_was_trained(result, first_totals, totals)
    else:
        lines = [f"Nothing was trained: {_why_nothing(result, config, state)}"]
    if best and best.value is not None:
        lines.append(f"Best {best.metric}: {best.value:.4g}, at step {best.step}. `scaletrain export --best` takes it.")
    lines.append(f"{_ending(result, state)} at step {result.step}. Checkpoint: {result.checkpoint}")
    return "\n".join(lines)


def _ending(result: Result, state: TrainState) -> str:
    if result.interrupted or result.stopped_early:
        return f"Stopped by {result.interrupted or 'early_stopping'}"
    if not result.steps_trained:
        return "Still"
    if state.step < state.total_steps:
        return "Stopped"
    return "Finished"


def _what_was_trained(result: Result, first_totals: Totals, totals: Totals) -> list[str]:
    first_step = result.step - result.steps_trained
    of_this_start = {key: total - first_totals.get(key, 0) for key, total in totals.items()}
    lines = [f"Trained on {_amounts(of_this_start)}: {result.steps_trained:,} step(s), from step {first_step:,}."]
    if first_step:
        lines.append(f"With its earlier starts, the run has seen {_amounts(totals)}.")
    memory = memory_words(result.metrics, process="process_peak")
    if memory:
        lines.append(f"Memory of the worst rank, with the peaks of its process: {', '.join(memory)}.")
    return lines


def _amounts(totals: Totals) -> str:
    units = [unit for unit in ("examples", "tokens") if f"total/{unit}" in totals]
    amounts = " and ".join(f"{totals[f'total/{unit}']:,.0f} {unit}" for unit in units)
    return f"{amounts} in {tqdm.format_interval(totals['time/total_seconds'])}"


def _why_nothing(result: Result, config: Config, state: TrainState) -> str:
    afresh = "to go on, or choose another output_dir to start afresh."
    if result.interrupted:
        return f"{result.interrupted} stopped this start before its first step."
    if result.stopped_early:
        return f"early_stopping had already ended the run. Raise its patience {afresh}"
    if state.step < state.total_steps:
        key = "stop_at_step"
    elif config.steps:
        key = "steps"
    else:
        key = "epochs"
    return f"the run is at step {state.step:,}, and `{key}` is {getattr(config, key):,}. Raise that {afresh}"
