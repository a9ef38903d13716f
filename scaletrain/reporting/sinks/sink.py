"""What every experiment tracker's sink offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from scaletrain.config.schema import Config

# How a start has ended. One that is "stopped" was interrupted or pruned, or is about to go back some steps.
Ending = Literal["finished", "stopped", "failed"]


class Sink(ABC):
    """Sends rows of the metrics log, and their samples, to one experiment tracker.

    It is built in the training thread, and its methods run in a thread of its own. `step` is where the run goes on
    from, which may lie before rows that the tracker has. One process may build several sinks for one run, in turn.

    Attributes:
        next_step: The tracker has the rows before this one. Every start offers it all rows from here on.
    """

    next_step = 0

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        self.folder = folder

    def open(self) -> None:  # noqa: B027
        """Precedes the first row. What may wait for a server belongs here."""

    @abstractmethod
    def log(self, row: dict[str, Any]) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Runs when no more rows are waiting, for a sink that sends several at once."""

    def close(self, ending: Ending) -> None:  # noqa: B027
        """Follows the last row."""

    def samples(self, row: dict[str, Any]) -> Iterator[tuple[str, Path]]:
        """The name and file of each sample of the row's step."""
        for path in sorted(self.folder.glob(f"samples/*-{row['step']:08d}.*")):
            yield f"samples/{path.stem.rpartition('-')[0]}", path


def numbers(row: dict[str, Any]) -> dict[str, float]:
    """A row's metrics. The metrics log has None for a value that isn't finite, and trackers want NaN."""
    numbers = {}
    for name, value in row.items():
        if name == "step":
            continue
        if value is None:
            numbers[name] = float("nan")
        else:
            numbers[name] = value
    return numbers
