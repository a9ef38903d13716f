"""What a run says about itself before its first step."""

from scaletrain.cluster.device import device_name
from scaletrain.reporting.console import table
from scaletrain.training.run import Run


def summary(run: Run) -> str:
    config, world = run.config, run.world
    options = [run.precision + " (auto)" * (config.precision == "auto")]
    options += ["activation checkpointing"] * config.activation_checkpointing + ["compiled"] * config.compile
    rows = [
        ("backend", f"{config.backend.name} on {world.size} rank(s), {device_name(world.device)}, {', '.join(options)}")
    ]
    for name, (total, trainable) in run.models.sizes.items():
        state = "frozen" if name not in run.models.trained else f"{trainable:,} trainable"
        rows.append((f"model {name}", f"{total:,} parameters, {state}, {len(run.models.blocks[name])} blocks"))
    for name, updater in run.updaters.items():
        engine = updater.engine.title + f", {run.precision} working weights" * updater.engine.half_weights
        clipping = f", clipped at {updater.spec.clip_norm:g}" if updater.spec.clip_norm else ""
        rows.append(
            (f"optimizer {name}", f"{updater.spec.plan.title}, lr {updater.base_rates[0]:g}{clipping} ({engine})")
        )
    room = run.micro_batch_size * world.size * run.rounds
    product = f"{run.micro_batch_size} per micro-batch x {world.size} rank(s) x {run.rounds} accumulated"
    spare = f", {room - config.batch_size} places unused" if room > config.batch_size else ""
    per_epoch = run.order.steps_left_in_epoch(0)
    stop = f", stopping at {run.last_step:,}" if run.last_step < run.total_steps else ""
    rows += [
        ("batch", f"{config.batch_size} = {product}{spare}"),
        ("data", f"{run.order.size:,} examples, {per_epoch:,} steps per epoch, {run.workers} loader workers per rank"),
        ("steps", f"{run.step:,} of {run.total_steps:,} done{stop}"),
        ("output", str(run.folder)),
    ]
    rows += [("adopted", note) for note in config._adopted or ()]
    return table(rows)
