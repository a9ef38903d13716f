"""A language model's embedding and head as FSDP groups of their own, so that the head's gradient leaves early.

Tasks read these weights outside their modules' calls, for a fused loss say, and may skip the head on some ranks. FSDP's
hooks would get both wrong, so they are removed. The groups are gathered for a whole loss, and reduced at fixed points.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import nn

from scaletrain.torch_internals import fsdp_reduce_gradients, fsdp_remove_forward_hooks


class VocabularyGroups:
    """The largest embedding outside the blocks, and the linear layer with an output for each of its rows."""

    def __init__(self, candidates: Sequence[nn.Module]) -> None:
        self.modules: list[Any] = []
        self.head: Any = None
        embeddings = [module for module in candidates if isinstance(module, nn.Embedding)]
        if not embeddings:
            return
        embedding = max(embeddings, key=lambda module: module.weight.numel())
        for module in candidates:
            if isinstance(module, nn.Linear) and module.out_features == embedding.num_embeddings:
                self.head = module
        if self.head is not None:
            self.modules = [embedding, self.head]

    def shard(self, fully_shard: Callable[..., Any]) -> None:
        """Make each module an FSDP group that no hook gathers."""
        for module in self.modules:
            fully_shard(module, reshard_after_forward=False)
            fsdp_remove_forward_hooks(module)

    def gather(self) -> None:
        for module in self.modules:
            module.unshard()

    def head_is_done(self, leaves: Collection[int]) -> bool:
        """Whether the backward has nothing more for the head. It has, if the weight was used before the blocks too."""
        return all(weight.grad is not None or id(weight) not in leaves for weight in self.head.parameters())

    def reduce_head(self) -> None:
        """It stays gathered, since the rest of the backward may read a detached copy of the weight."""
        self.head.set_reshard_after_backward(False)
        fsdp_reduce_gradients(self.head)
