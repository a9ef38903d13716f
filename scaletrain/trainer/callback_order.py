"""Puts the built-in callbacks and the user's in their order."""

from contextlib import ExitStack

from scaletrain.callbacks.checkpointing import Checkpointer
from scaletrain.callbacks.control import Control
from scaletrain.callbacks.early_stopping import EarlyStopping
from scaletrain.callbacks.evaluation import Evaluator
from scaletrain.callbacks.logging import Logger, Tracking
from scaletrain.callbacks.profiling import ProfileEnd, ProfileStart
from scaletrain.callbacks.sequence import CallbackSequence
from scaletrain.callbacks.users import UserCallbacks
from scaletrain.reporting.console import Progress
from scaletrain.reporting.trackers import Trackers
from scaletrain.run_folder.folder import RunFolder
from scaletrain.trainer.assembly import Assembly
from scaletrain.trainer.spikes import SpikeKeeping


def arrange_callbacks(
    built: Assembly,
    users: UserCallbacks,
    folder: RunFolder,
    control: Control,
    progress: Progress,
    trackers: Trackers,
    cleanup: ExitStack,
) -> CallbackSequence:
    """All of a run's callbacks. The list at the end is the order of every hook."""
    config = built.module.config
    world = built.module.world
    state = built.state
    everyone = CallbackSequence()

    checkpointer = Checkpointer(config.checkpoint, folder, state, control, world, everyone, built.feeds["train"])
    inputs = built.evaluation_inputs()
    evaluator = Evaluator(inputs, built.ema, built.monitors, checkpointer, control, everyone, users.await_evaluation)
    profile_start = ProfileStart(config.profile, world.device)
    cleanup.callback(profile_start.discard)

    def row_is_needed() -> bool:
        return evaluator.is_due() or built.monitors.checks_training() or built.guard.acted_at == state.step

    everyone.members = [
        ProfileEnd(profile_start, folder.path / "profile"),
        built.teachers,
        built.ema,
        users,
        Logger(config.log, built.metrics_log, progress, state, control, row_is_needed),
        SpikeKeeping(built.guard, folder, control),
        checkpointer,
        evaluator,
        EarlyStopping(built.monitors, built.metrics_log, checkpointer, control),
        Tracking(trackers, built.metrics_log, state, control),
        profile_start,
    ]
    return everyone
