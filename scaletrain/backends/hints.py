"""Explains the internal errors that engines raise for model code which they can't run."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from scaletrain.errors import UsageError

_LIBRARY_FOLDERS = ("/torch/", "/deepspeed/", "/scaletrain/")
_OUTSIDE = (
    "A sharded parameter was used outside its own module's call, as a penalty over parameters() does. "
    "Use weight_decay, or declare the model with shard=False."
)
_SIDE_CHANNEL = (
    "A sharded block's tensor reached the loss by another way than the block's return value. Return it in a tuple or "
    "dict, or declare the model with branching=True, with other blocks or with shard=False."
)
_COMPILED = (
    "Compiled code can't be differentiated twice. Set compile_options.loss to false if that passes through the head "
    "and the loss alone, and otherwise compile to false."
)
COPIED = (
    "A sharded model can't be copied, or called with other tensors for its parameters. Make the copy in models(), as a "
    "frozen model, and load the state dict into it, or declare the model with shard=False."
)
_HINTS = {
    "does not support deepcopy": COPIED,
    "has no attribute 'ds_status'": COPIED,
    "has no attribute '_local_tensor'": (
        "A sharded model's parameters can't be replaced, as load_state_dict(..., assign=True) does. Leave out `assign`."
    ),
    "mixed torch.Tensor and DTensor": _OUTSIDE,
    "expected shape compatible with [0]": _OUTSIDE,
    "got [0] but expected shape": _OUTSIDE,
    "storage of size 0": _SIDE_CHANNEL,
    "data is not allocated yet": _SIDE_CHANNEL,
    "got weight of shape [0]": _SIDE_CHANNEL,
    "backward through the graph a second time": (
        "The loss uses a tensor from an earlier backward's graph. Detach whatever it keeps for later, such as a queue "
        "or a running mean. In a batch_loss, every floating-point output has a graph, a teacher's too."
    ),
    "unsafe to autocast": (
        "BCELoss and binary_cross_entropy can't run in 16 bits on a GPU. Leave out the sigmoid, and use "
        "BCEWithLogitsLoss or binary_cross_entropy_with_logits."
    ),
    "does not currently support double backward": _COMPILED,
    "non-empty donated buffers": _COMPILED,
    "does not have a deterministic implementation": 'Replace that operation, or turn "deterministic" off.',
    "mark a variable ready only once": (
        "DDP can't run checkpoint(..., use_reentrant=True). Pass False, or set activation_checkpointing in the config."
    ),
}


def repeated_backward(name: str, backend: str) -> UsageError:
    """The error for a parameter whose gradient arrives twice in one backward."""
    return UsageError(
        f"{name} gets its gradient in several backwards of their own, which {backend} can't add up. That happens when "
        "it is used more than once in a loss, and under checkpoint(..., use_reentrant=True). Pass False, or set "
        "activation_checkpointing in the config."
    )


@contextmanager
def with_hints() -> Iterator[None]:
    """Turn an error with a known symptom into a UsageError that names the fix."""
    try:
        yield
    except (RuntimeError, AttributeError, AssertionError) as error:
        text = str(error)
        hint = _hint_for(text)
        if hint is None:
            raise
        first_line = text.splitlines()[0]
        raise UsageError(f"{hint} (torch said{_place_in_task(error)}: {first_line:.200})") from error


def _hint_for(text: str) -> str | None:
    for symptom, hint in _HINTS.items():
        if symptom in text:
            return hint
    return None


def _place_in_task(error: Exception) -> str:
    """Words for the innermost line of the task's own that the error came through, if there is one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(folder in frame.filename for folder in _LIBRARY_FOLDERS):
            return f" at {frame.filename}, line {frame.lineno}"
    return ""
