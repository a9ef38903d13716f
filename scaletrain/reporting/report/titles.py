"""Metrics' names in words."""

from collections.abc import Collection

_WHOLE = {
    "step": "Step",
    "epoch": "Epoch",
    "total/examples": "Examples trained on",
    "total/tokens": "Tokens trained on",
    "speed/step_seconds": "Time per step",
    "speed/examples_per_second": "Examples per second",
    "speed/tokens_per_second": "Tokens per second",
    "speed/flops_per_second": "Floating-point operations per second",
    "speed/mfu": "Model FLOPs utilisation",
    "time/data_wait_seconds": "Wait for data per step",
    "time/total_seconds": "Training time in seconds",
    "memory/device_peak_bytes": "Peak GPU memory",
    "memory/process_rss_bytes": "Process memory",
    "memory/process_peak_bytes": "Peak process memory",
    "memory/system_used_bytes": "System memory in use",
}
_OF_AN_OPTIMIZER = {
    "loss": "Training loss",
    "loss_epoch": "Mean training loss of the epoch",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale",
}


def optimizers_among(names: Collection[str]) -> list[str]:
    """The optimizers that these metrics are of. Each logs a gradient norm."""
    return [name.removesuffix("/grad_norm") for name in names if name.endswith("/grad_norm")]


def title(name: str, optimizers: Collection[str]) -> str:
    """A metric's title in the report. The words that the task chose stay as they are."""
    owner, _, key = name.partition("/")
    if name in _WHOLE or not key:
        return _WHOLE.get(name, name)
    if owner == "mixture" and key.endswith("/share"):
        return f"Share of {key.removesuffix('/share')}"
    if owner == "mixture" and key.endswith("/passes"):
        return f"Passes over {key.removesuffix('/passes')}"
    if key.startswith("loss/"):
        key = key.replace("/", " on ", 1)  # a source of a mixture
    if owner in optimizers:
        words = _OF_AN_OPTIMIZER.get(key, f"Training {key}")
        if len(optimizers) > 1:
            return f"{words} ({owner})"
        return words
    if owner == "val":
        return f"Validation {key}"
    owner, _, key = name.rpartition("/")  # a set's name may hold slashes
    return f"{key} ({owner})"
