"""A run's folder over its life: where it starts from, and when it saves."""

import json
import logging
import math
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from scaletrain.checkpoint.claim import claim
from scaletrain.checkpoint.disk import write_text
from scaletrain.checkpoint.mirror import Mirror
from scaletrain.checkpoint.saver import Saver
from scaletrain.checkpoint.store import BEST, Store, step_name
from scaletrain.checkpoint.writer import own_share
from scaletrain.cluster.messages import Message
from scaletrain.cluster.stopping import REASONS, Stopping
from scaletrain.cluster.world import World
from scaletrain.config.jsonfile import read_json
from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.data.order import Position
from scaletrain.errors import UsageError, explained
from scaletrain.reporting.journal import METRICS, encode_row, rows_up_to, sync_metrics
from scaletrain.reporting.starts import record_start
from scaletrain.task import Task
from scaletrain.training.monitors import Record
from scaletrain.training.resume import find_candidates, newest_manifest, resume
from scaletrain.training.run import Run
from scaletrain.training.state import capture

log = logging.getLogger("scaletrain")

_IN_EVERY_RESOLVED_CONFIG = {"steps", "epochs", "stop_at_step", "resume_from", "nonfinite_limit"}
_GRACE_SECONDS = 60.0  # for a save in progress when training fails


class _Flags(NamedTuple):
    stop: int  # an index into REASONS
    overdue: int  # by every_minutes
    writing: int  # the last save, still
    save_ahead: int  # in the background, so its memory is worth getting
    long_steps: int


