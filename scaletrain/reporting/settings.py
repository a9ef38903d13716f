"""A stored config as others get to see it: without secrets, and flat."""

import re
from typing import Any

from scaletrain.config.urls import hide_password

_HIDDEN = "***"
# Not every name with "token" in it: `eos_token` and `max_tokens` are settings.
_SECRET_NAME = re.compile(
    r"token|(.*[_-])?(password|passwd|secret|credentials?|authorization"
    r"|(api|access|secret|private)[_-]?key|(hf|hub|api|auth|access|session)[_-]?token)",
    re.IGNORECASE,
)


def without_secrets(value: Any, name: str = "") -> Any:
    """`value` with stars for the passwords in URLs, and for text under a name such as `api_key`."""
    if isinstance(value, dict):
        return {key: without_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, name) for item in value]
    if not isinstance(value, str):
        return value
    if _SECRET_NAME.fullmatch(name):
        return _HIDDEN
    return hide_password(value)


def flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """Each value under its dotted key, such as `optimizer.groups.0.lr`. A list without objects is one value."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict) and value:
            flat |= {f"{name}.{key}": item for key, item in flattened(value).items()}
        else:
            flat[name] = value
    return flat
