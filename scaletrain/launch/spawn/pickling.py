"""Pickles work for a fresh interpreter. What that could import goes by name, and the rest by value."""

import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, get_args, get_type_hints

import cloudpickle
import torch

from scaletrain.errors import UsageError
from scaletrain.launch.spawn.references import path_to

received_classes: list[type] = []  # in a rank: its copies of the `classes` of the Parcel that it has unpacked

_CACHED_FUNCTION = type(functools.cache(print))
_HEAP_TYPE = 1 << 9  # the flag of a class that was made at run time
_packing = threading.Lock()  # cloudpickle has one list of by-value modules for all threads


@dataclass(frozen=True)
class Parcel:
    """Pickled values, and the caller's own classes that went into them by value."""

    content: bytes
    classes: list[type]


@dataclass
class _Definitions:
    """What is known of the code that goes by value. It is pickled last, when it is complete."""

    classes: list[type] = field(default_factory=list)
    names: list[tuple[Any, str, str]] = field(default_factory=list)  # a class or function, its module and its name
    modules: dict[str, str | None] = field(default_factory=dict)  # those that a rank can't import, and their files
    imports: set[str] = field(default_factory=set)  # the other modules that `classes` come from
    hints: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # a constructor, and its arguments' types
    sources: dict[str, list[str]] = field(default_factory=dict)  # by file name; a notebook's cells are in no file

    def install(self) -> None:
        """In a rank, let `pickle`, `inspect` and tracebacks find the definitions where they do in the caller."""
        for name, file in self.modules.items():
            module = sys.modules.setdefault(name, ModuleType(name))
            if file:
                module.__file__ = file
        for name in self.imports:
            importlib.import_module(name)
        for definition, module_name, name in self.names:
            definition.__qualname__ = name  # cloudpickle drops that of a nested class
            if module_name in self.modules and name.isidentifier():
                setattr(sys.modules[module_name], name, definition)
        for function, hints in self.hints:
            function.__annotations__.update(hints)
        for file, lines in self.sources.items():
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
        received_classes[:] = self.classes


