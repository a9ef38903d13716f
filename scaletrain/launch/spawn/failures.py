"""Carries a rank's exception to the caller, with its class, its attributes and its traceback."""

import io
import os
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from scaletrain.errors import ScaletrainError
from scaletrain.launch.spawn.pickling import received_classes

_WATCHDOG_MARKS = ("told", "summary", "secondhand")  # they mean something in a rank only


class RankTraceback(Exception):
    """The `__cause__` of an exception that a rank raised. Its message is the traceback there."""


@dataclass(frozen=True)
class Failure:
    """An exception as plain data. Its parts are pickled apart, so that one which can't be takes no other with it."""

    message: str
    trace: str
    secondhand: bool  # it only says that another rank has failed
    name: str
    whole: bytes
    classes: list[bytes]  # its own, and then the bases
    args: bytes
    attributes: dict[str, tuple[bytes, str]]  # each pickled, and as its repr

    def exception(self, rank: int, classes: Sequence[type]) -> BaseException:
        """The same exception in the caller, whose `classes` the ranks have copies of."""
        error = self._unpickled(classes)
        if error is None:
            error = self._rebuilt(classes)
        for name in _WATCHDOG_MARKS:
            vars(error).pop(name, None)
        if not isinstance(error, KeyboardInterrupt):
            error.__cause__ = RankTraceback(f"on rank {rank}\n{self.trace.rstrip()}")
        return error

    def _unpickled(self, classes: Sequence[type]) -> BaseException | None:
        """Unpickling calls the constructor with the message. One that takes something else fails, or garbles it."""
        with suppress(Exception):
            error = _loads(self.whole, classes)
            if error is not None and str(error) == self.message:
                return error
        return None

    def _rebuilt(self, classes: Sequence[type]) -> BaseException:
        """Without the constructor. An attribute that can't be unpickled arrives as its repr."""
        args = _loads(self.args, classes, otherwise=(self.message,))
        for kind in self._kinds(classes):
            with suppress(Exception):
                error = kind.__new__(kind, *args)
                error.args = args
                for name, (value, text) in self.attributes.items():
                    vars(error)[name] = _loads(value, classes, otherwise=text)
                if str(error) == self.message:
                    return error
        return ScaletrainError(f"{self.name}: {self.message}")

    def _kinds(self, classes: Sequence[type]) -> Iterator[Any]:
        """Its own class. Then namesakes that derive from it or from a base, for a class that only the rank has."""
        yield _loads(self.classes[0], classes)
        message = self.message
        for pickled in self.classes:
            with suppress(Exception):
                base = _loads(pickled, classes)
                yield type(self.name, (base,), {"__module__": "rank", "__str__": lambda _: message})


def failure_of(error: BaseException) -> Failure:
    """Call this where `error` was raised."""
    forked = getattr(error, "forked_failure", None)
    if forked:
        return forked
    secondhand = getattr(error, "secondhand", None)
    if secondhand is None:  # no watchdog has judged it
        secondhand = isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo" in str(error))
    if getattr(error, "stands_for_cause", False):
        error = error.__cause__ or error
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, SystemExit):  # it would end the caller, perhaps with the code of a success
        error = ScaletrainError(
            f"rank {os.environ.get('RANK', 0)} called sys.exit({error.code!r}) before the run had ended. "
            "To end a run early, call trainer.stop()."
        )
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    return Failure(
        message=_text(str, error),
        trace=trace,
        secondhand=secondhand,
        name=type(error).__name__,
        whole=_dumps(error),
        classes=[_dumps(kind) for kind in kinds],
        args=_dumps(error.args),
        attributes={name: (_dumps(value), _text(repr, value)) for name, value in vars(error).items()},
    )


def _text(convert: Callable[[Any], str], value: Any) -> str:
    try:
        return convert(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _dumps(value: Any) -> bytes:
    """Empty if it can't be pickled. The caller's classes go as their numbers, so that it gets its very own back."""
    numbers = {id(kind): number for number, kind in enumerate(received_classes)}

    class _Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return numbers.get(id(value))

    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Exception:
        return b""
    return buffer.getvalue()


def _loads(pickled: bytes, classes: Sequence[type], otherwise: Any = None) -> Any:
    class _Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return classes[number]

    try:
        return _Unpickler(io.BytesIO(pickled)).load()
    except Exception:
        return otherwise
