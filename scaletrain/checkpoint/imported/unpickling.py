"""Opens other trainers' pickles without running their code, and without importing their libraries.

The classes on the allow-lists are read as inert stand-ins. A file that names any other is refused.
"""

import io
import pickle
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from scaletrain.checkpoint.weight_files import Skipped, load_torch_file, needs_code
from scaletrain.errors import UsageError

_PATHS = [
    f"{module}.{kind}Path"
    for module in ("pathlib", "pathlib._local")
    for kind in ("", "Posix", "Windows", "PurePosix", "PureWindows")
]
_DEEPSPEED = [
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleConfig",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleProfile",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
]
# What `save_hyperparameters` finds in a project that is configured by Hydra.
_HYDRA = [
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    *(f"omegaconf.nodes.{kind}Node" for kind in ("Any", "String", "Integer", "Float", "Boolean", "Path")),
    *(f"builtins.{kind}" for kind in ("dict", "list", "int", "float", "str", "bool", "object")),
    "typing.Any",
    "functools.partial",
]
_HYPERPARAMETERS_OF_TORCH = ("torch.optim.", "torch.nn.modules.activation.", "torch.nn.modules.loss.")
_STANDARD = [*_PATHS, "datetime.datetime", "datetime.timedelta", "builtins.range", "_io.BytesIO"]
_DICTS = [
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
]
_METADATA_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def load_torch(path: Path, content: bytes | None = None) -> Any:
    """What `torch.save` wrote to `path`, or to the part of it that is given as `content`."""
    if content is None and not path.is_file():
        raise UsageError(f"{path} is missing. Copy the whole checkpoint.")
    return load_torch_file(path, _allow_list(), content)


@cache
def _allow_list() -> list[Any]:
    members = [*vars(torch.optim).values(), *vars(torch.optim.lr_scheduler).values(), *vars(torch.nn).values()]
    classes = [f"{kind.__module__}.{kind.__name__}" for kind in members if isinstance(kind, type)]
    of_torch = [name for name in classes if name.startswith(_HYPERPARAMETERS_OF_TORCH)]
    allowed: list[Any] = [(Skipped, name) for name in (*_DEEPSPEED, *_HYDRA, *_STANDARD, *of_torch)]
    allowed += [(OrderedDict, name) for name in _DICTS]
    return [*allowed, (_plain_dict, "collections.defaultdict")]


def _plain_dict(*default_factory: Any) -> dict[Any, Any]:
    return {}


class Record:
    """Stands in for one of the dataclasses in a distributed checkpoint's metadata, and keeps its fields."""

    fields: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state


class _MetadataReader(pickle.Unpickler):
    """torch's `weights_only` reader lacks the pickle protocol of these files. This one gives out no real class."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.BytesIO(path.read_bytes()))
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name == "torch.Size":
            return tuple
        if module in _METADATA_MODULES or full_name in ("torch.serialization._get_layout", *_PATHS):
            return Record
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return name
        raise needs_code(self._path, full_name)


def load_metadata(path: Path) -> Record:
    """The `.metadata` file of a distributed checkpoint."""
    try:
        return _MetadataReader(path).load()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{path} is not readable ({type(error).__name__}). Was it copied whole?") from None
