"""Measures the steps: their throughput, their floating-point operations, and how evenly the ranks work."""

from scaletrain.data.batches import LocalBatch
from scaletrain.data.dealing import MicroBatch, padded_size
from scaletrain.distributed.world import World
from scaletrain.health.stragglers import Stragglers
from scaletrain.reporting.flops import FlopCounter
from scaletrain.reporting.metrics.throughput import Throughput
from scaletrain.task import Data, Task, overrides


class Meters:
    """Adds each step's size and time to the throughput, and looks for stragglers."""

    def __init__(
        self, task: Task, data: Data, throughput: Throughput, world: World, wants_flops: bool, compiled: bool
    ) -> None:
        self._task = task
        self._data = data
        self._mesh = world.mesh
        self._throughput = throughput
        self._stragglers = Stragglers(world)
        self.flops = FlopCounter(enabled=wants_flops and not overrides(task, "flops"), compiled=compiled)

    def after_step(self, batch: LocalBatch, tokens: float | None) -> None:
        flops = sum(self._own_flops(micro) for micro in batch.micro_batches if not micro.filler)
        self._throughput.add(batch.size(), tokens, batch.waited, flops + self.flops.read())
        work = sum(padded_size(micro, self._data) for micro in batch.micro_batches)
        self._stragglers.after_step(batch.waited, work)

    def _own_flops(self, micro: MicroBatch) -> float:
        """The task sees whole sequences, since attention's work is not the sum of the slices' by themselves."""
        whole = float(self._task.flops(micro.unsliced().content) or 0)
        return whole * micro.share / self._mesh.tensor_size
