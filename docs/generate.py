"""Rewrites the tables of config.md from the schema: `python docs/generate.py`."""

import json
import re
from pathlib import Path

from scaletrain.config import schema
from scaletrain.config.reference.meanings import meanings

PAGE = Path(__file__).with_name("config.md")


def table(name: str) -> str:
    section = getattr(schema, name)
    texts = meanings(section)
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in section.model_fields.items():
        plain = field.default is not None and not isinstance(field.default, schema.Section)
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`" if plain else ""
        meaning = texts.get(key) if plain or field.is_required() else texts.get(key, f"See [below](#{key}).")
        assert meaning, f"{name}.{key} has no docstring"
        rows.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


def generated() -> str:
    return re.sub(r"(<!-- (\w+) -->\n)(?:\|.*\n)*", lambda match: match[1] + table(match[2]), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(generated())
