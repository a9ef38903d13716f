"""One start of a run, around its loop: building and resuming before the first step, and the ending after the last."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from scaletrain.callback import Callback, Trainer
from scaletrain.callbacks.checkpointing import Checkpointer
from scaletrain.callbacks.control import Control
from scaletrain.callbacks.profiling import ProfileStart
from scaletrain.callbacks.users import UserCallbacks
from scaletrain.config.schema import Config
from scaletrain.data.batches import LocalBatch
from scaletrain.data.lookup.beginning import Beginning
from scaletrain.distributed.world import World
from scaletrain.errors import DataError
from scaletrain.health.watchdog import Watchdog
from scaletrain.launch.signals import Signals
from scaletrain.launch.stopping import Stopping
from scaletrain.reporting.console import Progress
from scaletrain.reporting.trackers import Trackers, require_mlflow
from scaletrain.run_folder.folder import RunFolder
from scaletrain.task import Task
from scaletrain.trainer.assembly import assemble
from scaletrain.trainer.batch_supply import NOT_SAVED, BatchSupply
from scaletrain.trainer.callback_order import arrange_callbacks
from scaletrain.trainer.result import Result
from scaletrain.trainer.spikes import Rollbacks
from scaletrain.trainer.summary import closing_summary, opening_summary, spike_summary
from scaletrain.trainer.supervision import prepared_task
from scaletrain.trainer.user_callbacks import build_callbacks

log = logging.getLogger("scaletrain")


class Start:
    """Builds all that the loop needs, and resumes it from the run's folder. `finish` ends it."""

    def __init__(
        self,
        config: Config,
        given: Task | type[Task] | None,
        own_loop: bool,
        world: World,
        watchdog: Watchdog,
        cleanup: ExitStack,
    ) -> None:
        self._world = world
        self._own_loop = own_loop
        self.has_ended = False  # its last step is saved
        world.on_main(lambda: require_mlflow(config))
        signals = cleanup.enter_context(Signals(speaks=world.is_main))
        self.impatient = signals.impatient
        stopping = Stopping(Path(config.output_dir).expanduser(), config.max_minutes, signals, world)
        with signals.impatient():  # there is nothing to save yet
            self._folder, task, callbacks = _open_folder(config, given, own_loop, world, watchdog, cleanup)
            self.built = assemble(config, task, world, self._folder.resumed_seed, cleanup, self._folder.foreign)
        built = self.built
        self.control = Control(stopping, self._folder.saver, world)
        self.users = UserCallbacks(callbacks, built.module, built.state, self.control, own_loop)
        self._snapshots = built.snapshots(requests=self.control, callbacks=self.users)
        built.module.wait_for_save = self._folder.saver.staging.wait_for_copy
        self._resume()
        log.info(opening_summary(built.module, built.state, built.feeds["train"]))
        self._mark_beginning()
        self._rollbacks = Rollbacks(built.guard, self._folder, self._snapshots, built.module)
        if config.spikes.rollback and (own_loop or self.users.any_has("on_start")):
            self._rollbacks.watch_set_up(built.state.step)

        self._trackers = Trackers(config, self._folder.path, self._folder.run_id, self._first_step, world.is_main)
        cleanup.enter_context(self._trackers)
        self._progress = Progress(self._first_step, built.state.known_total_steps, world.is_main)
        self.batches = BatchSupply(built.feeds["train"], built.module, built.state, built.metrics_log, own_loop)
        self.callbacks = arrange_callbacks(
            built, self.users, self._folder, self.control, self._progress, self._trackers, cleanup
        )
        built.steps.services.confirm_batch = self.batches.confirm
        built.steps.services.watches_spikes = config.spikes.is_on
        if own_loop:
            built.steps.for_own_loop()

    def _resume(self) -> None:
        built = self.built
        self._folder.resume(built.state, built.guard, self._snapshots, built.module.backend.engines.values())
        if self._folder.foreign:  # so that the run no longer depends on it
            self.control.save_requested = True
        records = built.monitors.records
        data = Beginning.of(built.feeds["train"], built.state.position)
        built.metrics_log.last_row, best = self._folder.begin(built.module.task, records.get("best"), data)
        if best:
            records["best"] = best

    def _mark_beginning(self) -> None:
        """What this start has trained is counted from here."""
        self._first_step = self.built.state.step
        self._first_totals = dict(self.built.metrics_log.throughput.totals)

    @contextmanager
    def running(self, trainer: Trainer) -> Iterator[None]:
        """Surrounds the loop. After an example that can't be loaded, it saves the completed steps."""
        if self.users.any_has("before_optimizer_step"):
            self.built.steps.services.on_gradients = partial(self.callbacks.before_optimizer_step, trainer)
        try:
            with closing(self._progress), closing(self.batches):
                yield
        except DataError as error:
            if not self.batches.between_steps:
                error.args = (f"{error} {NOT_SAVED}",)
            elif self.built.state.step:
                self.callbacks.on_end(trainer)
                error.args = (f"{error} {self._secure_last_save()}",)
            raise

    @contextmanager
    def outside_the_loop(self, side: str) -> Iterator[None]:
        """Surrounds the code of a `with` block "before" or "after" its loop, which may use the models as a step may."""
        if not self._own_loop:
            yield
            return
        with self.built.module.backend.between_steps(f"the code {side} the loop"):
            yield
        self.users.agree()

    def warm_up(self) -> None:
        """Precedes the first step."""
        self._rollbacks.end_set_up()
        self._world.heartbeat.enter("warming up")
        self.built.metrics_log.throughput.restart()

    def wants_another_step(self) -> bool:
        """The answer is the same on every rank."""
        control = self.control
        if control.is_ending or not self.built.state.steps_left:
            return False
        return not (control.poll_is_due and control.poll())

    def passes_over(self, batch: LocalBatch) -> bool:
        """Count the step without an update, if a rollback has said so."""
        if not self.built.guard.passes_over(self.built.state.step + 1):
            return False
        self.batches.confirm_unused()
        self.built.steps.pass_over(batch)
        log.info("step %d is passed over, since the run was rolled back because of it.", self.built.state.step)
        return True

    def rolls_back(self, trainer: Trainer) -> bool:
        """After a step's updates: resume from an earlier checkpoint within this process, if that is due."""
        built = self.built
        state = built.state
        planned = built.guard.take_rollback(state.step, is_last=state.step == state.total_steps)
        if planned is None:
            return False
        self.users.agree()  # a `break` or a stop in this step must end the loop, which `after_step` won't see to
        self.callbacks.find(Checkpointer).finish_saving(trainer)
        with self._world.heartbeat.during("starting"):
            if not self._rollbacks.prepare(planned, state.total_steps):
                return False
            self.batches.close()
            self._resume()
            self._trackers.restart(state.step)
            self.batches.open()
        built.steps.services.counting.end_step()  # its forecast is of another batch
        self._progress.go_back(state.step)
        if state.step < self._first_step:
            self._mark_beginning()
        self.callbacks.find(ProfileStart).discard()
        for callback in self.callbacks.members:
            if callback is not self.users:  # the others make up for what the checkpoint's step still lacked
                callback.on_start(trainer)
        self.warm_up()
        return True

    def finish(self, trainer: Trainer) -> Result:
        """Follows the built-in callbacks' `on_end`, which has saved the last step."""
        self.has_ended = True
        self.users.after_last_save(trainer)
        if self.control.callback_failed:
            self._raise_callback_failure()
        built = self.built
        built.metrics_log.add_logged(built.state.step)
        if not self.control.is_cut_short:  # or the next start may yet add an evaluation to the row
            self._trackers.send(built.metrics_log.last_row)
        result = self._result()
        totals = built.metrics_log.throughput.totals
        best = built.monitors.records.get("best")
        if not built.guard.record.is_empty:
            log.info(spike_summary(built.guard.record, self._folder.path, built.state.total_steps))
        log.info(closing_summary(result, built.module.config, built.state, self._first_totals, totals, best))
        # Before the uploads, which a scheduler may cut short.
        self._world.on_main(lambda: self._tell_batch_script(result))
        self._folder.finish_mirror(self.control.stopping.spare_seconds())
        with self._world.heartbeat.during("saving"):
            was_stopped = result.interrupted or self.control.pruning is not None
            self._trackers.close("stopped" if was_stopped else "finished")
            self._world.sum([0])  # no rank leaves before this, since a launcher ends all ranks when the first has gone
        self._world.heartbeat.enter("done")
        return result

    def with_late_metrics(self, result: Result) -> Result:
        """Add to the last row what a `with` block has logged after its loop."""
        if self._own_loop:
            self.built.metrics_log.add_logged(result.step)
        return replace(result, metrics=self.built.metrics_log.last_row)

    def _result(self) -> Result:
        state = self.built.state
        interrupted = self.control.interruption
        if not interrupted and state.steps_left:
            interrupted = self.control.stop_reason
        return Result(
            step=state.step,
            metrics=self.built.metrics_log.last_row,
            output_dir=self._folder.path,
            checkpoint=self._folder.wait_for_save(),
            interrupted=interrupted,
            stopped_early=self.built.monitors.exhausted,
            steps_trained=state.step - self._first_step,
        )

    def _tell_batch_script(self, result: Result) -> None:
        by_user = self.control.stop_reason is not None and result.interrupted is not None
        progressed = result.steps_trained > 0 or self._rollbacks.has_made_one
        self.control.stopping.record(self.control.interruption, progressed, by_user)

    def _secure_last_save(self) -> str:
        """Wait for it and for its mirror. Returns a sentence that says where it is."""
        checkpoint = self._folder.wait_for_save()
        self._folder.finish_mirror(self.control.stopping.spare_seconds())
        return f"The {self.built.state.step} finished step(s) are saved in {checkpoint}."

    def _raise_callback_failure(self) -> None:
        """The rank that has the exception raises it, so that the watchdog reports it with its traceback."""
        log.warning("A callback has failed. %s", self._secure_last_save())
        if self.users.failure is not None:
            raise self.users.failure
        self._world.wait_for_all()  # which the watchdog ends


def _open_folder(
    config: Config,
    given: Task | type[Task] | None,
    own_loop: bool,
    world: World,
    watchdog: Watchdog,
    cleanup: ExitStack,
) -> tuple[RunFolder, Task, list[Callback]]:
    """The task needs the run's first seed, which only the checkpoints know. In a new run it is built before them."""

    def build(first_seed: int | None) -> tuple[Task, list[Callback]]:
        task = prepared_task(config, given, world, first_seed, needs_step=not own_loop)
        return task, build_callbacks(task, config)

    path = Path(config.output_dir).expanduser()
    built = None
    if not world.on_main(lambda: os.path.exists(path) or config.resume_from or config.checkpoint.mirror):
        built = build(None)  # so that a mistake in it leaves no folder behind
    folder = RunFolder(config, world, cleanup, given)
    watchdog.keep_failures_in(path)
    task, callbacks = built or build(folder.resumed_seed)
    return folder, task, callbacks
