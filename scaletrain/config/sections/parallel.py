"""The keys of the `parallel` section."""

from scaletrain.config.sections.base import Positive, Section


class ParallelConfig(Section):
    """The `parallel` section: how many ranks work on the same examples. The rest are data-parallel."""

    context: Positive = 1
    """Context parallelism: this many ranks each take a slice of every sequence."""
    tensor: Positive = 1
    """Tensor parallelism: this many ranks of one node each take a slice of every planned layer. It needs an FSDP
    backend."""

    @property
    def group_size(self) -> int:
        """How many ranks get the same examples."""
        return self.context * self.tensor


def ranks_in_words(ranks: int, context: int, tensor: int) -> str:
    """Such as "8 rank(s) = data 4 x context 2"."""
    if context == tensor == 1:
        return f"{ranks} rank(s)"
    sizes = {"data": ranks // (context * tensor), "context": context, "tensor": tensor}
    axes = " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
    return f"{ranks} rank(s) = {axes}"
