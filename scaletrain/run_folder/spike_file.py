"""spikes.json, which shows a run's skips and rollbacks, and holds a rollback until the next checkpoint does."""

from pathlib import Path

from scaletrain.checkpoint.disk import keep_copy, write_text
from scaletrain.spikes.record import SPIKES, Rollback, SpikeRecord, read_record


def write_record(run: Path, record: SpikeRecord) -> None:
    write_text(run / SPIKES, record.model_dump_json(indent=2) + "\n")


def unsaved_rollbacks(run: Path, saved: SpikeRecord, step: int) -> list[Rollback]:
    """The rollbacks that the checkpoint of `step` lacks, if the run had gone back to it when it stopped.

    A start from a later checkpoint meets the same spike again, and decides as before.
    """
    written = read_record(run)
    if written is None:
        return []
    known = len(saved.rollbacks)
    later = written.rollbacks[known:]
    if later and written.rollbacks[:known] == saved.rollbacks and step <= later[-1].to:
        return later
    return []


def has_rolled_back_under(resume_from: str, run: Path, newest_step: int) -> bool:
    """Whether a start with this `resume_from` has rolled back, and saved nothing since that would show it."""
    written = read_record(run)
    if written is None or not written.rollbacks:
        return False
    last = written.rollbacks[-1]
    return last.resume_from == resume_from and newest_step <= last.to


def settle_record(run: Path, record: SpikeRecord, keep_old: bool) -> None:
    """Make the file say what the run has done on its way to the step that it starts from."""
    written = read_record(run)
    if written == record or (written is None and record.is_empty):
        return
    if keep_old or written is None:
        keep_copy(run / SPIKES, f"superseded-{SPIKES}")
    if record.is_empty:
        (run / SPIKES).unlink()
    else:
        write_record(run, record)
