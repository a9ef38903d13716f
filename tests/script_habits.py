"""Habits of well-known training scripts. Nothing here imports scaletrain."""

import copy

import habits
import torch
import torch.nn.functional as F
from habits import SHARDED, Habit
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint_sequential

from jobs import Block, stack


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class GradientReversal(Habit):
    def loss(self, batch, step):
        return F.mse_loss(self.net[2:](Reverse.apply(self.net[:2](batch["z"]), step / 10)), batch["x"])


class ClampActivationGradient(Habit):
    def loss(self, batch, step):
        hidden = self.net[:2](batch["z"])
        hidden.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
        return F.mse_loss(self.net[2:](hidden), batch["x"])


class ClampInAModuleHook(Habit):
    def prepare(self):
        self.net[2].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0].clamp(-0.005, 0.005),))
        self.net[3].register_full_backward_pre_hook(lambda _, outputs: (outputs[0].clamp(-0.03, 0.03),))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return F.hardtanh(gradient, -0.005, 0.005)


class ClampedStraightThrough(Habit):
    def loss(self, batch, step):
        return F.mse_loss(self.net[2:](StraightThrough.apply(self.net[:2](batch["z"]))), batch["x"])


class PseudoLabels(Habit):
    def network(self):
        return stack(5, 5, habits.Scaled)

    def loss(self, batch, step):
        self.net.eval()
        with torch.no_grad():
            target = self.net(batch["x"])
        self.net.train()
        return F.mse_loss(self.net(batch["z"]), target + batch["x"])


class ForwardBetweenUpdates(Habit):
    @torch.no_grad()
    def before(self, step):
        self.baseline = self.net(torch.eye(5)).mean().item()

    def loss(self, batch, step):
        return F.mse_loss(self.net(batch["z"]), batch["x"] + self.baseline)


class MoveEveryStep(Habit):
    def before(self, step):
        self.net.to("cpu").float()

    def loss(self, batch, step):
        self.net.to(batch["z"].device)
        return super().loss(batch, step)


