"""Estimates of a rank's memory and of a step's time, for one task on one backend."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from scaletrain.backends import shards_frozen
from scaletrain.backends.footprint import Footprint, Sizes, footprint, has_half_weights, with_owners
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.mesh import Mesh
from scaletrain.tools.tracing import Survey

# These only rank the settings. They are round figures for a recent GPU, its network, its bus and its host.
_FP32_FLOPS = 5e13
_MIXED_PRECISION_FLOPS = 4e14
_NETWORK = 5e10  # bytes a second, as are the next two
_BUS = 2e10
_HOST = 1e10
_MICRO_BATCH_SECONDS = 0.005


class Candidate(NamedTuple):
    """Config keys that fit in the memory, with the likely seconds of a step and a rank's peak."""

    seconds: float
    peak_bytes: float
    settings: dict[str, Any]


class _Activations(NamedTuple):
    """In bytes, for an example on a rank."""

    on_device: float
    on_host: float
    sent: float  # along the axes


def evened(size: int, share: int) -> int:
    """The smallest micro-batch that needs no more gradient accumulation than `size` does."""
    rounds = math.ceil(share / size)
    return math.ceil(share / rounds)


@dataclass(frozen=True)
class Estimate:
    """A task on one backend.

    `mesh` has the axes and hsdp's copies, `share` is a group's part of the batch, and `mixed` says that it runs in
    mixed precision. In the methods, `micro` is the micro-batch size, and `recompute` is activation checkpointing.
    """

    survey: Survey
    backend: BackendConfig
    mesh: Mesh
    share: int
    mixed: bool
    gather_once: bool
    _activations: dict[tuple[bool, bool], _Activations] = field(default_factory=dict, compare=False)  # a cache

    def candidates(self, budget: float, micro: int | None) -> Iterator[Candidate]:
        """The settings that fit in `budget` bytes. Without `micro`, the plan picks a size."""
        settings: dict[str, Any] = {"backend": self.backend.name}
        tuning = self.backend.model_dump(exclude={"name"}, exclude_defaults=True)
        if tuning:
            settings["backend"] = {"name": self.backend.name} | tuning
        if self.gather_once:
            settings["gather_once"] = True
        for recompute in self.survey.activations:
            largest = self.largest_micro_batch(recompute, budget)
            if largest >= (micro or 1):
                size = micro or evened(largest, self.share)
                choice = settings | {"activation_checkpointing": recompute, "micro_batch_size": size}
                yield Candidate(self._seconds(size, recompute), self._peak(size, recompute), choice)
        if not self.survey.activations and self._peak(1, False) <= budget:
            yield Candidate(self._seconds(1, False), self._peak(1, False), settings)

    def state_figures(self, micro: int) -> dict[str, Any]:
        """The plan's figures that don't depend on activations."""
        total = self._total(micro)
        checkpoint = 0.0
        for sizes in self.survey.sizes.values():
            if sizes.trainable or sizes.teacher:
                ema_bytes = 4 if sizes.ema else 0
                checkpoint += 4 * sizes.total + sizes.trainable * (sizes.slot_bytes + ema_bytes)
        return {
            "state_bytes": round(total.state),
            "weights_bytes": round(total.weights),
            "gradients_bytes": round(total.gradients),
            "optimizer_bytes": round(total.optimizer),
            "buffers_bytes": round(max(total.buffers, total.stepping)),
            "host_bytes": round(total.host),
            "communicated_bytes": round(self._sent(micro, recompute=False)),
            "checkpoint_bytes": round(checkpoint),
            "save_buffer_bytes": round(checkpoint / self.mesh.ranks),
        }

    def activation_figures(self, micro: int, recompute: bool) -> dict[str, int]:
        activations = self._example(micro, recompute)
        figures = {
            "micro_batch_size": micro,
            "activation_bytes": round(micro * activations.on_device),
            "peak_bytes": round(self._peak(micro, recompute)),
        }
        if self.survey.offloads:
            figures["offloaded_bytes"] = round(micro * activations.on_host)
        return figures

    def largest_micro_batch(self, recompute: bool, budget: float) -> int:
        """Found by bisection. 0 if none fits."""
        if self._peak(self.share, recompute) <= budget:
            return self.share
        fits = 0
        too_large = self.share
        while too_large - fits > 1:
            middle = (fits + too_large) // 2
            if self._peak(middle, recompute) <= budget:
                fits = middle
            else:
                too_large = middle
        return fits

    def _peak(self, micro: int, recompute: bool) -> float:
        total = self._total(micro)
        if self.survey.gathers_weights:  # as much as `gather_once` holds
            total = replace(self, gather_once=True)._total(micro)
        activations = micro * self._example(micro, recompute).on_device
        if not recompute:
            activations += total.casts
        if micro >= self.share:  # gradients then grow as the activations go
            activations -= total.freed
        passing = max(total.buffers + max(0, activations) + self.survey.batch_loss_bytes, total.stepping)
        return total.state + passing + self.share * self.survey.kept / self.mesh.context_size

    def _example(self, micro: int, recompute: bool) -> _Activations:
        rounds = self._rounds(micro)
        half = any(has_half_weights(self.backend, sizes, self.mixed, rounds) for sizes in self.survey.sizes.values())
        if (recompute, half) not in self._activations:
            usage = self.survey.usage(recompute, half)
            mesh = self.mesh
            self._activations[recompute, half] = _Activations(
                usage.on_device(mesh), usage.on_host(mesh), usage.sent(mesh)
            )
        return self._activations[recompute, half]

    def _sent(self, micro: int, recompute: bool) -> float:
        return self._traffic(micro, "sent") + self.share * self._example(micro, recompute).sent

    def _seconds(self, micro: int, recompute: bool) -> float:
        flops = _MIXED_PRECISION_FLOPS if self.mixed else _FP32_FLOPS
        compute = self.share * self.survey.flops / self.mesh.group_size / flops + _MICRO_BATCH_SECONDS * self._rounds(
            micro
        )
        if recompute:
            compute *= 4 / 3
        waits = self._sent(micro, recompute) / _NETWORK + self._traffic(micro, "moved") / _BUS
        waits += 2 * self.share * self._example(micro, recompute).on_host / _BUS  # down, and up again
        return compute + waits + self._total(micro).host / _HOST

    def _traffic(self, micro: int, kind: str) -> float:
        """The bytes that a step has "sent" to other ranks, or "moved" to and from the host."""
        updates = self.survey.updates or {}
        footprints = self._footprints(micro)
        return sum(getattr(part, kind) * max(1, updates.get(name, 1)) for name, part in footprints.items())

    def _total(self, micro: int) -> Footprint:
        return sum(self._footprints(micro).values(), Footprint())

    def _footprints(self, micro: int) -> dict[str, Footprint]:
        rounds = self._rounds(micro)
        footprints = {}
        for name, (sizes, on_owners) in self._sizes_and_owners.items():
            backend = self.backend
            if not sizes.trainable and not shards_frozen(backend, self.mesh.ranks):
                backend = BackendConfig()
            usual = footprint(backend, sizes, self.mesh, self.mixed, rounds, self.gather_once)
            footprints[name] = usual + on_owners + Footprint(weights=sizes.quantized_bytes)
        return footprints

    @cached_property
    def _sizes_and_owners(self) -> dict[str, tuple[Sizes, Footprint]]:
        """Whole tensors don't divide evenly, so their optimizer state is counted apart."""
        found = {name: (sizes, Footprint()) for name, sizes in self.survey.sizes.items()}
        for part, plan in self.survey.optimizers:
            found[part.name] = with_owners(self.backend, self.survey.sizes[part.name], part, plan, self.mesh.ranks)
        return found

    def _rounds(self, micro: int) -> int:
        """The micro-batches in a step."""
        return min(self.share, math.ceil(self.share / micro) + math.ceil(self.survey.extra_cuts / self.mesh.data_size))
