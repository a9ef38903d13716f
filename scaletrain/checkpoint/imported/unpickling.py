"""Opens other trainers' pickles without running their code, and without importing their libraries.

The classes on the allow-lists are read as inert stand-ins. A file that names any other is refused.
"""

import inspect
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from scaletrain.checkpoint.imported.protocol import as_torch_file
from scaletrain.checkpoint.weight_files import Skipped, load_torch_file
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
# The classes that are commonly passed as hyperparameters, by where they are defined.
_HYPERPARAMETERS_OF_TORCH = (
    "torch.optim.",
    *(f"torch.nn.modules.{kind}." for kind in ("activation", "loss", "dropout", "pooling")),
    *(f"torch.nn.modules.{kind}." for kind in ("normalization", "batchnorm", "instancenorm")),
    "torch.nn.modules.linear.Identity",
)
_STANDARD = [*_PATHS, "datetime.datetime", "datetime.timedelta", "builtins.range", "_io.BytesIO"]
_STANDARD += ["builtins.frozenset", "builtins.slice", "datetime.date", "types.SimpleNamespace"]
_DICTS = [
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
]
_METADATA = [
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.metadata.BytesStorageMetadata",
    "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
    "torch.distributed.checkpoint.metadata.Metadata",
    "torch.distributed.checkpoint.metadata.MetadataIndex",
    "torch.distributed.checkpoint.metadata.StorageMeta",
    "torch.distributed.checkpoint.metadata.TensorProperties",
    "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
]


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
    functions = filter(inspect.isroutine, vars(torch.nn.functional).values())
    of_torch += [f"{function.__module__}.{function.__name__}" for function in functions if _is_of_nn(function)]
    allowed: list[Any] = [(Skipped, name) for name in (*_DEEPSPEED, *_HYDRA, *_STANDARD, *of_torch)]
    allowed += [(OrderedDict, name) for name in _DICTS]
    return [*allowed, (_plain_dict, "collections.defaultdict")]


def _is_of_nn(function: Any) -> bool:
    """Such as F.relu or F.gelu, and not what torch.nn.functional merely imports."""
    return str(function.__module__).endswith(("nn.functional", "._nn"))


def _plain_dict(*default_factory: Any) -> dict[Any, Any]:
    return {}


class Record:
    """Stands in for one of the dataclasses in a distributed checkpoint's metadata, and keeps its fields."""

    fields: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state


def load_metadata(path: Path) -> Record:
    """The `.metadata` file of a distributed checkpoint."""
    try:
        content = as_torch_file(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is not readable ({type(error).__name__}). Was it copied whole?") from None
    metadata = load_torch_file(path, [(Record, name) for name in (*_METADATA, *_PATHS)], content)
    if not isinstance(metadata, Record):
        raise UsageError(f"{path} is not the metadata of a distributed checkpoint.")
    return metadata
