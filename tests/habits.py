"""What research code does to its models and optimizers, and the plain loop for it. Nothing here imports scaletrain."""

import copy
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from jobs import BATCH, SGD, STEPS, Block, Job, stack

SHARDED = ("fsdp", "zero2", "zero3")


class Habit:
    """`before` and `after` surround a step's update. `refused` has the error's words, by backend."""

    frozen = ()
    ranks_to_train = 2
    ranks_to_refuse = 1  # a small trial should show it, and a group takes long to replace after an error
    refused = {}  # noqa: RUF012
    config = {}  # noqa: RUF012

    def build(self):
        torch.manual_seed(1)
        self.net = self.network()
        self.models = {"net": self.net, **self.others()}
        self.prepare()
        return self.models

    def network(self):
        return stack(5, 5)

    def others(self):
        return {}

    def prepare(self):
        pass

    def optimizer(self, groups):
        return torch.optim.SGD(groups, **{key: value for key, value in SGD.items() if key != "type"})

    def before(self, step):
        pass

    def loss(self, batch, step):
        return F.mse_loss(self.net(batch["z"]), batch["x"])

    def after(self, step):
        pass


def plain_loop(kind, steps=STEPS):
    """Whole batches in index order. Returns the trained model's weights."""
    habit, job = kind(), Job()
    models, examples = habit.build(), job.examples()
    for name in habit.frozen:
        models[name].eval().requires_grad_(False)
    optimizer = habit.optimizer([{"params": [p for p in habit.net.parameters() if p.requires_grad]}])
    batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]
    for step in range(steps):
        habit.before(step)
        optimizer.zero_grad()
        habit.loss(job.collate(batches[step % len(batches)]), step).backward()
        if "clip_norm" in habit.config:
            nn.utils.clip_grad_norm_(habit.net.parameters(), habit.config["clip_norm"])
        if "clip_value" in habit.config:
            nn.utils.clip_grad_value_(habit.net.parameters(), habit.config["clip_value"])
        optimizer.step()
        habit.after(step)
    return {f"net/{key}": value for key, value in habit.net.state_dict().items()}


# Weights, between updates


class ClampThroughData(Habit):
    def after(self, step):
        for parameter in self.net.parameters():
            parameter.data.clamp_(-0.3, 0.3)


class ClampWithoutGrad(Habit):
    @torch.no_grad()
    def after(self, step):
        for parameter in self.net.parameters():
            parameter.clamp_(-0.3, 0.3)


class ZeroRows(Habit):
    def after(self, step):
        self.net[1].up.weight.data[:2] = 0
        self.net[0].weight.detach()[-1].fill_(0.5)


class AssignData(Habit):
    def after(self, step):
        for layer in (self.net[0], self.net[1].up):
            layer.weight.data = F.normalize(layer.weight.data, dim=0)


class ResetOnce(Habit):
    def before(self, step):
        if step == 4:
            torch.manual_seed(7)
            self.net[1].up.reset_parameters()
            self.net[3].weight.data.normal_(0, 0.1)


class ShrinkThroughStateDict(Habit):
    def after(self, step):
        self.net.load_state_dict({key: 0.9 * value for key, value in self.net.state_dict().items()})


class ThroughOneVector(Habit):
    def after(self, step):
        vector = nn.utils.parameters_to_vector(self.net.parameters())
        nn.utils.vector_to_parameters(5 * vector.detach() / vector.detach().norm(), self.net.parameters())


class SwapAndRestore(Habit):
    def after(self, step):
        weight = self.net[1].up.weight
        kept, weight.data = weight.data, torch.zeros(weight.shape)
        weight.data = kept


class KeptParameters(Habit):
    """FSDP replaces the parameters that this list was made of."""

    def prepare(self):
        self.weights = [parameter for parameter in self.net.parameters() if parameter.ndim == 2]

    @torch.no_grad()
    def after(self, step):
        torch._foreach_mul_(self.weights, 3 / sum(weight.norm() for weight in self.weights).sqrt().item())


class ViewAcrossTheUpdate(Habit):
    def before(self, step):
        self.view = self.net[1].up.weight.data
        self.earlier = self.view.clone()

    def after(self, step):
        self.view.lerp_(self.earlier, 0.5)


class DecayBySize(Habit):
    def after(self, step):
        for parameter in self.net.parameters():
            parameter.data.mul_(1 - parameter.dim() * len(parameter) / 1000 - parameter.numel() / 10000)


