"""Names a run's task in its checkpoints, so that a later start can tell whether it has the same one."""

import hashlib
import inspect
from pathlib import Path

from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.config.schema import Config
from scaletrain.task import Task


def task_name(task: Task) -> str:
    """Such as "task.py:MyTask". It is the same wherever the project lies, and however the file was run."""
    kind = type(task)
    file = _file_of(kind)
    if file is None:
        return f"{kind.__module__}:{kind.__qualname__}"
    return f"{file.name}:{kind.__qualname__}"


def task_fingerprint(config: Config, given: Task | type[Task] | None) -> str | None:
    """A hash of the task's name and file, if it has a file. It imports nothing, since the seed isn't known yet."""
    file, name = _file_and_name(config, given)
    if file is None:
        return None
    try:
        return hashlib.sha256(name.encode() + file.read_bytes()).hexdigest()[:16]
    except OSError:
        return None


def other_task(saved: Saved, name: str, reference: str | None, fingerprint: str | None) -> str | None:
    """The name of the task that trained `saved`, unless it is today's. An edit of the task's file is no change."""
    earlier_reference = saved.config.get("task")
    if not saved.origin:  # only the config's `task` was recorded
        if earlier_reference and _class_name(earlier_reference) != _class_name(name):
            return earlier_reference
        return None
    if saved.origin.task != name:
        return saved.origin.task
    named_otherwise = earlier_reference and reference and earlier_reference != reference
    if named_otherwise and saved.origin.fingerprint != fingerprint:
        return earlier_reference
    return None


def _file_and_name(config: Config, given: Task | type[Task] | None) -> tuple[Path | None, str]:
    if isinstance(given, type):
        return _file_of(given), given.__qualname__
    if given is not None:
        return _file_of(type(given)), type(given).__qualname__
    location, _, name = (config.task or "").rpartition(":")
    if location.endswith(".py"):
        return Path(location), name
    return None, name


def _class_name(reference: str) -> str:
    return reference.replace(":", ".").rpartition(".")[2]


def _file_of(kind: type) -> Path | None:
    try:
        return Path(inspect.getfile(kind))
    except (TypeError, OSError):  # a notebook's class has none
        return None
