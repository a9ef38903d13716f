"""A regression with poisoned batches, and the plain loop that leaves steps out. Nothing here imports scaletrain."""

import torch
import torch.nn.functional as F
from torch import nn

STEPS, BATCH = 90, 8
SGD = {"type": "SGD", "lr": 0.02, "momentum": 0.8}
ADAM = {"type": "Adam", "lr": 0.02, "weight_decay": 0.0}


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))


def examples(size=STEPS * BATCH, seed=2, poison=None):
    """`poison` gives, by step, what the targets of its batch are multiplied by."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 5, generator=generator)
    targets = inputs @ torch.linspace(-0.6, 0.6, 5)[:, None] + 0.5 * torch.randn(size, 1, generator=generator)
    for step, factor in (poison or {}).items():
        targets[(step - 1) * BATCH : step * BATCH] *= factor
    return list(zip(inputs, targets, strict=True))


def held_out():
    return examples(400, seed=3)


def loss(net, batch):
    inputs, targets = batch
    return F.mse_loss(net(inputs), targets)


def rate_factor(index, steps=STEPS):
    return 1 - index / steps


def plain_loop(optimizer=SGD, poison=None, without=(), steps=STEPS):
    """The weights and the validation loss. The steps in `without` make no update."""
    net, data = network(), examples(poison=poison)
    settings = {key: value for key, value in optimizer.items() if key != "type"}
    stepper = getattr(torch.optim, optimizer["type"])(net.parameters(), **settings)
    for index in range(steps):
        if index + 1 in without:
            continue
        stepper.param_groups[0]["lr"] = optimizer["lr"] * rate_factor(index, steps)
        stepper.zero_grad()
        loss(net, torch.utils.data.default_collate(data[index * BATCH : (index + 1) * BATCH])).backward()
        stepper.step()
    validation = loss(net, torch.utils.data.default_collate(held_out())).item()
    return {f"net/{name}": value for name, value in net.state_dict().items()}, validation
