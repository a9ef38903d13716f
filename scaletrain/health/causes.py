"""Errors that stand for an exception of the user's, on whichever rank or in whichever worker that was raised."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from scaletrain.errors import ScaletrainError

_BUILT_IN_FIELDS = ("errno", "strerror", "filename")


def lineage(error: BaseException) -> list[str]:
    """The names of an exception's class and its bases. Unlike the exception, they can always be sent."""
    if isinstance(error, StopIteration):  # some loop would take it for its end
        return []
    original: type = type(error)
    if isinstance(error, _Both):
        _, original = error.kinds
    return [_name(kind) for kind in original.__mro__ if issubclass(kind, Exception) and kind is not Exception]


def standing_for(
    names: Sequence[str], message: str, base: type[ScaletrainError] = ScaletrainError, cause: Exception | None = None
) -> ScaletrainError:
    """A `base` that is also of the first class in `names` that allows it, so `except ValueError` still catches it."""
    known: dict[str, Any] = {_name(kind): kind for kind in _descendants(Exception)}
    if cause is not None:  # classes that are defined again share a name
        known |= {_name(kind): kind for kind in type(cause).__mro__ if not issubclass(kind, _Both)}
    for name in names:
        if name not in known:
            continue
        with suppress(Exception):  # some classes can't be derived from, or made without their own arguments
            error = _made(base, known[name], message)
            _copy_fields(cause, error)
            return error
    return base(message)


class _Both:
    """A mixin for errors that are of one of our classes and of one of the user's.

    It gives the message as it is, whatever the other class would make of it.
    """

    args: tuple[Any, ...]
    kinds: tuple[type[ScaletrainError], type[Exception]]

    def __str__(self) -> str:
        return self.args[0]

    def __reduce__(self) -> tuple[Any, ...]:
        assert isinstance(self, Exception)
        return standing_for, (lineage(self), str(self), self.kinds[0])


def _made(base: type[ScaletrainError], kind: type[Exception], message: str) -> Any:
    """An error that is both a `base` and a `kind`, of a new class if neither will do."""
    if issubclass(base, kind):
        return base(message)
    if issubclass(kind, base) and kind.__module__ == base.__module__:
        return kind(message)
    bases: tuple[type, ...] = (_Both, base, kind)
    if issubclass(kind, base):
        bases = (_Both, kind)
    both: Any = type(base.__name__, bases, {"__module__": base.__module__, "kinds": (base, kind)})
    error = both.__new__(both)
    error.args = (message,)
    return error


def _copy_fields(cause: Exception | None, error: Exception) -> None:
    if cause is not None:
        vars(error).update({name: value for name, value in vars(cause).items() if name != "exit_code"})
    if isinstance(cause, OSError):
        for name in _BUILT_IN_FIELDS:
            setattr(error, name, getattr(cause, name))


def _descendants(kind: type[Exception]) -> Iterator[type[Exception]]:
    for child in type.__subclasses__(kind):
        if not issubclass(child, _Both):
            yield child
            yield from _descendants(child)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