class Checkpoints:
    def __init__(self, config: Config, world: World, cleanup: ExitStack, task: Task | type[Task] | None = None) -> None:
        self._settings, self._world = config.checkpoint, world
        self._folder = Path(config.output_dir).expanduser()
        self._store = Store(self._folder)
        mirror = Mirror(url, self._folder, config) if (url := self._settings.mirror) else None
        self._mirror = mirror if world.is_main else None
        cleanup.enter_context(claim(self._folder, world))
        world.on_main(self._protect_foreign_config)
        with world.pulse.during("copying the mirror" if mirror else "starting"):
            self._candidates = world.on_main(lambda: find_candidates(config, self._store, self._mirror))
        self._saver = Saver(self._store, self._settings, self._mirror, world, lambda: sync_metrics(self._folder))
        cleanup.callback(self._abandon)
        self._saved_at = time.monotonic()
        self._saved_step: int | None = None
        self._flags: Message | None = None
        self._saved_step_at_sending: int | None = None
        self.resumed_seed = world.on_main(lambda: self._first_seed(config.seed))  # None for a fresh start

    def start(self, run: Run) -> None:
        """Resume if there is anything to resume from. The folder changes only once that has worked."""
        run.before_optimizer_step = self._saver.staging.wait_for_copy
        history = self._folder / METRICS
        if self._candidates:
            checkpoint = resume(run, self._candidates, self._store, self._mirror)
            self._saver.latest, self._saved_step = checkpoint.path, run.step
            if checkpoint.path.parent != self._store.folder:
                history = checkpoint.path.absolute().parent.parent / METRICS
            elif self._mirror:
                self._mirror.submit(checkpoint.path, checkpoint.manifest.milestone)  # in case the last copy failed
        capture(run, milestone=False)  # state that can't be saved should stop the run now, not hours in
        run.journal.last_row = self._world.on_main(lambda: self._rewrite_files(run, history))
        if best := self._world.on_main(lambda: self._settle_best(run)):
            run.monitors.records["best"] = best
        self._saved_at = time.monotonic()

    @property
    def save_seconds(self) -> float:
        return self._saver.seconds

    def after_step(self, run: Run, stopping: Stopping) -> str | None:
        """Save if that is due. Returns why the run must stop here, if it must."""
        settings, last = self._settings, run.step == run.last_step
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
        if self._saved_step != run.step:
            with self._world.pulse.during("saving"):
                self._saver.save(*capture(run, self._settings.is_milestone(run.step)), background=background)
            self._saved_at, self._saved_step = time.monotonic(), run.step

    def keep_as_best(self, run: Run) -> None:
        if not self._saver.pending and self._saver.latest and self._saver.latest.parent != self._store.folder:
            self._saved_step = None  # that checkpoint is another run's
        self.save(run, background=self._settings.background)
        record = run.monitors.records["best"]
        if self._world.is_main:
            with explained(f"write to {self._folder}"):
                self._store.nominate(record.title())
            if self._mirror and (path := self._store.folder / step_name(run.step)).is_dir():
                self._mirror.submit(path, milestone=True)

    def _settle_best(self, run: Run) -> Record | None:
        """best.json is written after a step's evaluation, so it may know more than the checkpoint of that step."""
        record, named = run.monitors.records.get("best"), self._store.best()
        if named.get("step", -1) > run.step or not self._candidates:
            (self._folder / BEST).unlink(missing_ok=True)
        elif record and (named.get("metric"), named.get("mode")) == (record.metric, record.mode):
            record.improves({record.metric: named["value"]}, named["step"], 0.0)
        if record and record.step is not None:
            if not (self._store.folder / step_name(record.step)).is_dir():
                log.warning(
                    "The best checkpoint, of step %d, is not in this folder. The search starts anew.", record.step
                )
                return Record(record.metric, record.mode)
            self._store.nominate(record.title())
        return record

    def finish(self) -> Path:
        """Wait for the last save. Returns the newest checkpoint."""
        with self._world.pulse.during("saving"):
            self._saver.wait()
        assert self._saver.latest is not None
        return self._saver.latest

    def finish_mirror(self, seconds: float) -> None:
        with self._world.pulse.during("copying the mirror"):
            self._world.on_main(lambda: self._finish_mirror(seconds))

    def _background_save_ahead(self, run: Run) -> bool:
        settings = self._settings
        firsts = [settings.every_steps, settings.milestone_every_steps, *settings.milestones]
        firsts.append(settings.every_epochs and run.feed.steps_until(settings.every_epochs, Position(0, 0, 0)))
        soon = settings.every_minutes and time.monotonic() - self._saved_at > 0.9 * 60 * settings.every_minutes
        return settings.background and bool(soon or any(step and step < run.last_step for step in firsts))

    def _first_seed(self, otherwise: int) -> int | None:
        manifest = newest_manifest(self._candidates)
        return manifest.first_seed if manifest else otherwise if self._candidates else None

    def _protect_foreign_config(self) -> None:
        """config.json is about to be replaced, and it may be the user's own, or a pretrained model's."""
        if not (path := self._folder / "config.json").exists():
            return
        try:
            keys = {key.lower() for key in read_json(path)}
        except UsageError:
            keys = set()
        if keys >= _IN_EVERY_RESOLVED_CONFIG:
            return
        if not keys or not keys <= Config.model_fields.keys():
            raise UsageError(
                f"{path} is not a scaletrain config, and a run would replace it. Choose another output_dir."
            )
        with explained(f"write to {self._folder}"):
            shutil.copy(path, copy := self._folder / "config.original.json")
        log.warning("%s will be replaced by the resolved config. A copy is kept as %s.", path, copy.name)

    def _finish_mirror(self, seconds: float) -> None:
        if self._mirror and (latest := self._saver.latest):
            if latest.parent == self._store.folder:
                self._mirror.submit(latest, milestone=True)  # again, for the last metrics or in case it failed
            self._mirror.finish(seconds)
            self._saver.prune()  # the ones that were kept while they were being copied

    def _abandon(self) -> None:
        try:
            self._saver.wait(_GRACE_SECONDS)
        except Exception as error:
            log.warning("The save in progress failed as well: %s", error)

    def _rewrite_files(self, run: Run, history: Path) -> dict[str, Any]:
        """Write config.json, and cut the metrics back to the step that the run starts from. Returns the last row."""
        metrics = self._folder / METRICS
        with explained(f"write to {self._folder}"):
            rows = rows_up_to(history, run.step) if self._candidates else []
            text = "".join(map(encode_row, rows))
            # Rows that a crash left ahead of the checkpoint are about to be written again. Others may not be.
            rewound = run.config.resume_from or not self._candidates
            if rewound and metrics.exists() and metrics.read_bytes() not in (b"", text.encode()):
                shutil.copy(metrics, self._folder / f"superseded-{METRICS}")
            write_text(metrics, text)
            if run.step < run.last_step:
                layout = {"backend": run.config.backend.name, "ranks": run.world.size, "precision": run.precision}
                record_start(self._folder, run.step, layout)
            write_text(self._folder / "config.json", json.dumps(to_json(run.config), indent=2) + "\n")
        return rows[-1] if rows else {}
