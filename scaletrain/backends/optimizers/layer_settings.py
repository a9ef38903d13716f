"""bitsandbytes' settings for single layers, such as the 32-bit state that its `StableEmbedding` asks for."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import nn


def carry_over_layer_settings(
    homes: Mapping[str, tuple[nn.Module, str]], pieces: Mapping[str, torch.Tensor], cleanup: ExitStack
) -> None:
    """Its optimizers look them up by the id of the layer's own parameter, and would find none for a piece."""
    library = sys.modules.get("bitsandbytes")
    if library is None:
        return
    manager = library.optim.GlobalOptimManager.get_instance()
    by_home = {(module, key): settings for module, key, settings in manager.module_weight_config_triple}
    for name, piece in pieces.items():
        if homes[name] in by_home:
            manager.pid2config[id(piece)] = by_home[homes[name]]
            cleanup.callback(manager.pid2config.pop, id(piece), None)
