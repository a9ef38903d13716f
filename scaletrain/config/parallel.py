"""The keys of the `parallel` section."""

from scaletrain.config.sections import Positive, Section


class ParallelConfig(Section):
    """The `parallel` section: how many ranks work on the same examples. The rest are data-parallel."""

    context: Positive = 1
    """Context parallelism: this many ranks each take a slice of every sequence."""
    tensor: Positive = 1
    """Tensor parallelism: this many ranks of one node each take a slice of every planned layer. It needs an FSDP
    backend."""
