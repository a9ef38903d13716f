"""Runs a micro-batch whose backward carries the other ranks' gradients too."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from scaletrain.backends.access.rules import Access
from scaletrain.backends.batch_norm.graph import fed_by_other_ranks, joins_ranks
from scaletrain.backends.batch_norm.layers import SyncedLayers
from scaletrain.backends.engine import Engine
from scaletrain.backends.gradient_hooks import GradientHooks
from scaletrain.backends.graph import ancestors, silence
from scaletrain.backends.parts import Setting
from scaletrain.backends.runner import MicroPass, Runner
from scaletrain.errors import UsageError


class SyncedRunner(Runner):
    """For a run with synchronised BatchNorm.

    A micro-batch whose count is zero still shapes the statistics, so the others' losses depend on its parameters.
    Its gradients can't be zeroed at the leaves, as they otherwise are. Only its own loss's part in them is.
    """

    def __init__(
        self,
        engines: Mapping[str, Engine],
        frozen: Mapping[str, Engine],
        hooks: Mapping[str, GradientHooks],
        access: Access,
        setting: Setting,
        layers: SyncedLayers,
    ) -> None:
        super().__init__(engines, frozen, hooks, access, setting)
        self._layers = layers
        layers.connect(self._lockstep)

    def accumulate(self, names: Sequence[str], micro: MicroPass) -> None:
        with ExitStack() as until_done:
            checked_loss = partial(self._checked_loss, names, micro, until_done)
            super().accumulate(names, replace(micro, loss=checked_loss, live=True))

    def _checked_loss(self, names: Sequence[str], micro: MicroPass, until_done: ExitStack) -> torch.Tensor:
        loss = micro.loss()
        nodes = ancestors([loss.grad_fn])
        self._layers.announce(_backward_event(nodes))
        self._refuse_inner_backward(names)
        if not micro.live:
            if not self._layers.filler:
                nodes -= fed_by_other_ranks(nodes)
            silence(nodes)
        until_done.enter_context(self._layers.backward())
        return loss

    def _refuse_inner_backward(self, names: Sequence[str]) -> None:
        """Its gradients are weighted afterwards, by when the ranks' have been mixed."""
        for engine in (self._engines[name] for name in names):
            for name in engine.trainable:
                if not engine.shards_gradients and engine.parameters[name].grad is not None:
                    raise UsageError(
                        f"The loss calls backward() itself, and that reaches {name}, which can't be counted beside "
                        "synchronised BatchNorm. Return the sum of the losses."
                    )


def _backward_event(nodes: Iterable[Any]) -> str:
    """Said before the backward, in which a rank without these collectives could already wait in an engine's."""
    titles = sorted(node.peers.title for node in nodes if joins_ranks(node))
    fingerprint = zlib.crc32(" ".join(titles).encode())
    return f"has a loss that depends on {len(titles)} BatchNorm call(s) (set {fingerprint:08x})"
