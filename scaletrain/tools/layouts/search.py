"""Tries layouts and backends on a traced task, and picks the simplest layout in which something fits."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from scaletrain.backends import check_support
from scaletrain.backends.tensor.plan import check_backend
from scaletrain.config.backends import BACKENDS
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.mesh import Mesh
from scaletrain.errors import UsageError
from scaletrain.reporting.console import human_bytes
from scaletrain.tools.estimates import Candidate, Estimate
from scaletrain.tools.layouts.choice import groups_per_example, parallel_section, simplest_first
from scaletrain.tools.tracing import Survey


class Choice(NamedTuple):
    """A layout, and the fastest settings that fit in it."""

    mesh: Mesh
    candidate: Candidate

    def settings(self, configured: Collection[str]) -> dict[str, Any]:
        """The config keys to paste. They turn off any `configured` axis that this layout doesn't have."""
        parallel = dict.fromkeys(sorted(configured), 1) | parallel_section(self.mesh)
        if not parallel:
            return self.candidate.settings
        return self.candidate.settings | {"parallel": parallel}


@dataclass(frozen=True)
class Search:
    """A task and its ranks. The fields are `lay_out`'s arguments."""

    found: Survey
    ranks: int
    node_size: int
    batch: int | None
    mixed: bool
    micro: int | None
    keep_micro: bool
    gather_once: bool | None
    own: BackendConfig
    configured_axes: Collection[str] = ()

    def estimate(self, name: str, mesh: Mesh) -> Estimate:
        """For the backend `name`, with those of the config's tuning keys that it understands."""
        backend = self._tuned(name)
        share = math.ceil((self.batch or 1) / mesh.data_size)
        try:
            mesh = self._with_copies(mesh, backend)
        except UsageError:  # a group that the mesh refuses gets its figures too
            mesh = replace(mesh, replicate_size=min(mesh.loss_size, max(1, self.ranks // (backend.group_size or 1))))
        return Estimate(self.found, backend, mesh, share, self.mixed, bool(self.gather_once))

    def micro_batch_size(self, estimate: Estimate) -> int:
        return min(self.micro or estimate.share, estimate.share)

    def refusal(self, name: str, mesh: Mesh) -> str | None:
        """Why the backend `name` can't train this task in this layout, if it can't."""
        backend = self._tuned(name)
        refusal = self.found.axes.refusal(mesh, self.node_size)
        if refusal:
            return refusal
        try:
            check_backend(mesh.tensor_size, name)
            self._with_copies(mesh, backend)
            for part, optimizer in self.found.optimizers:
                check_support(backend, part, optimizer)
        except UsageError as error:
            return str(error)
        return None

    def fastest(self, mesh: Mesh, budget: float) -> Choice | None:
        """In this layout. Of equally fast settings the first wins, which is the simplest."""
        candidates: list[Candidate] = []
        for name in BACKENDS:
            if self.refusal(name, mesh):
                continue
            estimate = self.estimate(name, mesh)
            required_micro = self.micro_batch_size(estimate) if self.keep_micro else None
            candidates += estimate.candidates(budget, required_micro)
            if self.gather_once is None:
                candidates += replace(estimate, gather_once=True).candidates(budget, required_micro)
        if not candidates:
            return None
        return Choice(mesh, min(candidates, key=lambda candidate: candidate.seconds))

    def simplest(self, budget: float, barred: Collection[frozenset[str]] = ()) -> Choice | None:
        """In the simplest layout that fits. None has all the axes of any set in `barred`."""
        barred = [*barred, *(frozenset([axis]) for axis in self.found.axes.problems)]
        for mesh in simplest_first(self.ranks, self.batch):
            if any(axes <= parallel_section(mesh).keys() for axes in barred):
                continue
            choice = self.fastest(mesh, budget)
            if choice:
                return choice
        return None

    def remarks(self, choice: Choice | None, shown: Mesh, budget: float, fixed: bool) -> Iterator[str]:
        """Why the plan has chosen axes, or what would help. `shown` is the layout of its figures."""
        if choice and choice.mesh != shown:
            peak = human_bytes(choice.candidate.peak_bytes)
            yield f"{self._reason(shown, budget)} With the recommended settings, a rank's peak is {peak}."
        if choice and groups_per_example(choice.mesh, self.batch) == 1:
            return
        if choice:
            idle = (choice.mesh.data_size - (self.batch or 0)) * choice.mesh.group_size
            yield f"A batch of {self.batch} leaves {idle} of the {self.ranks} ranks without an example."
        if fixed:
            other = self.simplest(budget)
            if other and (choice is None or other.mesh.data_size < shown.data_size):
                settings = json.dumps(other.settings(self.configured_axes))
                yield f"The plan keeps the given `parallel`. Otherwise it would take {settings}."
                return
        if self.ranks > 1:
            yield from self.found.axes.problems.values()

    def _reason(self, shown: Mesh, budget: float) -> str:
        if self.fastest(shown, budget):
            return f"A batch of {self.batch} is too small for {self.ranks} ranks without `parallel`."
        return "Nothing fits without `parallel`."

    def _with_copies(self, mesh: Mesh, backend: BackendConfig) -> Mesh:
        if not BACKENDS[backend.name].hybrid:
            return mesh
        return mesh.hybrid(backend.group_size, self.node_size)

    def _tuned(self, name: str) -> BackendConfig:
        keys = set(BACKENDS[name].keys)
        if name == self.own.name:
            keys.add("deepspeed_config")
        tuning = self.own.model_dump(include=keys, exclude_defaults=True)
        return BackendConfig.model_validate(tuning | {"name": name})