class ReplaceParameter(Habit):
    refused = dict.fromkeys(("ddp", *SHARDED), "replaces, renames or resizes net/1.up.bias")

    def after(self, step):
        self.net[1].up.bias = nn.Parameter(torch.zeros(15))


class LoadByAssigning(Habit):
    refused = dict.fromkeys(("ddp", *SHARDED), "replace")

    def after(self, step):
        self.net.load_state_dict({key: 0.5 * value for key, value in self.net.state_dict().items()}, assign=True)


class ReplaceLayer(Habit):
    refused = dict.fromkeys(("ddp", *SHARDED), "replaces, renames or resizes net/3.weight")

    def after(self, step):
        self.net[3] = nn.Linear(7, 5)


class PruneLater(Habit):
    refused = dict.fromkeys(("ddp", *SHARDED), "replaces, renames or resizes net/3.weight")

    def after(self, step):
        prune.l1_unstructured(self.net[3], "weight", 0.5)


class SwapRows(Habit):
    def network(self):
        return nn.Sequential(nn.Linear(5, 6), Block(6), Block(6), nn.Linear(6, 5))

    def after(self, step):
        weight = self.net[1].up.weight
        weight.data[[0, 1]] = weight.data[[1, 0]]


# Teachers


class Teacher(Habit):
    frozen = ("teacher",)

    def others(self):
        return {"teacher": copy.deepcopy(self.net)}

    def loss(self, batch, step):
        return super().loss(batch, step) + F.mse_loss(self.net(batch["x"]), self.models["teacher"](batch["z"]))

    @torch.no_grad()
    def after(self, step):
        for own, students in zip(self.models["teacher"].parameters(), self.net.parameters(), strict=True):
            own.lerp_(students, 0.5)


class TargetNetwork(Teacher):
    def after(self, step):
        if step % 2:
            self.models["teacher"].load_state_dict(self.net.state_dict())


class KeptStateDict(Teacher):
    refused = dict.fromkeys(SHARDED, "is a view of net/0.weight from before the run")

    def prepare(self):
        self.fast, self.slow = (list(model.state_dict().values()) for model in self.models.values())

    def after(self, step):
        for slow, fast in zip(self.slow, self.fast, strict=True):
            slow.lerp_(fast, 0.5)


class TeacherInTheLoss(Teacher):
    refused = dict.fromkeys(("ddp", *SHARDED), "in each micro-batch")

    def loss(self, batch, step):
        Teacher.after(self, step)
        return super().loss(batch, step)

    def after(self, step):
        pass


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = stack(5, 5), stack(5, 5).requires_grad_(False)

    def forward(self, x):
        return self.query(x) + self.key(x)

    def follow(self):
        for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
            key.data = key.data * 0.5 + query.data * 0.5


class Moco(Habit):
    def network(self):
        return Pair()

    def before(self, step):
        self.net.follow()


class MocoInTheLoss(Moco):
    refused = dict.fromkeys(("ddp", *SHARDED), "Change it in train_step")

    def before(self, step):
        pass

    def loss(self, batch, step):
        self.net.follow()
        return super().loss(batch, step)


class MocoInOneMicroBatch(MocoInTheLoss):
    config = {"micro_batch_size": 7}  # noqa: RUF012
    refused = dict.fromkeys(("fsdp", "zero3"), "only a working copy")


# Weights, inside a loss


class MaskInAPreHook(Habit):
    refused = dict.fromkeys(SHARDED, "changes net/1.up.weight in place")

    def prepare(self):
        self.net[1].up.register_forward_pre_hook(self.mask)

    def mask(self, layer, inputs):
        layer.weight.data[:2] = 0


class LateWriteInTheLoss(Habit):
    refused = dict.fromkeys(SHARDED, "changes net/0.weight in place")

    def loss(self, batch, step):
        if step == 5:
            self.net[0].weight.data.clamp_(-0.1, 0.1)
        return super().loss(batch, step)


class ClampABlockInTheLoss(Habit):
    refused = dict.fromkeys(("zero2", "zero3"), "changes net/1.up.weight in place")

    def loss(self, batch, step):
        self.net[1].up.weight.data.clamp_(-0.1, 0.1)
        return super().loss(batch, step)


class NormaliseInTheLoss(ClampABlockInTheLoss):
    def loss(self, batch, step):
        with torch.no_grad():
            self.net[1].up.weight.copy_(F.normalize(self.net[1].up.weight))
        return Habit.loss(self, batch, step)


class NormInTheLoss(Habit):
    def loss(self, batch, step):
        with torch.no_grad():
            norm = torch.stack([parameter.norm() for parameter in self.net.parameters()]).norm()
        return super().loss(batch, step) * norm / 5


