"""`model.to(device)` and its kin during a run, where an engine has laid the parameters out in memory of its own."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from scaletrain.backends.engine import Engine
from scaletrain.errors import UsageError
from scaletrain.torch_internals import MODULE_CONVERT_METHOD


def guard_conversions(engine: Engine) -> None:
    """Skip a conversion that would change nothing, since torch would still swap the shards. Refuse any other."""
    dtypes = {piece.view.dtype for piece in engine.values.values()}
    probes = [torch.empty(0, dtype=dtype, device=engine.world.device) for dtype in dtypes]
    titles = engine.part.titles
    backend = engine.setting.config.name

    def apply(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        if module not in titles:  # a copy
            usual = getattr(type(module), MODULE_CONVERT_METHOD)
            return usual(module, convert, *args, **kwargs)
        if any(convert(probe) is not probe for probe in probes):
            raise UsageError(
                f"The task moves or casts {titles[module]} during the run, which {backend} can't follow. "
                "Leave that to the config's `precision` and `backend`, and use ctx.device."
            )
        return module

    for module in titles:
        has_parameters = next(module.parameters(), None) is not None
        if has_parameters:
            setattr(module, MODULE_CONVERT_METHOD, MethodType(apply, module))
            engine.setting.cleanup.callback(vars(module).pop, MODULE_CONVERT_METHOD, None)