class ClipWithApply(Habit):
    def after(self, step):
        self.net.apply(self.clip)

    def clip(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data = torch.renorm(module.weight.data, 2, 0, 0.5)


class PrunedInTheBuilder(Habit):
    def prepare(self):
        prune.l1_unstructured(self.net[0], "weight", 0.3)
        prune.l1_unstructured(self.net[1].up, "weight", 0.3)


class MagnitudeMasks(Habit):
    def after(self, step):
        weights = [parameter for name, parameter in self.net.named_parameters() if "up.weight" in name]
        threshold = torch.cat([weight.data.abs().view(-1) for weight in weights]).quantile(step / 20)
        for weight in weights:
            weight.data.masked_fill_(weight.data.abs() < threshold, 0)


class Parametrized(Habit):
    def prepare(self):
        parametrizations.weight_norm(self.net[0])
        parametrizations.orthogonal(self.net[1].up, orthogonal_map="householder")


class ShortenedEmbeddings(Habit):
    refused = dict.fromkeys(SHARDED, "changes net/0.weight in place")
    ranks_to_train = 1

    def network(self):
        return nn.Sequential(nn.Embedding(5, 7, padding_idx=0, max_norm=1.0), Block(7), Block(7), nn.Linear(7, 5))

    def loss(self, batch, step):
        return F.mse_loss(self.net(batch["z"].argmax(1)), batch["x"])


class FunctionalCall(Habit):
    refused = {"zero3": "called with other tensors"}  # noqa: RUF012

    def loss(self, batch, step):
        halved = {name: parameter / 2 for name, parameter in self.net.named_parameters()}
        return F.mse_loss(torch.func.functional_call(self.net, halved, batch["z"]), batch["x"])


class WeightAveraging(habits.Teacher):
    def others(self):
        return {"teacher": AveragedModel(self.net)}

    def after(self, step):
        self.models["teacher"].update_parameters(self.net)


class AverageOfStateDicts(habits.Teacher):
    @torch.no_grad()
    def after(self, step):
        pairs = zip(self.models["teacher"].state_dict().values(), self.net.state_dict().values(), strict=True)
        for own, students in pairs:
            own.copy_(0.5 * own + 0.5 * students)


class Snapshot(Habit):
    refused = dict.fromkeys(("fsdp", "zero3"), "can't be copied")

    def before(self, step):
        self.earlier = copy.deepcopy(self.net)

    @torch.no_grad()
    def after(self, step):
        target = self.earlier(torch.eye(5)).mean()
        self.net[3].bias.add_(target)


class FeaturesByHook(Habit):
    def prepare(self):
        self.net[1].register_forward_hook(lambda module, inputs, output: setattr(self, "features", output))

    def loss(self, batch, step):
        return super().loss(batch, step) + 0.1 * self.features.square().mean()


class InnerFeaturesByHook(FeaturesByHook):
    def prepare(self):
        self.net[2].up.register_forward_hook(lambda module, inputs, output: setattr(self, "features", output))


class AdversarialInputs(Habit):
    def loss(self, batch, step):
        inputs = batch["z"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(F.mse_loss(self.net(inputs), batch["x"]), inputs)
        return F.mse_loss(self.net(batch["z"] + 0.1 * slope.sign()), batch["x"])


class PerturbAndRestore(Habit):
    refused = {"zero3": "changes net/0.weight in place"}  # noqa: RUF012

    def loss(self, batch, step):
        weight = self.net[0].weight
        kept = weight.data.clone()
        with torch.no_grad():
            weight.data.add_(0.1)
            target = self.net(batch["x"])
            weight.data.copy_(kept)
        return F.mse_loss(self.net(batch["z"]), target)


class ElasticWeights(Habit):
    def prepare(self):
        self.anchors = {name: parameter.detach().clone() for name, parameter in self.net.named_parameters()}

    def loss(self, batch, step):
        drift = sum((p - self.anchors[name]).square().sum() for name, p in self.net.named_parameters())
        return super().loss(batch, step) + drift


class TiedDecoder(Habit):
    def loss(self, batch, step):
        return F.mse_loss(F.linear(self.net[:3](batch["z"]), self.net[0].weight.t()), batch["x"])


class Attention(Habit):
    def network(self):
        layer = nn.TransformerEncoderLayer(6, 2, 9, dropout=0.0, batch_first=True)
        return nn.Sequential(nn.Linear(5, 6), nn.TransformerEncoder(layer, 2), nn.Linear(6, 5))

    def loss(self, batch, step):
        return F.mse_loss(self.net(torch.stack([batch["z"], batch["x"]], 1))[:, 0], batch["x"])


class CheckpointedSegments(Habit):
    def loss(self, batch, step):
        return F.mse_loss(checkpoint_sequential(self.net, 2, batch["z"], use_reentrant=False), batch["x"])


class GradualUnfreezing(Habit):
    def before(self, step):
        for depth, layer in enumerate(reversed(self.net)):
            for parameter in layer.parameters():
                parameter.requires_grad = depth <= step


class GradientCentralisation(Habit):
    def prepare(self):
        for parameter in self.net.parameters():
            if parameter.ndim > 1:
                parameter.register_hook(lambda gradient: gradient - gradient.mean(1, keepdim=True))


class GradientNoise(Habit):
    """Its generator is its own, since a plain loop doesn't seed torch's by position."""

    def prepare(self):
        self.net[1].up.weight.register_hook(self.add_noise)

    def before(self, step):
        self.generator = torch.Generator().manual_seed(step)

    def add_noise(self, gradient):
        return gradient + 0.01 * torch.randn(gradient.shape, generator=self.generator)


class WarmUpByHand(habits.EditGroupsOnce):
    def before(self, step):
        for group in self.own.param_groups:
            group["lr"] = 0.1 * min(1, (step + 1) / 3)
            group["momentum"] = 0.5 + step / 20


class DecayByHand(habits.EditGroupsOnce):
    def before(self, step):
        for group in self.own.param_groups:
            group["lr"] *= 0.8


class WarmRestarts(habits.OneCycle):
    def optimizer(self, groups):
        optimizer = Habit.optimizer(self, groups)
        self.parts = {"schedulers": [torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2)]}
        return optimizer

    def after(self, step):
        self.parts["schedulers"][0].step()


class Lookahead(torch.optim.SGD):
    def __init__(self, groups):
        super().__init__(groups, lr=0.1)
        self.taken = 0

    @torch.no_grad()
    def step(self):
        stepped = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        for parameter in stepped:
            self.state[parameter].setdefault("slow", parameter.detach().clone())
        super().step()
        self.taken += 1
        for parameter in stepped if self.taken % 2 == 0 else ():
            parameter.copy_(self.state[parameter]["slow"].lerp_(parameter, 0.5))


class SlowWeights(Habit):
    def optimizer(self, groups):
        return Lookahead(groups)