class NormInARecomputation(Habit):
    def scaled(self, hidden):
        norm = sum(parameter.detach().norm().item() for parameter in self.net[2].parameters())
        return (self.net[1](hidden) * norm / self.net[2].up.weight.numel()).tanh()

    def loss(self, batch, step):
        hidden = checkpoint(self.scaled, self.net[0](batch["z"]), use_reentrant=False)
        return F.mse_loss(self.net[3](self.net[2](hidden)), batch["x"])


class NormThroughData(Habit):
    def loss(self, batch, step):
        loss = super().loss(batch, step)
        return loss * sum(parameter.data.abs().sum().item() for parameter in self.net.parameters()) / 100


class LikeAParameter(Habit):
    def loss(self, batch, step):
        parameter = self.net[1].up.weight
        return super().loss({**batch, "z": batch["z"].double().to(parameter) + parameter.new_ones(5)}, step)


class Penalty(Habit):
    def loss(self, batch, step):
        return super().loss(batch, step) + 0.01 * sum(parameter.abs().sum() for parameter in self.net.parameters())


class PartOfABlockAfterwards(Habit):
    """As in DiT, whose last layer is conditioned by the first block's embedding."""

    def loss(self, batch, step):
        hidden = self.net[2](self.net[1](self.net[0](batch["z"])))
        return F.mse_loss(self.net[3](self.net[1].norm(hidden)), batch["x"])


class PartOfABlockBeforehand(Habit):
    def loss(self, batch, step):
        hidden = self.net[2].norm(self.net[0](batch["z"]))
        return F.mse_loss(self.net[3](self.net[2](self.net[1](hidden))), batch["x"])


# Gradients


class MaskHook(Habit):
    def prepare(self):
        for layer in (self.net[0], self.net[1].up):
            mask = torch.rand(layer.weight.shape) > 0.5
            layer.weight.register_hook(lambda gradient, mask=mask: gradient * mask)


class ClampHook(Habit):
    config = {"clip_norm": 0.1}  # noqa: RUF012

    def prepare(self):
        for parameter in self.net.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))


class NormalisingHookAfterAccumulation(Habit):
    def prepare(self):
        for parameter in self.net.parameters():
            parameter.register_post_accumulate_grad_hook(self.normalise)

    def normalise(self, parameter):
        parameter.grad.mul_(0.1 * (0.1 + parameter.norm()) / parameter.grad.norm())


class NanToZeroHook(Habit):
    def prepare(self):
        self.net[3].bias.register_hook(torch.nan_to_num)
        self.net[3].register_forward_hook(lambda layer, _, output: output + (0 * layer.bias).sqrt())


class HookForSomeSteps(Habit):
    handles = ()

    def before(self, step):
        if 1 <= step <= 4:
            self.handles = [p.register_hook(torch.sign) for p in (self.net[0].bias, self.net[1].up.bias)]

    def after(self, step):
        for handle in self.handles:
            handle.remove()


class HookFromTheFirstLoss(Habit):
    hooked = False

    def loss(self, batch, step):
        if not self.hooked:
            self.hooked = [p.register_hook(torch.sign) for p in (self.net[0].bias, self.net[1].up.bias)]
        return super().loss(batch, step)


class ReversedGradient(Habit):
    def prepare(self):
        self.net[1].register_full_backward_hook(lambda _, inputs, outputs: (-0.5 * inputs[0],))


class ClipByValue(Habit):
    config = {"clip_value": 0.02}  # noqa: RUF012


class ZeroGradInTheLoss(Habit):
    def loss(self, batch, step):
        self.net.zero_grad()
        return super().loss(batch, step)


class BackwardInTheLoss(Habit):
    refused = dict.fromkeys(SHARDED, "calls backward() itself")

    def loss(self, batch, step):
        self.net(batch["x"]).square().mean().backward()
        return super().loss(batch, step)


class SaliencyAfterTheUpdate(Habit):
    refused = {"fsdp": "outside its own module's call", "zero2": "calls backward()", "zero3": "calls backward()"}  # noqa: RUF012

    def after(self, step):
        self.net(torch.ones(2, 5, requires_grad=True)).sum().backward()


class ReentrantTwice(Habit):
    ranks_to_refuse = 2
    refused = dict.fromkeys(("ddp", "zero2", "zero3"), "use_reentrant=True")

    def loss(self, batch, step):
        hidden = self.net[0](batch["z"])
        for block in self.order():
            hidden = checkpoint(block, hidden, use_reentrant=True)
        return F.mse_loss(self.net[3](hidden), batch["x"])

    def order(self):
        return self.net[1], self.net[2], self.net[1]


