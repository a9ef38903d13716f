"""Explains the internal errors that engines raise for model code which they can't run."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from scaletrain.errors import UsageError

_OUTSIDE = (
    "A sharded parameter was used outside its own module's call, as a penalty over parameters() does. "
    "Use weight_decay, or declare the model with shard=False."
)
_SIDE_CHANNEL = (
    "A sharded block's tensor reached the loss by another way than the block's return value. Return it in a tuple or "
    "dict, or declare the model with other blocks or with shard=False."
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
    return UsageError(
        f"{name} gets its gradient in several backwards of their own, which {backend} can't add up. That happens when "
        "it is used more than once in a loss, and under checkpoint(..., use_reentrant=True). Pass False, or set "
        "activation_checkpointing in the config."
    )


@contextmanager
def with_hints() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AttributeError, AssertionError) as error:
        text = str(error)
        if (hint := next((hint for symptom, hint in _HINTS.items() if symptom in text), None)) is None:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not any(f"/{name}/" in f.filename for name in ("torch", "deepspeed", "scaletrain"))]
        where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise UsageError(f"{hint} (torch said{where}: {text.splitlines()[0]:.200})") from error
