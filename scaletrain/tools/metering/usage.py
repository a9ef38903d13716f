"""A traced step's activations over time, from which their peak follows for any sizes of the axes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from scaletrain.distributed.mesh import Mesh

# For each row-wise layer: one in the forward and one in the backward, and a block's two share one for its input.
ALL_REDUCES = 2.5


class Moment(NamedTuple):
    """The bytes of the activations that are alive at one time."""

    whole: float  # on every rank of a tensor group
    sliced: float  # between a column-wise layer and a row-wise one
    attended: float = 0  # attention's outputs, which context parallelism holds a second time, cut the other way
    offloaded: float = 0  # those of `whole` and `sliced` that are on the host


@dataclass(frozen=True)
class Usage:
    """What a step's activations take and send, for `examples` examples."""

    moments: list[Moment]  # the local peaks
    examples: float = 1
    checkpointed: bool = False
    exchanged: float = 0  # bytes into and out of attention, in a forward
    summed: float = 0  # bytes that the row-wise layers sum over a tensor group, in a forward
    sliced_attention: bool = True  # or else every rank of a tensor group runs all heads

    def on_device(self, mesh: Mesh) -> float:
        """An example's share of a rank's peak."""
        peak = max((self._held(moment, mesh) - self._away(moment, mesh) for moment in self.moments), default=0)
        return peak / mesh.context_size / self.examples

    def on_host(self, mesh: Mesh) -> float:
        """An example's share of the most that activation offload moves from a rank."""
        peak = max((self._away(moment, mesh) for moment in self.moments), default=0)
        return peak / mesh.context_size / self.examples

    def sent(self, mesh: Mesh) -> float:
        """What a rank sends along both axes for an example."""
        context = mesh.context_size
        tensor = mesh.tensor_size
        passes = 3 if self.checkpointed else 2
        exchanged = passes * self.exchanged / self._attending(mesh) * (context - 1) / context
        summed = 2 * ALL_REDUCES * self.summed * (tensor - 1) / tensor  # an all-reduce goes twice round the ring
        return (exchanged + summed) / context / self.examples

    def times(self, factor: float) -> "Usage":
        """For examples that are `factor` times as long."""
        return replace(self, examples=self.examples / factor)

    def _held(self, moment: Moment, mesh: Mesh) -> float:
        held = moment.whole + moment.sliced / mesh.tensor_size
        if mesh.context_size > 1:
            held += moment.attended / self._attending(mesh)
        return held

    def _attending(self, mesh: Mesh) -> int:
        """The ranks of a tensor group that share an attention's heads."""
        return mesh.tensor_size if self.sliced_attention else 1

    def _away(self, moment: Moment, mesh: Mesh) -> float:
        """A checkpointed block gives up only its inputs, which are whole. Any other gives up some of everything."""
        if self.checkpointed or not moment.offloaded:
            return moment.offloaded
        return moment.offloaded * (self._held(moment, mesh) / (moment.whole + moment.sliced))
