"""A run's folder over its life: where it starts from, and when it saves."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from scaletrain.callbacks.monitors import Record
from scaletrain.checkpoint.folder.identity import Identity
from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.folder.run_lock import run_lock
from scaletrain.checkpoint.folder.store import Store
from scaletrain.checkpoint.manifest import Origin
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.saver import Saver
from scaletrain.checkpoint.writer import own_share
from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.data.order import Position
from scaletrain.distributed.messages import Message
from scaletrain.distributed.world import World
from scaletrain.errors import explained
from scaletrain.launch.stopping import REASONS, Stopping
from scaletrain.reporting.metrics.log import sync_metrics
from scaletrain.reporting.metrics.starts import record_start
from scaletrain.task import Task
from scaletrain.trainer.folder.descent import return_to, settle_descent
from scaletrain.trainer.folder.resume import resume
from scaletrain.trainer.folder.run_files import has_config, refuse_foreign_config, rewrite_metrics, write_config
from scaletrain.trainer.folder.starting_point import StartingPoint, find_starting_point
from scaletrain.trainer.folder.task_identity import task_fingerprint
from scaletrain.trainer.run import Run
from scaletrain.trainer.state import capture

log = logging.getLogger("scaletrain")

T = TypeVar("T")

_GRACE_SECONDS = 60.0  # for a save in progress when training fails


class _Flags(NamedTuple):
    stop: int  # an index into REASONS
    overdue: int  # by every_minutes
    writing: int  # the last save, still
    save_ahead: int  # in the background, so its memory is worth getting
    long_steps: int


class Checkpoints:
    """Every rank has one, and calls each method. Rank 0 alone reads and changes the folder, and tells the others.

    `task` is what `st.train` was given. It is neither built nor imported here.
    """

    def __init__(self, config: Config, world: World, cleanup: ExitStack, task: Task | type[Task] | None = None) -> None:
        self._settings, self._world = config.checkpoint, world
        self._folder = Path(config.output_dir).expanduser()
        self._store = Store(self._folder)
        self._identity = Identity(self._folder.resolve(), to_json(config), task_fingerprint(config, task))
        self._mirror: Mirror | None = None
        world.on_main(lambda: self._open_mirror(config))
        cleanup.enter_context(run_lock(self._folder, world))
        with world.heartbeat.during("copying the mirror" if self._settings.mirror else "starting"):
            self._point = self._in_folder(self._find_starting_point)
        self._saver = Saver(self._store, self._mirror, world, lambda: sync_metrics(self._folder))
        cleanup.callback(self._abandon)
        self._origin: Origin | None = None
        self._unrecorded_step: int | None = None  # where this start began, until starts.jsonl has it
        self._has_saved = False
        self._saved_at = time.monotonic()
        self._saved_step: int | None = None
        self._flags: Message | None = None
        self._saved_step_at_sending: int | None = None
        self.resumed_seed = self._point.first_seed  # None for a fresh start

    def start(self, run: Run) -> None:
        """Resume if there is anything to resume from. The folder changes only once that has worked."""
        run.before_optimizer_step = run.wait_for_save = self._saver.staging.wait_for_copy
        run.id = self._point.run_id or run.id
        checkpoint = None
        damaged: list[Path] = []
        if self._point.candidates:
            checkpoint, damaged = resume(run, self._point, self._store, self._mirror)
            self._saver.latest = self._store.path(run.step) if self._point.in_folder else checkpoint.path
            self._saved_step = run.step
        capture(run, milestone=False)  # state that can't be saved should stop the run now, not hours in
        run.metrics_log.last_row = self._in_folder(lambda: self._settle_folder(run, checkpoint, damaged))
        best = self._in_folder(lambda: self._settle_best(run))
        if best:
            run.monitors.records["best"] = best
        self._unrecorded_step = run.step
        if checkpoint is None:
            self._record_start(run)
        elif self._mirror and self._point.in_folder:  # in case the last copy failed, or this start is a rewind
            self._mirror.submit(self._store.path(run.step), milestone=True)
        self._saved_at = time.monotonic()

    @property
    def save_seconds(self) -> float:
        return self._saver.seconds

    def after_step(self, run: Run, stopping: Stopping) -> str | None:
        """Save if that is due. Returns why the run must stop here, if it must."""
        settings, last = self._settings, run.step == run.last_step
        self._record_start(run)
        flags = self._read_flags(run, stopping)
        if self._saver.pending and not flags.writing:
            self._saver.wait()
        if flags.stop and not last:
            return REASONS[flags.stop]
        scheduled = settings.is_milestone(run.step) or run.is_due(settings.every_steps, settings.every_epochs)
        if last or scheduled or flags.overdue:
            self.save(run, background=settings.background and not last)
        elif flags.save_ahead and not self._saver.staging.reserved:
            self._saver.staging.reserve(own_share(capture(run, milestone=False)[0]))
        if self._world.size > 1 and not flags.long_steps and not last:
            self._send_flags(run, stopping)
        return None

    def _send_flags(self, run: Run, stopping: Stopping) -> None:
        """Clocks and disks differ between ranks, so rank 0 decides for all."""
        overdue = time.monotonic() - self._saved_at >= 60 * (self._settings.every_minutes or math.inf)
        own = _Flags(
            stop=stopping.poll(self._saver.seconds),
            overdue=overdue,
            writing=self._saver.writing,
            save_ahead=self._background_save_ahead(run),
            long_steps=stopping.steps_are_long,
        )
        self._flags = self._world.start_broadcast(own)
        self._saved_step_at_sending = self._saved_step

    def _read_flags(self, run: Run, stopping: Stopping) -> _Flags:
        """Those that were sent a step ago, and have long arrived. Without any, they are sent now."""
        late = self._flags is not None
        if not late:
            self._send_flags(run, stopping)
        assert self._flags is not None
        flags = _Flags(*map(int, self._flags.result()))
        self._flags = None
        if late and flags.long_steps:  # from here on, nothing is put off by a step
            return self._read_flags(run, stopping)
        if self._saved_step != self._saved_step_at_sending:  # an evaluation has saved since
            return flags._replace(overdue=False, writing=True)
        return flags

    def save(self, run: Run, background: bool = False) -> None:
        if self._saved_step == run.step:
            return
        self._record_start(run)
        with self._world.heartbeat.during("saving"):
            pieces, counters, progress = capture(run, self._settings.is_milestone(run.step))
            self._saver.save(pieces, counters, progress.model_copy(update={"origin": self._origin}), background)
        self._saved_at, self._saved_step = time.monotonic(), run.step
        self._has_saved = True

    def keep_as_best(self, run: Run) -> None:
        if not self._point.in_folder and not self._has_saved:
            self._saved_step = None  # that checkpoint is another run's
        self.save(run, background=self._settings.background)
        self._in_folder(lambda: self._nominate(run))

    def _nominate(self, run: Run) -> None:
        self._store.nominate(run.monitors.records["best"].title())
        if self._mirror and self._store.path(run.step).is_dir():
            self._mirror.submit(self._store.path(run.step), milestone=True)

    def _settle_best(self, run: Run) -> Record | None:
        """best.json is written after a step's evaluation, so it may know more than the checkpoint of that step."""
        record, named = run.monitors.records.get("best"), self._store.best()
        if named.get("step", -1) > run.step or not self._point.candidates:
            self._store.retire_best()
        elif record and (named.get("metric"), named.get("mode")) == (record.metric, record.mode):
            record.improves({record.metric: named["value"]}, named["step"], 0.0)
        if record and record.step is not None:
            if not self._store.path(record.step).is_dir():
                log.warning(
                    "The best checkpoint, of step %d, is not in this folder. The search starts anew.", record.step
                )
                return Record(record.metric, record.mode)
            self._store.nominate(record.title())
        return record

    def finish(self) -> Path:
        """Wait for the last save. Returns the newest checkpoint."""
        with self._world.heartbeat.during("saving"):
            self._saver.wait()
        assert self._saver.latest is not None
        return self._saver.latest

    def finish_mirror(self, seconds: float) -> None:
        with self._world.heartbeat.during("copying the mirror"):
            self._world.on_main(lambda: self._finish_mirror(seconds))

    def _background_save_ahead(self, run: Run) -> bool:
        settings = self._settings
        firsts = [settings.every_steps, settings.milestone_every_steps, *settings.milestones]
        firsts.append(settings.every_epochs and run.feed.steps_until(settings.every_epochs, Position(0, 0, 0)))
        soon = settings.every_minutes and time.monotonic() - self._saved_at > 0.9 * 60 * settings.every_minutes
        return settings.background and bool(soon or any(step and step < run.last_step for step in firsts))

    def _finish_mirror(self, seconds: float) -> None:
        if not self._mirror or not self._saver.latest:
            return
        if self._point.in_folder or self._has_saved:
            self._mirror.submit(self._saver.latest, milestone=True)  # again, for the last metrics or in case it failed
        self._mirror.finish(seconds)
        if self._has_saved:
            self._saver.prune()  # the ones that were kept while they were being copied

    def _abandon(self) -> None:
        try:
            self._saver.wait(_GRACE_SECONDS)
        except Exception as error:
            log.warning("The save in progress failed as well: %s", error)

    def _in_folder(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or its error."""

        def explained_action() -> T:
            with explained(f"write to {self._folder}"):
                return action()

        return self._world.on_main(explained_action)

    def _open_mirror(self, config: Config) -> None:
        if self._settings.mirror:
            self._mirror = Mirror(self._settings.mirror, self._folder, config, self._identity.fingerprint)

    def _find_starting_point(self) -> StartingPoint:
        with explained(f"read {self._folder}"):
            refuse_foreign_config(self._store)
            return find_starting_point(self._identity, self._store, self._mirror)

    def _settle_folder(self, run: Run, checkpoint: Checkpoint | None, damaged: list[Path]) -> dict[str, Any]:
        """Bring the folder to the step that the run starts from. Returns its last row of metrics."""
        point = self._point
        resumed = history = None
        if checkpoint:
            resumed = Saved.of(checkpoint.manifest)
            run_folder = self._folder if point.in_folder else checkpoint.path.absolute().parent.parent
            history = Store(run_folder).metrics_of(checkpoint.path)
            config_is_outdated = point.fetched or not has_config(self._folder)
            if point.in_folder:
                config_is_outdated |= self._store.newest() != resumed
                return_to(self._store, resumed, checkpoint.path, damaged)
            if config_is_outdated:
                here = {key: self._identity.config[key] for key in ("output_dir", "resume_from", "checkpoint")}
                write_config(self._folder, resumed.config | here)
        # Rows that a crash left ahead of the checkpoint are about to be written again. Others may not be.
        repeated = checkpoint is not None and not point.named and run.step < run.last_step
        last_row = rewrite_metrics(self._folder, history, run.step, keep_old=not repeated)
        passed_over = self._mirror.passed_over if self._mirror else []
        self._origin, self._saver.retention = settle_descent(run, self._identity, self._store, resumed, passed_over)
        if self._mirror:
            self._mirror.retention = self._saver.retention
        return last_row

    def _record_start(self, run: Run) -> None:
        """A resume gets here once it has trained a step, so that config.json never holds values that didn't run."""
        step = self._unrecorded_step
        if step is None:
            return
        self._unrecorded_step = None
        layout = {"backend": run.config.backend.name, "ranks": run.world.size, "precision": run.precision}

        def write() -> None:
            record_start(self._folder, step, layout)
            write_config(self._folder, to_json(run.config))

        self._in_folder(write)
