"""Tells a run's own checkpoints from those of its copies, and from those of other runs with the same name."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.folder.lineage import Saved
from scaletrain.checkpoint.folder.store import Store
from scaletrain.config.loading import differences
from scaletrain.errors import ScaletrainError, UsageError

_DEFINING_KEYS = ("task", "task_args", "seed", "batch_size", "optimizer", "optimizers", "weights", "resume_from")
_KEYS_OF_ONE_START = ("output_dir", "stop_at_step", "max_minutes")


@dataclass(frozen=True)
class Identity:
    """What a start knows about itself before it has read any checkpoint."""

    folder: Path  # absolute, with links resolved
    config: dict[str, Any]
    fingerprint: str | None  # of the task's code

    @classmethod
    def of(cls, saved: Saved) -> "Identity":
        """The identity of the start that wrote `saved`."""
        fingerprint = None
        if saved.origin:
            fingerprint = saved.origin.fingerprint
        return cls(saved.folder, saved.config, fingerprint)

    def differences(self, saved: Saved) -> list[str]:
        """How the training that wrote `saved` differs from this one."""
        found = self._changed_settings(saved)
        theirs = Identity.of(saved).fingerprint
        if theirs and self.fingerprint and theirs != self.fingerprint:
            found.append("the task's code differs")
        return found

    def is_copy(self, store: Store, newest: Saved) -> bool:
        """Whether the folder is a copy of the run that saved `newest`, and not that run, moved or not."""
        if newest.folder == self.folder:
            return False
        inode = self.folder.stat().st_ino
        if not self.lives_elsewhere(newest):
            renamed = newest.origin is None or newest.origin.inode == inode
            # A move to another disk looks like a copy from a disk that is out of sight. Copies are made to differ.
            return not renamed and bool(self._changed_settings(newest))
        if Store(newest.folder).folder.resolve() == store.folder.resolve():
            raise UsageError(
                f"{store.folder} leads to the checkpoints of the run in {newest.folder}, and two runs can't share "
                "them. Copy the files instead of the link (cp -rL), or choose a new output_dir and set resume_from."
            )
        # `newest` may have come from the mirror, into a folder that has saved for this run before.
        for saved in store.all_saved():
            saved_here = saved.run_id == newest.run_id and saved.folder == self.folder
            if saved_here and saved.origin and saved.origin.inode == inode:
                return False
        return True

    def lives_elsewhere(self, saved: Saved) -> bool:
        """Whether `saved` was written in another folder, which still holds that run."""
        if saved.folder == self.folder or not os.path.isdir(saved.folder):
            return False
        try:
            theirs = Store(saved.folder).newest()
        except (OSError, ScaletrainError):
            return True  # someone else's, most likely
        return theirs is not None and theirs.run_id == saved.run_id

    def branches_from(self, restored: Saved) -> bool:
        """Whether a folder that was filled from the mirror is an experiment beside that run, and not its next node."""
        theirs = {key: value for key, value in restored.config.items() if key not in _KEYS_OF_ONE_START}
        ours = {key: self.config.get(key) for key in theirs}
        return self.lives_elsewhere(restored) and any(differences(theirs, ours))

    def can_catch_up(self, local: Saved, mirrored: Saved) -> bool:
        """Whether `mirrored` is how this folder's run went on, on another node."""
        if not mirrored.follows(local):
            return False
        if mirrored.folder == self.folder:
            return True
        return not self.differences(mirrored) or not Identity.of(local).differences(mirrored)

    def wrote_here(self, saved: Saved) -> bool:
        """Whether `saved` is known to have been written in this folder."""
        # Earlier releases recorded only output_dir, and every project may have a runs/first.
        certain = saved.origin is not None or Path(str(saved.config.get("output_dir"))).expanduser().is_absolute()
        return certain and saved.folder == self.folder

    def objections(self, mirrored: Saved) -> list[str]:
        """Why a folder without checkpoints must not take over the run that saved `mirrored`."""
        if self.wrote_here(mirrored):
            return []
        found = self.differences(mirrored)
        if self._has_same_name(mirrored) and self.lives_elsewhere(mirrored):
            found.append("it belongs to another project")
        return found

    def _has_same_name(self, saved: Saved) -> bool:
        return Path(str(saved.config.get("output_dir"))) == Path(self.config["output_dir"])

    def _changed_settings(self, saved: Saved) -> list[str]:
        theirs = {key: saved.config.get(key) for key in _DEFINING_KEYS}
        ours = {key: self.config.get(key) for key in _DEFINING_KEYS}
        if self._has_same_name(saved):  # another node may have the project at another path
            for settings in (theirs, ours):
                if settings["task"]:
                    settings["task"] = os.path.basename(settings["task"])
        return list(differences(theirs, ours))
