"""Shows callbacks an update's gradients as one plain process would have them: whole, reduced and unscaled."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from scaletrain.backends.access.callers import called_by_task
from scaletrain.backends.access.gradient_reads import GradProperty
from scaletrain.backends.access.rules import Announce
from scaletrain.backends.engine import Engine
from scaletrain.backends.graph import leaves_of
from scaletrain.checksums import checksum
from scaletrain.errors import UsageError
from scaletrain.torch_internals import tree_leaves


class WholeGradients:
    """Stands behind `parameter.grad` between an update's last backward and its optimizer step.

    The engines' own gradients are `scale` times too large, and may be sharded or in 16 bits. So each one that is read
    is a copy, and `write_back` carries changes over.
    """

    def __init__(self, engines: Sequence[Engine], scale: float, announce: Announce) -> None:
        self.engines = engines
        self._scale = scale
        self._announce = announce
        self._copies: dict[Engine, dict[str, torch.Tensor]] = {engine: {} for engine in engines}
        self._changed: dict[Engine, set[str]] = {engine: set() for engine in engines}
        self._owners: dict[int, tuple[Engine, str]] = {}
        for engine in engines:
            self._owners |= {id(tensor): (engine, name) for name, tensor in engine.hook_bearers()}

    @contextmanager
    def behind_grad(self) -> Iterator[None]:
        usual: Any = torch.Tensor.grad

        def get(tensor: torch.Tensor) -> torch.Tensor | None:
            if id(tensor) in self._owners and called_by_task():
                return self._read(*self._owners[id(tensor)])
            return usual.__get__(tensor)

        def put(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
            if id(tensor) in self._owners and called_by_task():
                self._replace(*self._owners[id(tensor)], gradient)
            else:
                usual.__set__(tensor, gradient)

        with patch.object(torch.Tensor, "grad", GradProperty(get, put, usual.__delete__)):
            yield

    def norms(self, engine: Engine, norm_type: float = 2.0) -> dict[str, float]:
        """The true norm of each gradient. Parameters that no rank has used are left out."""
        self._write_back(engine)
        gradients = {name: engine.gradient_piece(name) for name in engine.trainable}
        pieces = {name: piece for name, piece in gradients.items() if piece is not None}
        norms = whole_norms(engine, pieces, norm_type, self._announce)
        return {name: norm / self._scale for name, norm in norms.items()}

    def write_back(self) -> dict[str, float]:
        """Carry changes over to the engines. Returns the new true norm of each optimizer that may have had any."""
        totals = {}
        for engine in self.engines:
            self._write_back(engine)
            changed = self._changed[engine]
            if engine.shards_gradients:  # a rank sees changes in its own range only, but all have gathered the same
                changed = set(self._copies[engine])
            if changed:
                self._require_same_changes(engine, sorted(changed))
                engine.gradient_changed()
                norms = torch.tensor(list(self.norms(engine, engine.plan.norm_type).values()), device="cpu")
                totals[engine.part.name] = torch.linalg.vector_norm(norms, engine.plan.norm_type).item()
        return totals

    def _require_same_changes(self, engine: Engine, names: list[str]) -> None:
        """Otherwise replicas would drift apart, and shards would be spliced from different gradients."""
        if engine.world.size == 1:
            return
        self._announce(f"may have changed the gradients of {engine.part.name}")
        own = hash(tuple(checksum(_comparable(self._copies[engine][name])) for name in names))
        if len(set(engine.world.all_gather_integers(own))) > 1:
            raise UsageError(
                f"A callback gives the gradients of {engine.part.name} different values on different ranks. "
                "Change them on every rank, and from what all ranks share."
            )

    def _read(self, engine: Engine, name: str) -> torch.Tensor | None:
        copies = self._copies[engine]
        if name not in copies:
            gradient = engine.gradient_piece(name)
            if gradient is None:
                return None
            if engine.shards_gradients:
                self._announce(f"reads the gradient of {name}")
                gradient = engine.gather(name, gradient.float())
            copies[name] = gradient / self._scale
        return copies[name]

    def _replace(self, engine: Engine, name: str, gradient: torch.Tensor | None) -> None:
        present = self._read(engine, name)
        if gradient is None and present is None:
            return
        if gradient is None or present is None or gradient.shape != present.shape:
            raise UsageError(
                f"A callback removes, adds or reshapes the gradient of {name}, but it can only change its values. "
                "Fill it with zeros, or leave the parameter out of the loss."
            )
        self._copies[engine][name] = gradient

    def _write_back(self, engine: Engine) -> None:
        """Gradients that were only read stay bit for bit as they were."""
        for name, copy in self._copies[engine].items():
            piece = engine.gradient_piece(name)
            assert piece is not None
            if engine.shards_gradients:
                copy = engine.own_range(name, copy).view(piece.shape)
            as_read = piece.to(copy) / self._scale
            if not _same(copy, as_read):
                piece.copy_(copy.detach() * self._scale)
                self._changed[engine].add(name)


@contextmanager
def refusing_backward(engines: Sequence[Engine]) -> Iterator[None]:
    """It would add to the engines' own gradients, which are scaled and already reduced. Other graphs are let be."""
    usual = torch.autograd.backward

    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        roots = [root for root in tree_leaves(tensors) if isinstance(root, torch.Tensor) and root.grad_fn]
        reached = {id(leaf) for root in roots for leaf in leaves_of(root)}
        for engine in engines:
            for name, tensor in engine.hook_bearers():
                if id(tensor) in reached:
                    raise UsageError(
                        f"A callback calls backward() through {name} in before_optimizer_step, when the gradients "
                        "are complete. Add that term to the loss, or add its gradient to `.grad` yourself."
                    )
        usual(tensors, *args, **kwargs)

    with patch.object(torch.autograd, "backward", backward):
        yield


def _comparable(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.is_sparse:
        return gradient.coalesce().values()
    return gradient


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """A NaN equals a NaN here, or reading one would count as a change."""
    if first.is_sparse != second.is_sparse:
        return False
    if first.is_sparse and not torch.equal(first.coalesce().indices(), second.coalesce().indices()):
        return False
    return torch.allclose(_comparable(first), _comparable(second), rtol=0, atol=0, equal_nan=True)


def whole_norms(
    engine: Engine, pieces: Mapping[str, torch.Tensor], norm_type: float, announce: Announce
) -> dict[str, float]:
    """The norm of each whole tensor, from this rank's `pieces`, which have the ranges of the engine's parameters."""
    if not pieces:
        return {}
    world = engine.world
    own_norms = []
    for name, piece in pieces.items():
        counted_elsewhere = engine.shards_gradients and engine.values[name].replica
        if counted_elsewhere or not piece.numel():
            own_norms.append(torch.zeros((), device=world.device))
            continue
        if piece.is_sparse:
            piece = piece.coalesce().values()
        own_norms.append(torch.linalg.vector_norm(piece.detach().float(), norm_type).to(world.device))
    norms = torch.stack(own_norms)
    if engine.shards_gradients and world.size > 1:
        announce(f"asks for the norms of {engine.part.name}")
        by_rank = norms.new_zeros(world.size, len(norms))
        by_rank[world.rank] = norms
        dist.all_reduce(by_rank)
        norms = torch.linalg.vector_norm(by_rank, norm_type, dim=0)
    return dict(zip(pieces, norms.tolist(), strict=True))
