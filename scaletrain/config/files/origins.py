"""Which file and line each key of a merged config came from, so that a mistake can name them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from scaletrain.config.files.document import Document, KeyPath, spell_key, spell_path
from scaletrain.errors import UsageError

# A message about a key starts with it, as in "task_args.width: should be..." or "unknown key 'optimizer.lrr'...".
_LEADING_KEY = re.compile(r"(?:unknown|duplicate) key '([^']+)'|([\w.\[\]-]+): |(\w+\.[\w.\[\]-]+) ")


@dataclass(frozen=True)
class _Layer:
    """The keys that one source sets."""

    source: str
    lines: dict[KeyPath, int]
    merges: dict[KeyPath, bool]  # whether each key's value is merged with an earlier layer's, or replaces it

    def decides(self, path: KeyPath) -> KeyPath | None:
        """The key that gives `path` its value: itself, or a list or shorthand on the way to it."""
        for length in range(len(path), 0, -1):
            key = path[:length]
            if key in self.merges and (key == path or not self.merges[key]):
                return key
        return None


@dataclass
class Origins:
    """A config's layers, in the order of their merging. Configs are equal whatever their origins."""

    layers: list[_Layer] = field(default_factory=list, compare=False, repr=False)

    def add(self, layer: dict[str, Any], document: Document) -> None:
        """Note the keys of `layer`, which was read from `document`."""
        lines = {spell_path(path): line for path, line in document.lines.items()}
        self.layers.append(_Layer(document.source, lines, dict(_keys(layer, (), in_list=False))))

    def prefix(self, path: KeyPath) -> str:
        """The start of a message about `path`, such as "run.yaml, line 3: ". It is empty if no file set that key."""
        path = spell_path(path)
        for layer in reversed(self.layers):
            key = layer.decides(path)
            if key is None:
                continue
            if key not in layer.lines:
                return ""
            return f"{layer.source}, line {layer.lines[key]}: "
        if path[:1] == ("compile_options",):  # they may be written under `compile`
            return self.prefix(("compile", *path[1:]))
        return ""

    @contextmanager
    def located(self) -> Iterator[None]:
        """Put the file and line before a UsageError that starts with a key."""
        try:
            yield
        except UsageError as error:
            match = _LEADING_KEY.match(str(error))
            if match:
                path = tuple(re.findall(r"[^.\[\]]+", match[1] or match[2] or match[3]))
                error.args = (self.prefix(path) + str(error),)
            raise


def _keys(value: Any, path: KeyPath, in_list: bool) -> Iterator[tuple[KeyPath, bool]]:
    """Each path in `value`, and whether what is there merges with earlier layers."""
    yield path, isinstance(value, dict) and not in_list
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _keys(item, (*path, spell_key(key)), in_list)
    elif type(value) is list:
        for index, item in enumerate(value):
            yield from _keys(item, (*path, str(index)), in_list=True)
