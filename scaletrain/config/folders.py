"""A run's folder in place of a config, and the names of the logs in it."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scaletrain.config.files.reading import read_config
from scaletrain.config.urls import password_is_hidden
from scaletrain.errors import UsageError

METRICS = "metrics.jsonl"
STARTS = "starts.jsonl"


def read_run(folder: Path) -> dict[str, Any]:
    """The settings that go on with the run in `folder`, wherever it was trained and has been moved to."""
    if (folder / "manifest.json").is_file():
        raise UsageError(
            f"{folder} is a checkpoint. Name its run's folder, and add --checkpoint {folder} to evaluate this "
            f"step, or --set resume_from={folder} to train from it."
        )
    config_file = folder / "config.json"
    if not os.path.lexists(folder / "checkpoints") and not (folder / METRICS).exists():
        fix = "Name a run's folder, or a JSON or YAML file."
        for file in (folder / "config.yaml", config_file):
            if file.is_file():
                fix = f"Name {file} itself."
        raise UsageError(f"{folder} is a folder, but no run has been started in it. {fix}")
    saved = _config_of_newest_checkpoint(folder)
    try:
        settings = read_config(config_file).values
    except UsageError:
        if saved is None or _has_content(config_file):
            raise
        settings = saved
    if saved is not None:
        # The one that the run has gone on from already. Any other would rewind it.
        settings["resume_from"] = saved.get("resume_from")
    project = _working_folder(folder, settings.get("output_dir"))
    if project is not None and project != Path.cwd():
        _rebase_paths(settings, project)
    return settings | {"output_dir": str(folder)}


def require_password(mirror: str) -> None:
    """Refuse a mirror's URL that was read back from a run's files, which hide its secrets."""
    if password_is_hidden(mirror):
        raise UsageError(
            f"checkpoint.mirror is {mirror}, since a run's files don't keep the password. Give the whole URL again "
            "with --set checkpoint.mirror=URL, or go on without a mirror with --set checkpoint.mirror=null."
        )


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _config_of_newest_checkpoint(folder: Path) -> dict[str, Any] | None:
    manifests = sorted(folder.glob("checkpoints/step-*/manifest.json"), key=lambda path: (len(str(path)), path))
    for path in reversed(manifests):
        try:
            return dict(json.loads(path.read_bytes())["config"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            continue  # the resume names the damage
    return None


def _working_folder(folder: Path, output_dir: Any) -> Path | None:
    """Where the run's relative paths start from, if its own output_dir shows that."""
    if not isinstance(output_dir, str) or Path(output_dir).expanduser().is_absolute():
        return None
    tail = Path(output_dir).parts
    parts = Path(os.path.abspath(folder)).parts
    depth = len(parts) - len(tail)
    if depth > 0 and parts[depth:] == tail:
        return Path(*parts[:depth])
    return None


def _rebase_paths(settings: dict[str, Any], project: Path) -> None:
    """From another working folder, these would name another project's task and a new mirror."""
    relocate_code(settings, project, lambda file: (project / file).is_file())
    checkpoint = settings.get("checkpoint")
    if isinstance(checkpoint, dict):
        mirror = checkpoint.get("mirror")
        if isinstance(mirror, str) and (project / mirror).is_dir():
            checkpoint["mirror"] = str(project / mirror)


def relocate_code(settings: dict[str, Any], folder: Path, is_there: Callable[[str], bool]) -> None:
    """Point the `file.py:Class` of the task and of each callback into `folder`, if its file `is_there`."""

    def relocated(reference: Any) -> Any:
        if isinstance(reference, list):
            return [relocated(item) for item in reference]
        if isinstance(reference, dict) and "type" in reference:
            return reference | {"type": relocated(reference["type"])}
        if isinstance(reference, str):
            file = reference.rpartition(":")[0]
            if file.endswith(".py") and is_there(file):
                return str(folder / reference)
        return reference

    for key in ("task", "callbacks"):
        if key in settings:
            settings[key] = relocated(settings[key])
