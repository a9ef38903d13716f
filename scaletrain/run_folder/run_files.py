"""config.json and metrics.jsonl in a run's folder. What is in their way is kept under another name."""

import filecmp
import json
import logging
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.disk import keep_copy, replacing, write_text
from scaletrain.checkpoint.folder.layout import CONFIG, is_resolved_config
from scaletrain.checkpoint.folder.store import Store
from scaletrain.config.files.document import MAX_BYTES
from scaletrain.config.files.reading import read_config
from scaletrain.config.folders import METRICS
from scaletrain.config.schema import SCHEMA_KEY, Config
from scaletrain.errors import UsageError
from scaletrain.reporting.metrics.history import copy_rows

log = logging.getLogger("scaletrain")


def refuse_foreign_config(store: Store) -> None:
    """A run replaces config.json, and it may be a pretrained model's."""
    path = store.run / CONFIG
    if not _holds_other_text(path):
        return
    has_checkpoints = bool(store.checkpoints())
    try:
        keys = {key.lower() for key in read_config(path).values} - {SCHEMA_KEY}
    except UsageError:
        keys = set()
    users_own = bool(keys) and keys <= Config.model_fields.keys()
    damaged = has_checkpoints and not keys
    if users_own or damaged:
        return
    if has_checkpoints:
        fix = "Move it out of the run's folder"
    else:
        fix = "Choose another output_dir"
    raise UsageError(f"{path} is not a scaletrain config, and a run would replace it. {fix}.")


def has_config(folder: Path) -> bool:
    return bool(_content(folder / CONFIG))


def write_config(folder: Path, config: dict[str, Any]) -> None:
    """Write the resolved config. A config.json that no run wrote is kept as a copy."""
    path = folder / CONFIG
    if _holds_other_text(path):
        copy = keep_copy(path, "config.original.json")
        log.warning("%s is replaced by the resolved config. A copy is kept as %s.", path, copy)
    write_text(path, json.dumps(config, indent=2) + "\n")


def rewrite_metrics(folder: Path, history: Path | None, step: int, keep_old: bool) -> dict[str, Any]:
    """Make metrics.jsonl the rows of `history` up to `step`, and return the last."""
    metrics = folder / METRICS
    with replacing(metrics) as temporary:
        temporary.write_bytes(b"")
        last_row = {}
        if history:
            last_row = copy_rows(history, temporary, step)
        if metrics.exists() and filecmp.cmp(temporary, metrics, shallow=False):
            temporary.unlink()
        elif keep_old:
            keep_copy(metrics, f"superseded-{METRICS}")
    return last_row


def _holds_other_text(path: Path) -> bool:
    content = _content(path)
    return bool(content) and not is_resolved_config(content)


def _content(path: Path) -> bytes:
    """A crash or a full disk can leave a file empty, or filled with zeros."""
    if not path.exists():
        return b""
    with path.open("rb") as file:
        return file.read(MAX_BYTES).strip(b"\0 \t\r\n")
