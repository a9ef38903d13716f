"""The backward of a slice whose loss counts nothing, such as a prompt's.

Its own loss may be NaN, and must add exact zeros. But other slices attend to it, and their gradients must get through.
"""

from typing import Any

import torch

from scaletrain.backends.batch_norm.graph import fed_by_other_ranks
from scaletrain.backends.graph import ancestors, silence
from scaletrain.context.exchange import is_exchange
from scaletrain.errors import UsageError


def silence_own(nodes: set[Any]) -> None:
    """Make those of these autograd nodes pass exact zeros back that carry no other rank's gradient.

    Synchronised BatchNorm brings such gradients, and so does an exchange between slices.
    """
    silence(nodes - fed_by_other_ranks(nodes) - ancestors(filter(is_exchange, nodes)))


def silenced(loss: torch.Tensor) -> torch.Tensor:
    """`loss`, whose backward now carries only what the other slices send."""
    if loss.grad_fn is None:
        raise UsageError(
            "parallel.context: the loss of a slice without labels is a constant, but the other slices' gradients pass "
            "through its forward. Compute the loss as usual: where the count is zero, even NaN does no harm."
        )
    silence_own(ancestors([loss.grad_fn]))
    return loss
