"""Decides when a run saves."""

import math
import time
from typing import NamedTuple

from scaletrain.callback import Callback, Trainer
from scaletrain.callbacks.control import Control
from scaletrain.config.schema import CheckpointConfig
from scaletrain.data.feed import Feed
from scaletrain.data.order import Position
from scaletrain.distributed.messages import Message
from scaletrain.distributed.world import World
from scaletrain.launch.stopping import REASONS
from scaletrain.reporting.metrics.record import Record
from scaletrain.run_folder.folder import RunFolder
from scaletrain.train_module.state import TrainState


class _Flags(NamedTuple):
    """What rank 0 decides for all, since clocks and disks differ between ranks."""

    stop: int  # an index into REASONS
    overdue: int  # by every_minutes
    writing: int  # the last save, still
    save_ahead: int  # in the background, so its memory is worth getting
    long_steps: int


class Checkpointer(Callback):
    """Saves on the config's schedule, on request and at the end. It also passes on rank 0's word of an interruption.

    Args:
        listeners: Get `after_save`.
        feed: The training set.
    """

    def __init__(
        self,
        settings: CheckpointConfig,
        folder: RunFolder,
        state: TrainState,
        control: Control,
        world: World,
        listeners: Callback,
        feed: Feed,
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._state = state
        self._control = control
        self._world = world
        self._listeners = listeners
        first_saves = [settings.every_steps, settings.milestone_every_steps, *settings.milestones]
        if settings.every_epochs:
            first_saves.append(feed.steps_until(settings.every_epochs, Position(0, 0, 0)))
        self._first_scheduled_save = min(filter(None, first_saves), default=math.inf)
        self._broadcast = world.start_broadcast
        if feed.size is not None:  # each of its batches starts a sum, to say whether it could be loaded
            self._broadcast = world.broadcast_with_next_sum
        self._flags: Message | None = None
        self._saved_step_at_sending: int | None = None
        self._unannounced = False  # whether the listeners have yet to hear of the last save

    def on_start(self, trainer: Trainer) -> None:
        self.save_if_requested(trainer)

    def after_step(self, trainer: Trainer) -> None:
        state = self._state
        self._folder.record_start()
        flags = self._read_flags()
        if self._folder.saver.pending and not flags.writing:
            self._finish_save(trainer)
        if flags.stop and not state.at_last_step:
            self._control.interruption = REASONS[flags.stop]
            return
        if state.at_last_step or flags.overdue or self._is_scheduled() or self._control.save_requested:
            self._save(trainer, background=self._settings.background and not state.at_last_step)
        elif flags.save_ahead:
            self._folder.reserve_staging()
        if self._world.size > 1 and not flags.long_steps and not state.at_last_step:
            self._send_flags()

    def on_end(self, trainer: Trainer) -> None:
        self._save(trainer, background=False)
        self._finish_save(trainer)

    def finish_saving(self, trainer: Trainer) -> None:
        """Wait for the save under way, if there is one."""
        if self._unannounced:
            self._finish_save(trainer)

    def save_if_requested(self, trainer: Trainer) -> None:
        if self._control.save_requested:
            self._save(trainer, self._settings.background)

    def keep_as_best(self, trainer: Trainer, best: Record) -> None:
        if not self._folder.has_own_checkpoint:
            self._folder.saved_step = None
        self._save(trainer, self._settings.background)
        self._folder.mark_best(best)

    def _save(self, trainer: Trainer, background: bool) -> None:
        if self._folder.saved_step == self._state.step:
            self._control.save_requested = False
            return
        self.finish_saving(trainer)  # first, because this save may prune that checkpoint
        self._control.save_requested = False
        self._folder.save(background)
        self._unannounced = True
        if not background:
            self._finish_save(trainer)

    def _finish_save(self, trainer: Trainer) -> None:
        path = self._folder.wait_for_save()
        if self._unannounced:
            self._unannounced = False
            self._listeners.after_save(trainer, path)

    def _is_scheduled(self) -> bool:
        settings = self._settings
        return settings.is_milestone(self._state.step) or self._state.is_due(
            settings.every_steps, settings.every_epochs
        )

    def _send_flags(self) -> None:
        stopping = self._control.stopping
        share_of_period = (time.monotonic() - self._folder.saved_at) / 60 / (self._settings.every_minutes or math.inf)
        save_ahead = share_of_period > 0.9 or self._first_scheduled_save < self._state.last_step
        own = _Flags(
            stop=stopping.poll(self._folder.saver.seconds),
            overdue=share_of_period >= 1,
            writing=self._folder.saver.writing,
            save_ahead=self._settings.background and save_ahead,
            long_steps=stopping.steps_are_long,
        )
        self._flags = self._broadcast(own)
        self._saved_step_at_sending = self._folder.saved_step

    def _read_flags(self) -> _Flags:
        """Those that were sent a step ago, and have long arrived. Without any, they are sent now."""
        late = self._flags is not None
        if not late:
            self._send_flags()
        assert self._flags is not None
        flags = _Flags(*map(int, self._flags.result()))
        self._flags = None
        if late and flags.long_steps:  # from here on, nothing is put off by a step
            return self._read_flags()
        if self._folder.saved_step != self._saved_step_at_sending:  # an evaluation has saved since
            return flags._replace(overdue=False, writing=True)
        return flags
