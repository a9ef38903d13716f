"""Optimizers as users write them, and the plain loop for a job under them. Nothing here imports scaletrain."""

from collections import deque
from functools import cache

import torch
from torch import nn

import jobs


class LateTrust(torch.optim.Optimizer):
    """SGD with momentum, which from its sixth step scales each update by its tensor's norm."""

    def __init__(self, params, lr=0.1, weight_decay=0.0, first_scaled=6):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "first_scaled": first_scaled})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                velocity = state.setdefault("velocity", torch.zeros_like(p))
                velocity.mul_(0.9).add_(p.grad).add_(p, alpha=group["weight_decay"])
                if state["step"] >= group["first_scaled"]:
                    state["trust"] = 0.5 * state.get("trust", 1.0) + 0.5 * float(p.norm() / (1 + velocity.norm()))
                p.sub_(velocity, alpha=group["lr"] * state.get("trust", 1))


class LateSubclass(torch.optim.SGD):
    """The same trap, in a subclass of a class that is known to be element-wise."""

    @torch.no_grad()
    def step(self):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            self.state[p]["count"] = self.state[p].get("count", 0) + 1
            if self.state[p]["count"] >= 6:
                p.grad.div_(p.grad.norm() + 0.1)
        super().step()


class ExactMuon(torch.optim.Optimizer):
    """Newton-Schulz in fp32. torch's is in bf16, where the last bit of a gradient can move a weight by 1e-4."""

    def __init__(self, params, lr=0.02, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                update = velocity.mul_(group["momentum"]).add_(p.grad) / (velocity.norm() + 1e-7)
                for _ in range(3):
                    update = 1.5 * update - 0.5 * update @ update.mT @ update
                p.sub_(update, alpha=group["lr"])


class Factored(torch.optim.Optimizer):
    """State from its constructor on, in the containers that Shampoo, SOAP and their kin use."""

    def __init__(self, params, lr=0.1, window=2):
        super().__init__(params, {"lr": lr})
        for p in (p for group in self.param_groups for p in group["params"]):
            factors = [torch.zeros(size, size, device=p.device) for size in p.shape]
            norms = deque(maxlen=window) if window else []
            self.state[p] = {"factors": [*factors, []], "norms": norms, "notes": {"even": True, 3: None}}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                assert state["factors"][-1] == [] and state["notes"][3] is None
                scale = 1 + (state["notes"]["even"] is True)
                for axis, factor in enumerate(state["factors"][:-1]):
                    rows = p.grad.movedim(axis, 0).reshape(len(factor), -1)
                    scale = scale + factor.add_(rows @ rows.T).norm()
                state["norms"].append(p.grad.norm())
                state["notes"]["even"] = not state["notes"]["even"]
                p.data = p.data - group["lr"] * p.grad / (scale + sum(state["norms"]))


class Counting(torch.optim.Optimizer):
    """It counts its calls in two places, keeps its tensors by position, and fails on an empty group."""

    def __init__(self, params, lr=0.1, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "k": 0})
        self.calls = 0
        self.values = [[p.data for p in group["params"]] for group in self.param_groups]

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group, values in zip(self.param_groups, self.values, strict=True):
            assert group["params"][0].is_floating_point()
            group["k"] += 1
            for p, value in zip(group["params"], values, strict=True):
                if p.grad is not None:
                    value.sub_(group["lr"] * p.grad / (p.grad.norm() + (group["k"] + self.calls) / 8))


class Langevin(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.add_(torch.randn_like(p), alpha=group["lr"])


class Pooling(torch.optim.Optimizer):
    """Like Prodigy, it sums over all parameters in its group, and at first that changes no update."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "pool": 0.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["pool"] += sum(float(p.grad.norm()) for p in group["params"])
            for p in group["params"]:
                p.sub_(p.grad, alpha=group["lr"])


class SoftLion(torch.optim.Optimizer):
    """Element-wise, with a counter of each kind. The released run in fixtures/own_optimizer was made with it."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(mean=torch.zeros_like(p), calls=0, decay=torch.tensor(1.0))
                state["calls"] += 1
                state["decay"] *= 0.9
                direction = torch.tanh(20 * state["mean"].lerp(p.grad, 0.5))
                p.sub_(direction * state["decay"], alpha=group["lr"] * (1 + 1 / state["calls"]))
                state["mean"].lerp_(p.grad, 0.1)


@cache
def plain_loop(job, build, steps=jobs.STEPS, batch_size=jobs.BATCH):
    """`build` takes the named trainable parameters, and returns optimizers. Returns the weights and those."""
    models, examples = job.build(), job.examples()
    named = {name: p for name, p in models["net"].named_parameters() if p.requires_grad}
    optimizers = build(named)
    groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    batches = [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)]
    for step in range(steps):
        models["net"].zero_grad()
        job.loss(models, job.collate(batches[step % len(batches)]), {}).backward()
        if job.clip:
            nn.utils.clip_grad_norm_(named.values(), job.clip)
        for group, rate in groups:
            group["lr"] = rate * min(1, (step + 1) / 2)
        for optimizer in optimizers:
            optimizer.step()
    return jobs.named_weights(job, models), optimizers
