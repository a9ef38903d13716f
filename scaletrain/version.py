import platform
from contextlib import suppress
from functools import cache
from importlib import metadata

VERSION = "0.1.0"


@cache
def libraries() -> dict[str, str]:
    versions = {"scaletrain": VERSION, "python": platform.python_version()}
    for name in ("torch", "accelerate", "deepspeed", "safetensors", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
