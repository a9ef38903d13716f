"""Starts a run from another trainer's checkpoint: its optimizer state and step, once the models have its weights."""

import logging
import math
from contextlib import closing, suppress
from pathlib import Path

from scaletrain.checkpoint.folder.layout import step_of
from scaletrain.checkpoint.imported.mapping import OptimizerMapping
from scaletrain.checkpoint.imported.matching import Matcher
from scaletrain.checkpoint.imported.source import Entry
from scaletrain.checkpoint.imported.trainers import find_source, open_source
from scaletrain.config.schema import Config
from scaletrain.data.feed import Feed
from scaletrain.data.order import Position
from scaletrain.errors import UsageError, abridge
from scaletrain.optim.imported_state import changed_settings, import_state, state_misfit
from scaletrain.optim.optimizer_state import traits_by_parameter
from scaletrain.train_module.module import TrainModule
from scaletrain.train_module.state import TrainState

log = logging.getLogger("scaletrain")

_WITHOUT_STATE = 'add "resume_mapping": {"optimizer_state": false} to take only the weights and the step'


def refuse_writing_to_source(config: Config) -> None:
    """Precedes the first write to the run's folder, which is its lock."""
    if config.resume_from is None:
        return
    source = None
    with suppress(OSError):  # a run that has gone on from it no longer needs to read it
        source = find_source(Path(config.resume_from).expanduser())
    if source is None:
        return
    source = source.resolve()
    run = Path(config.output_dir).expanduser().resolve()
    passes_for_ours = source.parent == (run / "checkpoints").resolve() and step_of(source.name) is not None
    if run.is_relative_to(source) or passes_for_ours:
        raise UsageError(f"A run in {run} would change the checkpoint {source}. Choose another output_dir.")


