"""A run's folder over its life: locking it, resuming from it, and saving into it."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from scaletrain.backends import Engine
from scaletrain.checkpoint.disk import keep_copy, write_text
from scaletrain.checkpoint.folder.identity import Identity
from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.folder.run_lock import run_lock
from scaletrain.checkpoint.folder.store import Store
from scaletrain.checkpoint.manifest import Origin
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.saver import Saver
from scaletrain.checkpoint.writer import own_share
from scaletrain.config.folders import METRICS, STARTS
from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.data.lookup.beginning import Beginning
from scaletrain.distributed.heartbeat import Phase
from scaletrain.distributed.world import World
from scaletrain.errors import explained
from scaletrain.launch.sweeps import new_run_id
from scaletrain.reporting.metrics.log import sync_metrics
from scaletrain.reporting.metrics.record import Record
from scaletrain.reporting.metrics.starts import with_this_start
from scaletrain.run_folder.descent import Descent, return_to
from scaletrain.run_folder.importing import refuse_writing_to_source
from scaletrain.run_folder.resume import Resume
from scaletrain.run_folder.run_files import has_config, refuse_foreign_config, rewrite_metrics, write_config
from scaletrain.run_folder.snapshots import Snapshots
from scaletrain.run_folder.spike_file import settle_record, unsaved_rollbacks, write_record
from scaletrain.run_folder.starting_point import StartingPoint, find_starting_point
from scaletrain.run_folder.task_identity import task_fingerprint, task_name
from scaletrain.spikes.guard import SpikeGuard
from scaletrain.task import Task
from scaletrain.train_module.state import TrainState

log = logging.getLogger("scaletrain")

T = TypeVar("T")

_GRACE_SECONDS = 60.0  # for a save in progress when training fails


class RunFolder:
    """Every rank has one, and calls each method. Rank 0 alone reads and changes the folder, and tells the others.

    `task` is what `st.train` was given. It is neither built nor imported here.

    Attributes:
        resumed_seed: The run's first seed, or None for a fresh start.
        foreign: Another trainer's checkpoint, if this start is to import one.
        saved_step: The step of the last save, which may still be in progress.
        saved_at: When that began, or else this start, by `time.monotonic`.
    """

    def __init__(self, config: Config, world: World, cleanup: ExitStack, task: Task | type[Task] | None = None) -> None:
        self.path = Path(config.output_dir).expanduser()
        self._config = config
        self._world = world
        self._store = Store(self.path)
        self._identity = Identity(self.path.resolve(), to_json(config), task_fingerprint(config, task))
        self._mirror: Mirror | None = None
        world.on_main(lambda: refuse_writing_to_source(config))
        world.on_main(self._open_mirror)
        cleanup.enter_context(run_lock(self.path, world))
        phase: Phase = "starting"
        if config.checkpoint.mirror:
            phase = "copying the mirror"
        with world.heartbeat.during(phase):
            self._point = self._in_folder(self._find_starting_point)
        self.saver = Saver(self._store, self._mirror, world, lambda: sync_metrics(self.path))
        cleanup.callback(self._abandon)
        self.run_id = self._point.run_id or world.on_main(lambda: new_run_id(world.token))
        self.resumed_seed = self._point.first_seed
        self.foreign = self._point.foreign
        self.saved_step: int | None = None
        self.saved_at = time.monotonic()
        self._start_id = world.token
        self._origin: Origin | None = None
        self._unrecorded_step: int | None = None  # where this start began, until starts.jsonl has it
        self._has_saved = False
        self._resumed: Checkpoint | None = None
        self._damaged: list[Path] = []

    def resume(self, state: TrainState, guard: SpikeGuard, snapshots: Snapshots, engines: Iterable[Engine]) -> None:
        """Load the run's state, if there is any to go on from. The folder doesn't change yet."""
        self._state = state
        self._guard = guard
        self._snapshots = snapshots
        if self._point.candidates:
            resume = Resume(self._config, snapshots, engines, self._world)
            self._resumed = resume.load_first_intact(self._point, self._store, self._mirror)
            self._damaged = list(resume.damaged)
            self.saver.latest = self._resumed.path
            if self._point.in_folder:
                self.saver.latest = self._store.path(state.step)
            self.saved_step = state.step
        snapshots.take(self.run_id)  # state that can't be saved should stop the run now, not hours in

    def begin(self, task: Task, best: Record | None, data: Beginning) -> tuple[dict[str, Any], Record | None]:
        """Bring the folder to the step that the run starts from. Returns its last row of metrics, and its `best`."""
        step = self._state.step
        last_row = self._in_folder(lambda: self._settle_files(task))
        best = self._in_folder(lambda: self._settle_best(best))
        self._settle_spikes()
        self._unrecorded_step = step
        self._beginning = data
        if self._resumed is None:
            self.record_start()
        elif self._mirror and self._point.in_folder:  # in case the last copy failed, or this start is a rewind
            self._mirror.submit(self._store.path(step), milestone=True)
        self._resumed = None
        self.saved_at = time.monotonic()
        return last_row, best

    def record_start(self) -> None:
        """A resume gets here once it has trained a step, so that config.json never holds values that didn't run."""
        step = self._unrecorded_step
        if step is None:
            return
        self._unrecorded_step = None
        layout = self._snapshots.layout.model_dump(exclude={"micro_batch_size"})
        facts = layout | {"data": self._beginning.model_dump()}

        def write() -> None:
            write_text(self.path / STARTS, with_this_start(self.path, step, facts))
            write_config(self.path, to_json(self._config))

        self._in_folder(write)

    def save(self, background: bool) -> None:
        """Save the present step."""
        step = self._state.step
        self.record_start()
        with self._world.heartbeat.during("saving"):
            snapshot = self._snapshots.take(self.run_id, self._config.checkpoint.is_milestone(step))
            origin = self._origin
            if origin:  # on rank 0
                origin = origin.model_copy(update={"fallback_step": self._guard.fallback_step(step)})
            progress = snapshot.progress.model_copy(update={"origin": origin})
            self.saver.save(snapshot.pieces, snapshot.counters, progress, background)
        self.saved_at = time.monotonic()
        self.saved_step = step
        self._has_saved = True

    def saved_steps(self) -> list[int]:
        """Those of the folder's checkpoints, once the save under way has ended."""
        return self._in_folder(lambda: [saved.step for saved in self._store.all_saved()])

    def fetch_before(self, step: int) -> None:
        """A folder that was restored from the mirror has only its newest checkpoint, and a rollback needs an older."""

        def fetch() -> None:
            if self._mirror:
                self._mirror.fetch_before(step, self._store)

        with self._world.heartbeat.during("copying the mirror"):
            self._in_folder(fetch)

    def go_back_to(self, step: int) -> Path:
        """Set the later checkpoints aside, and return that of `step`, which the next `resume` loads."""

        def set_aside() -> list[Path]:
            if self._mirror:
                self._mirror.finish()  # it may be reading one of them
            keep_copy(self.path / METRICS, f"superseded-{METRICS}")
            self._store.supersede([later for later in self._store.steps() if later > step])
            return self._store.checkpoints()

        with self._world.heartbeat.during("copying the mirror"):
            candidates = self._in_folder(set_aside)
        self._point = StartingPoint(candidates, self._point.first_seed, self.run_id)
        # In a line of descent, a start goes through each step once.
        self._start_id = self._world.on_main(lambda: secrets.token_hex(8))
        return candidates[0]

    def write_spikes(self) -> None:
        self._in_folder(lambda: write_record(self.path, self._guard.record))

    def _settle_spikes(self) -> None:
        record = self._guard.record
        point = self._point
        goes_on = bool(point.candidates) and point.in_folder and not point.named
        if goes_on:
            record.rollbacks += self._in_folder(lambda: unsaved_rollbacks(self.path, record, self._state.step))
        self._in_folder(lambda: settle_record(self.path, record, keep_old=not goes_on))

    def reserve_staging(self) -> None:
        """Get the host memory for a background save ahead of it, so that the save doesn't wait for that."""
        if not self.saver.staging.reserved:
            self.saver.staging.reserve(own_share(self._snapshots.take(self.run_id).pieces))

    @property
    def has_own_checkpoint(self) -> bool:
        """False while the newest is one that `resume_from` names in another run's folder."""
        return self._point.in_folder or self._has_saved

    def mark_best(self, best: Record) -> None:
        """Make the present step's checkpoint the best one."""

        def nominate() -> None:
            path = self._store.path(self._state.step)
            self._store.nominate(best.title())
            if self._mirror and path.is_dir():
                self._mirror.submit(path, milestone=True)

        self._in_folder(nominate)

    def wait_for_save(self) -> Path:
        """Returns the newest checkpoint."""
        with self._world.heartbeat.during("saving"):
            self.saver.wait()
        assert self.saver.latest is not None
        return self.saver.latest

    def finish_mirror(self, seconds: float) -> None:
        with self._world.heartbeat.during("copying the mirror"):
            self._world.on_main(lambda: self._finish_mirror(seconds))

    def _finish_mirror(self, seconds: float) -> None:
        if not self._mirror or not self.saver.latest:
            return
        if self.has_own_checkpoint:
            self._mirror.submit(self.saver.latest, milestone=True)  # again, for the last metrics or in case it failed
        self._mirror.finish(seconds)
        if self._has_saved:
            self.saver.prune()  # the ones that were kept while they were being copied

    def _abandon(self) -> None:
        try:
            self.saver.wait(_GRACE_SECONDS)
        except Exception as error:
            log.warning("The save in progress failed as well: %s", error)

    def _in_folder(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or its error."""

        def explained_action() -> T:
            with explained(f"write to {self.path}"):
                return action()

        return self._world.on_main(explained_action)

    def _open_mirror(self) -> None:
        url = self._config.checkpoint.mirror
        if url:
            self._mirror = Mirror(url, self.path, self._config, self._identity.fingerprint)

    def _find_starting_point(self) -> StartingPoint:
        with explained(f"read {self.path}"):
            refuse_foreign_config(self._store)
            return find_starting_point(self._identity, self._store, self._mirror)

    def _settle_files(self, task: Task) -> dict[str, Any]:
        """Returns the last row of metrics."""
        resumed = None
        history = None
        if self._resumed:
            resumed = Saved.of(self._resumed.manifest)
            history = self._metrics_of(self._resumed.path)
            self._return_to(resumed, self._resumed.path)
        # Rows that a crash left ahead of the checkpoint are about to be written again. Others may not be.
        repeated = resumed is not None and not self._point.named and self._state.steps_left > 0
        last_row = rewrite_metrics(self.path, history, self._state.step, keep_old=not repeated)
        self._settle_descent(task, resumed)
        return last_row

    def _metrics_of(self, checkpoint: Path) -> Path | None:
        if self._point.in_folder:
            return self._store.metrics_of(checkpoint)
        return Store(checkpoint.absolute().parent.parent).metrics_of(checkpoint)

    def _return_to(self, resumed: Saved, checkpoint: Path) -> None:
        config_is_outdated = self._point.fetched or not has_config(self.path)
        if self._point.in_folder:
            config_is_outdated |= self._store.newest() != resumed
            return_to(self._store, resumed, checkpoint, self._damaged)
        if config_is_outdated:
            here = {key: self._identity.config[key] for key in ("output_dir", "resume_from", "checkpoint")}
            write_config(self.path, resumed.config | here)

    def _settle_descent(self, task: Task, resumed: Saved | None) -> None:
        passed_over = []
        if self._mirror:
            passed_over = self._mirror.passed_over
        descent = Descent(self._config, self._identity, self._store, self.run_id, task_name(task))
        self._origin, self.saver.retention = descent.settle(self._start_id, resumed, passed_over)
        if self._mirror:
            self._mirror.retention = self.saver.retention

    def _settle_best(self, record: Record | None) -> Record | None:
        """best.json is written after a step's evaluation, so it may know more than the checkpoint of that step."""
        named = self._store.best()
        if named.get("step", -1) > self._state.step or not self._point.candidates:
            self._store.retire_best()
        elif record and (named.get("metric"), named.get("mode")) == (record.metric, record.mode):
            record.improves({record.metric: named["value"]}, named["step"], 0.0)
        if record is None or record.step is None:
            return record
        if not self._store.path(record.step).is_dir():
            log.warning("The best checkpoint, of step %d, is not in this folder. The search starts anew.", record.step)
            return Record(record.metric, record.mode)
        self._store.nominate(record.title())
        return record
