"""Rewrites the tables of config.md from the schema: `python docs/generate.py`."""

import ast
import inspect
import json
import re
from itertools import pairwise
from pathlib import Path

from scaletrain.config import schema

PAGE = Path(__file__).with_name("config.md")


def table(name: str) -> str:
    section, meanings = getattr(schema, name), {}
    for kind in (kind for kind in reversed(section.__mro__) if kind.__module__.startswith(schema.__package__)):
        for key, text in pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
            if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr):
                meanings[key.target.id] = " ".join(text.value.value.split())
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in section.model_fields.items():
        plain = field.default is not None and not isinstance(field.default, schema.Section)
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`" if plain else ""
        meaning = meanings.get(key) if plain or field.is_required() else meanings.get(key, f"See [below](#{key}).")
        assert meaning, f"{name}.{key} has no docstring"
        rows.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


def generated() -> str:
    return re.sub(r"(<!-- (\w+) -->\n)(?:\|.*\n)*", lambda match: match[1] + table(match[2]), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(generated())