def pack(values: Mapping[str, Any]) -> Parcel:
    """Pickle `values`. If some part can't be, the error says how to get to it from one of their names."""
    buffer = io.BytesIO()
    with _packing, ExitStack() as registrations:
        notes = _Notes(registrations)
        pickler = type("Pickler", (_Pickler,), {"notes": notes})
        module = SimpleNamespace(__name__=__name__, Pickler=pickler)
        try:
            # Plain pickling would write a tensor's whole storage once more for each view of it.
            torch.save((values, notes.definitions), buffer, module, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise _unpicklable(values, notes, error) from error
    return Parcel(buffer.getvalue(), notes.definitions.classes)


def unpack(content: bytes, local_rank: int) -> dict[str, Any]:
    """The values of a Parcel. Tensors that the caller has on any GPU arrive on this rank's."""
    devices = {f"cuda:{index}": f"cuda:{local_rank}" for index in range(torch.cuda.device_count())}
    try:
        # These are the caller's own objects, from a private pipe, and no file.
        values, definitions = torch.load(io.BytesIO(content), devices, weights_only=False)
        definitions.install()
    except Exception as error:
        raise UsageError(
            f"A rank can't unpickle the task and the config: {type(error).__name__}: {error}. Create that object in "
            "the task's models() or data(), or define it in a file that the ranks can import."
        ) from error
    return values


class _Notes:
    """Decides which definitions go by value, and keeps track of them."""

    def __init__(self, registrations: ExitStack) -> None:
        self.definitions = _Definitions()
        self.latest: Any = None  # the object that is being pickled
        self._registrations = registrations
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        # Importing one of these would run the caller's script again.
        self._running = {frame.f_globals.get("__name__") for frame in frames if frame.f_code.co_name == "<module>"}
        self._judged: set[str] = set()
        self.goes_by_value("__main__")

    def goes_by_value(self, module_name: str) -> bool:
        """Whether a rank can't import this module. cloudpickle is then told so."""
        module = sys.modules.get(module_name)
        if module is not None and module_name not in self._judged:
            self._judged.add(module_name)
            file = getattr(module, "__file__", None)
            if module_name == "__main__" or not self._is_importable(module_name, file):
                self.definitions.modules[module_name] = file
                self._register(module)
        return module_name in self.definitions.modules

    def note(self, definition: Any) -> None:
        """Keep track of a class or a function that goes by value."""
        module_name = definition.__module__
        entry = (definition, module_name, definition.__qualname__)
        module = sys.modules.get(module_name)
        if getattr(module, definition.__qualname__, None) is definition:
            self.definitions.names.append(entry)
        else:  # a cell that ran again has replaced it, and the newer one gets the name
            self.definitions.names.insert(0, entry)
        if isinstance(definition, type):
            self.definitions.classes.append(definition)
            if hasattr(module, "__file__") and not self.goes_by_value(module_name):
                self.definitions.imports.add(module_name)
        elif definition.__name__ == "__init__":
            self._note_hints(definition)

    def _note_hints(self, constructor: FunctionType) -> None:
        """`task_args` is checked against them. Annotations that are text may name globals that the rank won't have."""
        with suppress(Exception):
            hints = {}
            for name, hint in get_type_hints(constructor).items():
                if isinstance(constructor.__annotations__[name], str):
                    hints[name] = hint if _is_built_in(hint) else Any
            self.definitions.hints.append((constructor, hints))

    def _is_importable(self, name: str, file: str | None) -> bool:
        package = name.partition(".")[0]
        if name in self._running or package in self._running:
            return False
        if not str(file).endswith(".py"):  # native code has no other way to go
            return True
        specs = (finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
        found = next(filter(None, specs), None)
        if found and found.has_location and name == package:  # after a chdir, it may be another file of that name
            return os.path.realpath(str(found.origin)) == os.path.realpath(str(file))
        return found is not None

    def _register(self, module: ModuleType) -> None:
        if module.__name__ not in {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
            cloudpickle.register_pickle_by_value(module)
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)


class _Pickler(cloudpickle.Pickler):
    """Adds what cloudpickle can't do by itself."""

    notes: _Notes

    def reducer_override(self, value: Any) -> Any:
        notes = self.notes
        notes.latest = value
        kind = type(value)
        if kind is CodeType:  # cloudpickle would drop its file's name, which tracebacks need
            notes.definitions.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if issubclass(kind, ModuleType):
            name = value.__name__
            if sys.modules.get(name) is value and (name == "__main__" or not notes.goes_by_value(name)):
                return importlib.import_module, (name,)  # also torch.backends.cudnn, which has a class of its own
        elif kind is functools.cached_property:  # it holds a lock before Python 3.12
            return kind, (value.func,), {"attrname": value.attrname}
        elif kind is _CACHED_FUNCTION and notes.goes_by_value(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        elif kind is FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        return NotImplemented

    def _reduce_definition(self, definition: Any) -> Any:
        self.notes.goes_by_value(definition.__module__)
        reduced = super().reducer_override(definition)
        is_native = isinstance(definition, type) and not definition.__flags__ & _HEAP_TYPE  # such as NoneType
        if reduced is not NotImplemented and not is_native:
            self.notes.note(definition)
        return reduced


def _is_built_in(hint: Any) -> bool:
    """Such as `int` or `str | None`. Other hints would bring along classes that the work doesn't need."""
    return all(getattr(member, "__module__", None) == "builtins" for member in get_args(hint) or [hint])


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _unpicklable(values: Mapping[str, Any], notes: _Notes, error: Exception) -> UsageError:
    by_value = [definition for definition, _, _ in notes.definitions.names]
    path = path_to(notes.latest, values, by_value) or "an object"
    return UsageError(
        f"nproc sends the task and the config to the ranks, but {path} ({type(notes.latest).__name__}) can't be "
        f"pickled: {str(error).rstrip('.')}. Create it where it is used, such as in the task's models(), data() or "
        "callbacks(), which run on each rank. Or pass the task's class, so that each rank calls its constructor."
    )