class ReentrantOnce(ReentrantTwice):
    refused = {"ddp": "use_reentrant=True"}  # noqa: RUF012

    def order(self):
        return self.net[1], self.net[2]


class ReentrantInTwoForwards(ReentrantOnce):
    refused = ReentrantTwice.refused

    def loss(self, batch, step):
        return super().loss(batch, step) + super().loss({**batch, "z": batch["x"]}, step)


class OneTrainedTensor(Habit):
    def network(self):
        return nn.Linear(5, 5, bias=False)


# Flags, modes and attributes


class FreezeOnce(Habit):
    def before(self, step):
        if step == 2:
            self.net[0].requires_grad_(False)
            self.net[1].up.requires_grad_(False)
            self.net[2].requires_grad_(False)
        if step == 5:
            self.net.requires_grad_(True)


class FreezeOnceInTheLoss(Habit):
    def loss(self, batch, step):
        if step == 2:
            self.net[0].requires_grad_(False)
            self.net[1].up.requires_grad_(False)
        return super().loss(batch, step)


class Scaled(Block):
    def __init__(self):
        super().__init__(7)
        self.temperature, self.stage = 1.0, 1
        self.shift = torch.zeros(7)
        self.register_buffer("bias", torch.zeros(7), persistent=False)

    def forward(self, x):
        return super().forward(x + self.shift + self.bias) * self.temperature / self.stage * (1 + self.training) / 2


class ModeOnce(Habit):
    def network(self):
        return stack(5, 5, Scaled)

    def before(self, step):
        if step == 2:
            self.net[1].eval()


class AttributesOnce(ModeOnce):
    def before(self, step):
        if step == 1:
            self.net[1].temperature, self.net[2].stage, self.net[2].norm.eps = 0.5, 2, 0.3


class Configured(nn.Linear):
    def __init__(self, config):
        super().__init__(7, 7)
        self.config, self.scaling, self.weights, self.bounds = config, {"default": 1.0}, [1.0], (-9, 9)

    def forward(self, x):
        scale = self.config.temperature * self.config.rope["factor"] * self.scaling["default"] * sum(self.weights)
        return (super().forward(x) * scale + getattr(self, "shift", 0)).clamp(*self.bounds)


class NestedAttributesOnce(Habit):
    def network(self):
        config = SimpleNamespace(temperature=1.0, rope={"factor": 1})
        return stack(5, 5, lambda: Configured(config))

    def after(self, step):
        if step == 1:
            first, second = self.net[1:3]
            second.config.temperature = 0.4
            second.config.rope["factor"] = 2
            first.scaling["default"] = 0.7
            first.weights.append(0.5)
            first.bounds = (-0.4, 0.5)
            second.shift = 0.2


class MakesAHelper(nn.Linear):
    """Its switch must not come back without the helper."""

    def forward(self, x):
        if not hasattr(self, "ready"):
            self.ready, self.helper = True, nn.Tanh()
        return self.helper(super().forward(x))


class CachesInADict(nn.Linear):
    def __init__(self):
        super().__init__(7, 7)
        self.cache = {"scale": 0.0, "table": None}

    def forward(self, x):
        if self.cache["scale"] != 0.5:
            self.cache.update(scale=0.5, table=0.5 * torch.arange(7, device=x.device))
        return super().forward(x) + self.cache["table"]


class LazyDict(Habit):
    def network(self):
        return stack(5, 5, CachesInADict)


class LazyHelper(Habit):
    def network(self):
        return stack(5, 5, lambda: MakesAHelper(7, 7))


class UnsavedTensors(ModeOnce):
    def after(self, step):
        self.net[1].bias += 0.1
        self.net[2].shift = self.net[2].shift - 0.1


class OtherKindsOfState(ModeOnce):
    def prepare(self):
        self.net[1].shift = torch.ones(7, dtype=torch.long)

    def before(self, step):
        self.net[1].shift = 0.9 * self.net[1].shift
        if step == 1:
            self.net[1].stage, self.net[2].temperature = 2, np.linspace(0, 1, 3)[1]
            self.net[2].register_buffer("fisher", torch.arange(3.0))


class Caching(Block):
    def __init__(self):
        super().__init__(7)
        self.ready, self.norm.table = False, None

    def forward(self, x):
        if not self.ready:
            self.ready, self.norm.table = True, torch.arange(7.0)
        return super().forward(x + self.norm.table / 7)


class LazyCache(Habit):
    def network(self):
        return stack(5, 5, Caching)


