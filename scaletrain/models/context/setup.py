"""Readies the models for slices, and refuses what can't be split whatever the data."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from scaletrain.backends.batch_norm.layers import SyncedLayers
from scaletrain.checkpoint.weights.libraries import is_transformers
from scaletrain.config.schema import Config
from scaletrain.errors import UsageError
from scaletrain.models.checks import training_batch_norms
from scaletrain.models.compiling import allow_passes_without_gradients
from scaletrain.models.context.huggingface import adapt_transformers


def prepare_for_slices(
    models: Mapping[str, nn.Module], config: Config, synced: SyncedLayers, cleanup: ExitStack
) -> None:
    if config.compile and config.compile_options.fullgraph:
        raise UsageError("parallel.context breaks the graph at each attention. Remove compile_options.fullgraph.")
    if config.compile:  # the pieces of a broken graph share frames, and with them torch's limit on recompiling
        allow_passes_without_gradients()
    for name, model in models.items():
        if any(layer not in synced.titles for layer in training_batch_norms(model)):
            raise UsageError(
                f"parallel.context: the model {name!r} uses BatchNorm, which would see one slice at a time. "
                "Set sync_batchnorm, or use LayerNorm."
            )
        for module in filter(is_transformers, model.modules()):
            _check_config(name, module.config)
        adapt_transformers(model, cleanup)


def _check_config(name: str, config: Any) -> None:
    """This shows only after thousands of tokens, so it is looked up instead of tested."""
    if getattr(config, "attn_temperature_tuning", False):
        raise UsageError(
            f"parallel.context can't split the model {name!r}: attn_temperature_tuning scales its attention by a "
            "token's place in the slice. Set parallel.context to 1."
        )
