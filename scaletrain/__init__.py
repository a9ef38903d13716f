"""Write a training step once; run it on DDP, FSDP, ZeRO or CPU offload and get the same training."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.version import VERSION

if TYPE_CHECKING:
    from scaletrain.checkpoint.weights.loading import load_weights, open_weights
    from scaletrain.config.schema import Config
    from scaletrain.task import Context, Data, Model, Task
    from scaletrain.tools.automatic import train
    from scaletrain.tools.batch_finder import find_batch_size
    from scaletrain.tools.lr_finder import find_lr
    from scaletrain.tools.planner import plan
    from scaletrain.tools.verification import verify
    from scaletrain.train_module.evaluation import Evaluation
    from scaletrain.train_module.step import Step
    from scaletrain.trainer.loop import Result
    from scaletrain.trainer.standalone import evaluate

# The tools fork their ranks, and a child can't use CUDA if its parent has started the driver.
# With this, torch.cuda.is_available() asks NVML instead of the driver.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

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
    "find_batch_size",
    "find_lr",
    "load_weights",
    "open_weights",
    "plan",
    "train",
    "verify",
]

# Imported on first use, so that the command line reports a bad config without waiting for torch.
_HOMES = {
    "Config": "config.schema",
    "Context": "task",
    "Data": "task",
    "Evaluation": "train_module.evaluation",
    "Model": "task",
    "Result": "trainer.loop",
    "Step": "train_module.step",
    "Task": "task",
    "evaluate": "trainer.standalone",
    "load_weights": "checkpoint.weights.loading",
    "open_weights": "checkpoint.weights.loading",
    "train": "tools.automatic",
    "find_batch_size": "tools.batch_finder",
    "find_lr": "tools.lr_finder",
    "plan": "tools.planner",
    "verify": "tools.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scaletrain' has no attribute {name!r}")
    return getattr(import_module(f"scaletrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