# Optimizers


class OneCycle(Habit):
    def optimizer(self, groups):
        optimizer = super().optimizer(groups)
        self.scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=STEPS + 1)
        return optimizer

    def after(self, step):
        self.scheduler.step()


class ChainedSchedulers(OneCycle):
    def optimizer(self, groups):
        optimizer = Habit.optimizer(self, groups)
        phases = [lr_scheduler.LambdaLR(optimizer, lambda step: 0.3), lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]
        self.scheduler = lr_scheduler.SequentialLR(optimizer, phases, [1])
        return optimizer


class WarmUpFirst(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, afterwards):
        self.afterwards = afterwards
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]

    def step(self):
        return self.afterwards.step() if self.last_epoch >= 1 else super().step()


class NestedSchedulers(OneCycle):
    def optimizer(self, groups):
        optimizer = Habit.optimizer(self, groups)
        self.scheduler = WarmUpFirst(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, STEPS))
        return optimizer


class SchedulerOnAdam(OneCycle):
    def optimizer(self, groups):
        optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
        self.scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
        return optimizer


class EditGroupsOnce(Habit):
    def optimizer(self, groups):
        self.own = super().optimizer(groups)
        return self.own

    def before(self, step):
        if step == 2:
            self.own.param_groups[0].update(lr=0.02, weight_decay=0.3)


class RateBesideASchedule(EditGroupsOnce):
    config = {"schedule": "cosine"}  # noqa: RUF012
    refused = dict.fromkeys(("ddp", *SHARDED), "so does the config's schedule")


class AddAGroup(EditGroupsOnce):
    refused = dict.fromkeys(("ddp", *SHARDED), "make them a part")

    def before(self, step):
        self.own.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})


class ResetMomentum(EditGroupsOnce):
    def before(self, step):
        if step % 2:
            self.own.state.clear()


class ResetMomentumByParameter(EditGroupsOnce):
    refused = dict.fromkeys(SHARDED, "optimizer.state.values()")

    def before(self, step):
        for parameter in self.net[1].parameters():
            if parameter in self.own.state:
                self.own.state[parameter]["momentum_buffer"].zero_()


class DecayThroughTheGroups(EditGroupsOnce):
    def before(self, step):
        for group in self.own.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) / (1 + step)
            for parameter in group["params"]:
                parameter.data.mul_(0.9)


class ClampInAStepHook(Habit):
    """The hook reaches for the model's own parameters, which a trial of the optimizer must leave alone."""

    refused = dict.fromkeys(("zero2", "zero3"), "uses a model's own")

    def optimizer(self, groups):
        optimizer = super().optimizer(groups)
        optimizer.register_step_post_hook(self.hook)
        return optimizer

    def hook(self, *_):
        for parameter in self.net.parameters():
            parameter.data.clamp_(-0.3, 0.3)


class ClipInAStepHook(ClampInAStepHook):
    def optimizer(self, groups):
        optimizer = Habit.optimizer(self, groups)
        optimizer.register_step_pre_hook(self.hook)
        return optimizer

    def hook(self, *_):
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)


class ClampInAPatchedStep(ClampInAStepHook):
    def optimizer(self, groups):
        optimizer = Habit.optimizer(self, groups)
        step = optimizer.step
        optimizer.step = lambda **options: (step(**options), self.hook())
        return optimizer


class SparingSgd(torch.optim.SGD):
    def __init__(self, groups, spared):
        super().__init__(groups, lr=0.1)
        self.spared = set(spared)

    @torch.no_grad()
    def step(self, closure=None):
        for tensor in self.param_groups[0]["params"]:
            if tensor not in self.spared:
                tensor.mul_(0.9)
        super().step()


class NoDecayByIdentity(Habit):
    refused = dict.fromkeys(SHARDED, "keeps a list")

    def optimizer(self, groups):
        return SparingSgd(groups, [parameter for parameter in self.net.parameters() if parameter.ndim == 1])


class DecayInStepHooks(Habit):
    def optimizer(self, groups):
        optimizer = super().optimizer(groups)
        optimizer.register_step_pre_hook(self.hook)
        optimizer.register_step_post_hook(self.hook)
        return optimizer

    def hook(self, optimizer, *_):
        for tensor in optimizer.param_groups[0]["params"]:
            tensor.data.mul_(0.98)


class CountingSgd(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.3, "count": torch.zeros(())})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad * group["lr"] / (group["count"] + self.calls))


class CountInTheGroup(Habit):
    def optimizer(self, groups):
        return CountingSgd(groups)
