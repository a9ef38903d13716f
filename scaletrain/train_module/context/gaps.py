"""Notices the first padding or ignored labels in a run. A loss may be right on slices only until those come."""

from collections.abc import Sequence

from scaletrain.data.dealing import MicroBatch
from scaletrain.distributed.messages import Message
from scaletrain.distributed.world import World
from scaletrain.train_module.context.samples import IGNORED, Sample, shortened

Gap = tuple[str, int]  # a key of the micro-batch, and a value in it that leaves a position out

_LEFT_OUT = (IGNORED, 0)  # among labels, and in a mask


class Gaps:
    """The gaps that the tests of one function have had, and a micro-batch that has others.

    The ranks hear of it at the function's next use, so that no step waits for them.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._tested: set[Gap] = set()
        self._news = Message([0])
        self.kept: list[MicroBatch] = []  # this rank's, from the last use

    def are_new(self) -> bool:
        """Whether any rank has kept a micro-batch."""
        return bool(self._news.result()[0])

    def untested_in(self, sample: MicroBatch, keys: Sequence[str]) -> int:
        return len(_gaps(sample, keys) - self._tested)

    def untested_in_sample_of(self, micro: MicroBatch) -> int:
        assert micro.slices is not None
        if not self.untested_in(micro.unsliced(), micro.slices.keys):  # the usual case, and quicker
            return 0
        return self.untested_in(shortened(micro), micro.slices.keys)

    def note_tested(self, sample: MicroBatch, keys: Sequence[str]) -> None:
        self._tested |= _gaps(sample, keys)

    def look_at(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Every rank must call it alike, with micro-batches that are slices."""
        self.kept = [micro for micro in micro_batches if self.untested_in_sample_of(micro)]
        self._news = self._world.start_sum([len(self.kept)])


def has_gaps_of(sample: Sample, other: Sample) -> bool:
    """Whether `sample` has every kind of gap that `other` has."""
    return _gaps(sample.micro, sample.keys) >= _gaps(other.micro, other.keys)


def _gaps(sample: MicroBatch, keys: Sequence[str]) -> set[Gap]:
    return {(key, value) for key in keys for value in _LEFT_OUT if (sample.content[key] == value).any()}