class Import:
    """Every rank has one, and reads the source for itself.

    Attributes:
        weights: What the models take their first weights from, as they are built.
    """

    def __init__(self, path: Path, config: Config) -> None:
        self._config = config
        self._mapping = config.resume_mapping
        self._source = open_source(path)
        if self._mapping.optimizer_state and not self._source.optimizers:
            raise self._refusal(
                f"it holds no optimizer state. If it never had any, {_WITHOUT_STATE}, or start anew with `weights`"
            )
        self._step, self._step_origin = self._find_step()
        self.weights = Matcher(self._source, self._mapping.models)

    def finish(self, module: TrainModule, state: TrainState, feed: Feed) -> None:
        """Load the optimizers, move to the step, and say what has come over."""
        entries: dict[str, Entry] = {}
        notes: list[str] = []
        if self._mapping.optimizer_state:
            entries, notes = self._optimizer_states(module)
        for updater in module.updaters.values():
            import_state(updater, entries)
        _move_to(self._step, state, feed)
        log.info(self._summary(module, state, notes))
        _warn_of_optimizers(module, state, entries)
        self._warn_of_progress(state, feed)

    def _find_step(self) -> tuple[int, str]:
        source = self._source
        if self._mapping.step is not None:
            return self._mapping.step, "resume_mapping"
        if source.step is not None:
            return source.step, source.step_origin
        counts = source.update_counts
        fault = "it doesn't record its step"
        if source.step_doubt:
            fault = f"its step is in doubt: {source.step_doubt}"
        elif len(counts) == 1:
            return counts[0], "the optimizer's count of its updates"
        elif counts:
            fault += f", and its optimizers have made {' and '.join(map(str, counts))} updates"
        raise self._refusal(f'{fault}. Give the global batches that it has trained on: "resume_mapping": {{"step": N}}')

    def _optimizer_states(self, module: TrainModule) -> tuple[dict[str, Entry], list[str]]:
        """By parameter, and a note on how each stored optimizer's were told."""
        parts = [traits_by_parameter(updater) for updater in module.updaters.values()]
        settings = {key: traits.settings for part in parts for key, traits in part.items()}
        mapping = OptimizerMapping(self.weights, parts, settings, self._mapping.optimizers)
        entries = mapping.states()
        strangers = [key.removeprefix("/") for key in entries if key.startswith("/")]
        if strangers and not self._mapping.models:
            raise self._refusal(
                f"it also trained {abridge(strangers, 3)}, which no model here has. Add them to the task. "
                "To go on without them, give each model's prefix in resume_mapping.models"
            )
        for updater in module.updaters.values():
            misfit = state_misfit(updater, entries)
            if misfit:
                raise self._refusal(f"{misfit}. Set optimizer.type and its arguments as they were, or {_WITHOUT_STATE}")
        return entries, mapping.notes

    def _summary(self, module: TrainModule, state: TrainState, notes: list[str]) -> str:
        source = self._source
        lines = [f"Resumed from {source.path} ({source.kind}) at step {state.step}.", "  Came over:"]
        lines.append(f"    the step, from {self._step_origin}")
        for name, match in self.weights.matches.items():
            under = f", from under {match.prefix!r}" if match.prefix else ""
            lines.append(f"    the weights of {name}: {len(match.tensors)} tensor(s){under}")
        lines += [f"    optimizer state, from {note}" for note in notes]

        lines.append("  Didn't come over:")
        position = state.position
        lines.append(
            f"    the data position. The run goes on where {state.step} steps of its own order end: "
            f"epoch {position.epoch + 1}, example {position.offset}"
        )
        if not self._mapping.optimizer_state:
            lines.append("    optimizer state, as resume_mapping asks")
        if source.left_behind:
            unused = abridge(list(dict.fromkeys(source.left_behind)), 8)
            lines.append(f"    {unused}. Schedules and randomness follow from the config and the step")
        for name, match in self.weights.matches.items():
            if match.kept:
                lines.append(f"    {abridge(match.kept, 2)} of {name}, which have the task's own weights")
        strangers = self.weights.strangers()
        if strangers:
            lines.append(f"    {abridge(strangers, 3)}, which belong to no trained model here")
        for name in sorted(module.models.trained.keys() - self.weights.matches.keys()):
            lines.append(f"    the teacher {name}, which starts as a copy of the imported weights")
        if self._config.ema:
            lines.append("    the EMA, which starts from the imported weights")
        return "\n".join(lines)

    def _warn_of_progress(self, state: TrainState, feed: Feed) -> None:
        counts = self._source.update_counts
        if self._mapping.step is None and counts and state.step not in counts:
            log.warning(
                "The checkpoint is of step %d, and its optimizer state is of %s updates. That is right if some were "
                "skipped, as under fp16. If it counted micro-batches, set resume_mapping.step, and a new output_dir.",
                state.step,
                " and ".join(map(str, counts)),
            )
        theirs = self._source.epochs
        steps_per_epoch = feed.steps_until(1, Position(0, 0, 0))
        if theirs and steps_per_epoch and not math.isclose(theirs, state.step / steps_per_epoch, rel_tol=0.05):
            log.warning(
                "%d steps were %.3g epochs there, and are %.3g here. Is the dataset the same, and batch_size the "
                "batch of all devices together, accumulation included?",
                state.step,
                theirs,
                state.step / steps_per_epoch,
            )
        if not state.steps_left:
            log.warning("No steps are left. `steps` and `epochs` count from the start of the other trainer's run.")

    def _refusal(self, fault: str) -> UsageError:
        return UsageError(f"Can't resume from {self._source.path}: {fault}.")


def _warn_of_optimizers(module: TrainModule, state: TrainState, entries: dict[str, Entry]) -> None:
    trained = set()
    for name, updater in module.updaters.items():
        trained.update(updater.engine.trainable)
        for change in changed_settings(updater, entries, state.step, state.total_steps):
            log.warning("The optimizer of %s goes on with the config's settings: %s.", name, change)
    if entries.keys() - trained:
        dropped = abridge(sorted(key.removeprefix("/") for key in entries.keys() - trained), 3)
        log.warning("The optimizer state of %s is left behind, since they aren't trained here.", dropped)
    if entries and trained - entries.keys():
        fresh = abridge(sorted(trained - entries.keys()), 3)
        log.warning("The checkpoint has no optimizer state for %s, so theirs starts afresh.", fresh)


def _move_to(step: int, state: TrainState, feed: Feed) -> None:
    """To where this run would stand after `step` steps of its own. A stream shows that only as it is read."""
    steps_per_epoch = feed.steps_until(1, state.position)
    if steps_per_epoch:
        epoch, steps = divmod(step, steps_per_epoch)
        state.move_to(step, Position(epoch, steps * feed.loading.batch_size, state.position.seed), state.place)
        return
    log.info("Reading the stream past the %d batches that are done.", step)
    with closing(feed.batches(state.position, state.place, step)) as batches:
        for batch in batches:
            state.advance(batch)
