"""The version of scaletrain, and those of the libraries that it runs on."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata

VERSION = "0.1.0"


@cache
def libraries() -> dict[str, str]:
    """Versions by name, of Python and of the libraries that are installed."""
    versions = {"scaletrain": VERSION, "python": platform.python_version()}
    for name in ("torch", "accelerate", "deepspeed", "safetensors", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
