"""Names and values in the form that MLflow accepts."""

import json
import re
import zlib
from typing import Any

_NAME_BYTES = 200  # of MLflow's 250 characters, which a file store must also fit into a file's name
_VALUE_CHARACTERS = 5000  # every store takes as many, for a parameter and for a tag


def accepted_name(name: str, as_file: bool = False) -> str:
    """`name` itself if MLflow takes it. Otherwise it is mended, and ends in a checksum that keeps it distinct.

    With `as_file`, it is for a store that keeps it as a path. There "net/loss/web" can't stand beside "net/loss".
    """
    parts = re.sub(r"[^/\w.\- :]", "_", name).split("/")
    parts = [re.sub(r"^\.+|^$", "_", part) for part in parts]
    if as_file and len(parts) > 2:
        parts = [parts[0], ".".join(parts[1:])]
    mended = "/".join(parts).encode()[:_NAME_BYTES].decode(errors="ignore")
    if mended == name:
        return name
    checksum = zlib.crc32(name.encode(errors="backslashreplace"))
    return f"{mended}-{checksum:08x}"


def accepted_value(value: Any) -> str:
    """Text as it is, and anything else as JSON. What is too long is cut."""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return value.encode(errors="backslashreplace").decode()[:_VALUE_CHARACTERS]
