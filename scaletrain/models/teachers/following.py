"""Moves a teacher towards its source, on the pieces that each rank holds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from scaletrain.backends import Backend, Engine
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError
from scaletrain.models.teachers.pairing import Pairing
from scaletrain.pieces import Piece
from scaletrain.torch_internals import buffer_table, foreach_lerp_

Route = Literal["piece", "parameter", "gather"]  # where a rank finds the source's values for its own piece


@dataclass(frozen=True)
class _Link:
    """A teacher's parameter and its source."""

    own: Piece
    source: Piece
    engine: Engine | None  # the source's
    route: Route

    def source_values(self) -> torch.Tensor:
        """In the shape of the teacher's piece. Every rank must call this."""
        values = self.source.view.detach()
        start = self.source.start
        view = self.own.view
        if self.engine and self.route == "parameter":
            values, start = self.engine.parameters[self.source.name].detach(), 0
        elif self.engine and self.route == "gather":
            values, start = self.engine.gather(self.source.name, values), 0
        elif self.source.columns and view.numel():  # the teacher's piece has the same elements
            return values
        if values.shape == view.shape and not self.own.columns:
            return values
        first = max(0, self.own.start - start)
        length = self.own.stop - self.own.start
        return self.own.pick(values.reshape(-1)[first : first + length])


class Teacher:
    """One model that follows another, once the backend has sharded both. Every rank must make and move it alike."""

    def __init__(self, pairing: Pairing, modules: Mapping[str, nn.Module], backend: Backend, world: World) -> None:
        self._pairing = pairing
        self._engine = backend.frozen.get(pairing.name)
        engines: dict[str, Engine] = {}  # by parameter
        for engine in (*backend.engines.values(), *backend.frozen.values()):
            engines |= dict.fromkeys(engine.values, engine)

        def piece(name: str) -> Piece:
            if name in engines:
                return engines[name].values[name]
            model, _, key = name.partition("/")
            return Piece.whole(name, modules[model].get_parameter(key), world.rank, world.size)

        pairs = [(piece(own), piece(source)) for own, source in pairing.parameters.items()]
        covered = world.all_gather([_covers(source, own) for own, source in pairs])
        sharded = {name for engine in backend.engines.values() for name, _ in engine.stand_ins()}
        self._links = []
        for (own, source), by_rank in zip(pairs, zip(*covered, strict=True), strict=True):
            route: Route = "gather"
            if all(by_rank):
                route = "piece"
            elif source.name not in sharded and not engines[source.name].half_weights:
                route = "parameter"
            self._links.append(_Link(own, source, engines.get(source.name), route))

        sources = set(pairing.parameters.values())
        self._optimizers = {name for name, engine in backend.engines.items() if sources.intersection(engine.trainable)}

    def pieces(self) -> list[Piece]:
        """This rank's, of the teacher's parameters."""
        return [link.own for link in self._links]

    def after_step(self, stepped: Collection[str], step: int, total_steps: int | None) -> None:
        """Move it, if its source's optimizer is among the `stepped` ones. `step` counts the steps before this one."""
        if not self._optimizers.isdisjoint(stepped):
            self.move(self._pairing.momentum_at(step, total_steps))

    @torch.no_grad()
    def move(self, momentum: float) -> None:
        """Keep so much of its own values, and take the rest from the source's fp32 weights."""
        if momentum == 1:
            return
        batch: list[tuple[torch.Tensor, torch.Tensor]] = []
        for link in self._links:
            own = link.own.view.detach()
            source = link.source_values()
            if not own.numel():
                continue
            # What has been gathered or converted is used at once, so that one tensor at a time takes memory.
            is_alike = (own.device, own.dtype) == (source.device, source.dtype) and own.is_floating_point()
            if momentum and is_alike and link.route != "gather":
                batch.append((own, source))
            else:
                _average(own, source, momentum)
        if batch:
            foreach_lerp_([own for own, _ in batch], [source for _, source in batch], 1 - momentum)
        if self._engine:
            self._engine.refresh()
        self._move_buffers(momentum)

    def _move_buffers(self, momentum: float) -> None:
        """A layer in training mode, such as BatchNorm, keeps its own, except from a copy."""
        for name, ((layer, key), (source_layer, source_key)) in self._pairing.buffers.items():
            source = buffer_table(source_layer)[source_key]
            own = buffer_table(layer)[key]
            if source is None or (layer.training and momentum):
                continue
            if own is None or not own.numel():  # it gets its shape only once the source has run
                buffer_table(layer)[key] = source.clone()
            elif own.shape == source.shape:
                _average(own, source, momentum)
            else:
                raise UsageError(f"{name} has another shape than its source by now. Make it a non-persistent buffer.")


def _average(own: torch.Tensor, source: torch.Tensor, momentum: float) -> None:
    """Whole numbers, such as counters, are copied."""
    if momentum and own.is_floating_point():
        own.lerp_(source.to(own), 1 - momentum)
    else:
        own.copy_(source)


def _covers(outer: Piece, inner: Piece) -> bool:
    if not inner.view.numel():
        return True
    if outer.columns:
        return (outer.start, outer.stop, outer.columns) == (inner.start, inner.stop, inner.columns)
    return outer.start <= inner.start and inner.stop <= outer.stop
