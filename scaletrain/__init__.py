"""Write a training step once; run it on DDP, FSDP, ZeRO or CPU offload and get the same training."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.version import VERSION

if TYPE_CHECKING:
    from scaletrain.callback import Callback
    from scaletrain.callbacks.optional.norms import LogNorms
    from scaletrain.callbacks.optional.pruning import OptunaPruning
    from scaletrain.checkpoint.weights.loading import load_weights, open_weights
    from scaletrain.config.schema import Config
    from scaletrain.context.mode import whole_attention, whole_sequence
    from scaletrain.cross_entropy import chunked_cross_entropy
    from scaletrain.data.mixing.mixture import Mixture
    from scaletrain.distributed.heartbeat import report_progress
    from scaletrain.task import Context, Data, Evaluation, Model, Step, Task, Update
    from scaletrain.tools.automatic import train
    from scaletrain.tools.batch_finder import find_batch_size
    from scaletrain.tools.lr_finder import find_lr
    from scaletrain.tools.planner import plan
    from scaletrain.tools.verification import verify
    from scaletrain.trainer.result import Result
    from scaletrain.trainer.standalone import evaluate
    from scaletrain.trainer.trainer import Trainer

# The tools fork their ranks, and a child can't use CUDA if its parent has started the driver.
# With this, torch.cuda.is_available() asks NVML instead of the driver.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

__version__ = VERSION
__all__ = [
    "Callback",
    "Config",
    "Context",
    "Data",
    "Evaluation",
    "LogNorms",
    "Mixture",
    "Model",
    "OptunaPruning",
    "Result",
    "ScaletrainError",
    "Step",
    "Task",
    "Trainer",
    "Update",
    "UsageError",
    "chunked_cross_entropy",
    "evaluate",
    "find_batch_size",
    "find_lr",
    "load_weights",
    "open_weights",
    "plan",
    "report_progress",
    "train",
    "verify",
    "whole_attention",
    "whole_sequence",
]

# Imported on first use, so that the command line reports a bad config without waiting for torch.
_HOMES = {
    "Callback": "callback",
    "Config": "config.schema",
    "Context": "task",
    "Data": "task",
    "Evaluation": "task",
    "LogNorms": "callbacks.optional.norms",
    "Mixture": "data.mixing.mixture",
    "Model": "task",
    "OptunaPruning": "callbacks.optional.pruning",
    "Result": "trainer.result",
    "Step": "task",
    "Task": "task",
    "Trainer": "trainer.trainer",
    "Update": "task",
    "chunked_cross_entropy": "cross_entropy",
    "evaluate": "trainer.standalone",
    "load_weights": "checkpoint.weights.loading",
    "open_weights": "checkpoint.weights.loading",
    "train": "tools.automatic",
    "find_batch_size": "tools.batch_finder",
    "find_lr": "tools.lr_finder",
    "plan": "tools.planner",
    "report_progress": "distributed.heartbeat",
    "verify": "tools.verification",
    "whole_attention": "context.mode",
    "whole_sequence": "context.mode",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scaletrain' has no attribute {name!r}")
    return getattr(import_module(f"scaletrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
