"""What a config file is parsed into, and the limits that hold in every format."""

from dataclasses import dataclass, field
from typing import Any

from scaletrain.errors import UsageError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

KeyPath = tuple[str, ...]  # such as ("optimizer", "groups", "0", "lr")


@dataclass(frozen=True)
class Document:
    """Plain values, and the line of each key and list item among them. A dict from Python has no lines."""

    values: Any
    source: str = ""
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def lines_of(self, path: KeyPath) -> list[int]:
        """Where `path` is written, in any spelling."""
        wanted = spell_path(path)
        return sorted(line for written, line in self.lines.items() if spell_path(written) == wanted)

    def prefix(self, path: KeyPath) -> str:
        """The start of a message about `path`, such as "run.yaml, line 3: "."""
        lines = self.lines_of(path)
        if lines:
            return f"{self.source}, line {lines[-1]}: "
        if self.source:
            return f"{self.source}: "
        return ""


def spell_key(written: Any) -> str:
    """A key as the schema spells it."""
    return str(written).strip().lower().replace("-", "_")


def spell_path(path: KeyPath) -> KeyPath:
    return tuple(map(spell_key, path))


def duplicate_key(source: str, key: str, line: int, first_line: int) -> UsageError:
    return UsageError(f"{source}, line {line}: duplicate key {key!r}, already on line {first_line}. Keep one.")
