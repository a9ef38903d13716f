"""Random numbers in a context group. Its ranks share a seed, so that what is drawn for an example is the same on all.

What is drawn for each position or head, such as a dropout mask, comes from a stream of the rank's own instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scaletrain.context.exchange import Exchange
from scaletrain.context.slices import Slices
from scaletrain.seeds import derive, draw_seed, seed_torch, torch_generators

DROPOUTS = (F.dropout, F.alpha_dropout)  # they hand a mode `p` and `training` by name
DRAWS = (
    *(torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.bernoulli, torch.normal, torch.dropout, F.gumbel_softmax),
    *(Tensor.bernoulli, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_, Tensor.exponential_, Tensor.random_),
)


def is_by_position(slices: Slices, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether one of `DRAWS` is asked for a slice's shape. All ranks of the group find the same."""
    shape = args
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor):
            shape = argument.shape
            break
        if isinstance(argument, tuple | list):
            shape = argument
    sizes = [size for size in shape if isinstance(size, int)]
    if sizes[:1] == [slices.rows]:
        return any(size in slices.sizes for size in sizes[1:])
    tokens = [slices.rows * size for size in slices.sizes]  # with the rows end to end
    return any(size in slices.sizes or size in tokens for size in sizes)


def is_by_example(slices: Slices, tensor: Tensor) -> bool:
    """Whether it is one vector for each example, as after pooling."""
    return tensor.ndim == 2 and len(tensor) == slices.rows


@contextmanager
def own_noise(exchange: Exchange, shared: bool = False) -> Iterator[None]:
    """It takes one number from the shared stream, whatever is drawn inside. So a recomputation draws the same again.

    With `shared`, all ranks draw the same from that number.
    """
    seed = draw_seed()
    if not shared:
        exchange.own_draws += 1
        seed = derive(seed, exchange.slices.rank)
    generators = torch_generators(exchange.device)
    states = [generator.get_state() for generator in generators]
    seed_torch(seed, exchange.device)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
