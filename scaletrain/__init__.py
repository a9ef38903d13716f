"""Write a training step once; run it on DDP, FSDP, ZeRO or CPU offload and get the same training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.version import VERSION

if TYPE_CHECKING:
    from scaletrain.checkpoint.weights import load_weights
    from scaletrain.config.schema import Config
    from scaletrain.task import Context, Data, Model, Task
    from scaletrain.training.evaluation import Evaluation
    from scaletrain.training.loop import Result, train
    from scaletrain.training.standalone import evaluate
    from scaletrain.training.step import Step

__version__ = VERSION
__all__ = [
    "Config",
    "Context",
    "Data",
    "Evaluation",
    "Model",
    "Result",
    "ScaletrainError",
    "Step",
    "Task",
    "UsageError",
    "evaluate",
    "load_weights",
    "train",
]

# Imported on first use, so that the command line reports a bad config without waiting for torch.
_HOMES = {
    "Config": "config.schema",
    "Context": "task",
    "Data": "task",
    "Evaluation": "training.evaluation",
    "Model": "task",
    "Result": "training.loop",
    "Step": "training.step",
    "Task": "task",
    "evaluate": "training.standalone",
    "load_weights": "checkpoint.weights",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scaletrain' has no attribute {name!r}")
    return getattr(import_module(f"scaletrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
