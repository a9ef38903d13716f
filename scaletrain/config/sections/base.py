"""What the config's sections are made of."""

import os
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from scaletrain.errors import suggest


def whole_number(value: Any) -> Any:
    """An int in place of a float such as 1e3. Anything else is left for the schema to judge."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def path_text(value: Any) -> Any:
    """Text in place of a path object."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def listed(value: Any) -> Any:
    """A list in place of a single name, a single number or a tuple."""
    if type(value) in (str, int, float):
        return [value]
    if isinstance(value, tuple):
        return list(value)
    return value


def bare_name(name: str) -> str:
    """`name` in lower case and without separators, for comparing spellings."""
    return re.sub(r"[-_ ]", "", name.lower())


def choice(value: Any, choices: tuple[str, ...]) -> Any:
    """The choice that `value` spells, whatever its letter case and hyphens."""
    if not isinstance(value, str):
        return value
    for known in choices:
        if bare_name(known) == bare_name(value):
            return known
    raise ValueError(f"{value!r} is unknown. {suggest(value, choices)}")


def spelled(*choices: str) -> BeforeValidator:
    """A validator that takes any spelling of one of `choices`."""
    return BeforeValidator(lambda value: choice(value, choices))


Natural = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(whole_number)]
Amount = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Direction = Annotated[Literal["min", "max"], spelled("min", "max")]
Names = Annotated[list[str], Field(min_length=1), BeforeValidator(listed)]
PathText = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$"), BeforeValidator(path_text)]


class Section(BaseModel):
    """The base of the config and each of its sections: strict about types, and closed to unknown keys."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    shorthand: ClassVar[str | None] = None  # the key that a bare value stands for, as in "backend": "fsdp"

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        bare = isinstance(value, str | os.PathLike) or type(value) in (int, float) or callable(value)
        if cls.shorthand and bare:
            return {cls.shorthand: value}
        return value

    def _only(self, allowed: set[str], owner: str) -> None:
        """Refuse any key outside `allowed` that differs from its default."""
        for key, spec in type(self).model_fields.items():
            if key not in allowed and getattr(self, key) != spec.default:
                raise ValueError(f"{key!r} does not apply to {owner}. Remove it.")
