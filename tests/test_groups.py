"""An optimizer's parameter groups: what chooses them, their own classes, `lr_scale`, and shapes that are refused."""

import copy

import pytest
import torch

import jobs
import scaletrain as st
from harness import distance, newest, stored, train_job, weights
from toy import Toy, config, examples, network, train, variant


class Naming(torch.optim.SGD):
    """It applies an `lr_scale` of its own, which is no plain factor."""

    def __init__(self, params, lr=0.05, lr_scale=1.0):
        super().__init__(params, lr)
        for group in self.param_groups:
            group.setdefault("lr_scale", lr_scale)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * group["lr_scale"] ** 2 * parameter.grad


class Reading(Naming):
    def __init__(self, params, **settings):
        super().__init__(params, **settings)


class Ignoring(torch.optim.SGD):
    def __init__(self, params, **settings):
        super().__init__(params, **settings)


class Fixed(Toy):
    def models(self):
        torch.manual_seed(0)
        return {"net": network()}

    def data(self):
        return {"train": examples(8)}


class Own(Fixed):
    def optimizer(self, name, groups):
        return torch.optim.SGD(groups, lr=0.2)


def plain(kind, rate, scaled_rate):
    net, batch = Fixed().models()["net"], torch.utils.data.default_collate(examples(8))
    optimizer = kind([{"params": net[2].parameters()}, {"params": net[0].parameters(), "lr": scaled_rate}], lr=rate)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(batch["x"]), batch["y"]).backward()
        optimizer.step()
        schedule.step()
    return {f"net/{name}": value for name, value in net.state_dict().items()}


@pytest.mark.parametrize(
    ("task", "settings", "group", "expected"),
    [
        (Fixed, {"lr": 0.02}, {}, (torch.optim.AdamW, 0.02, 0.01)),
        (Fixed, {"type": "RMSprop"}, {}, (torch.optim.RMSprop, 0.01, 0.005)),
        (Fixed, {"type": "SGD", "lr": 0.1}, {"lr": 0.6}, (torch.optim.SGD, 0.1, 0.3)),
        (Own, {}, {}, (torch.optim.SGD, 0.2, 0.1)),
        (Fixed, {"type": f"{__name__}:Ignoring", "lr": 0.2}, {}, (torch.optim.SGD, 0.2, 0.1)),
        (Fixed, {"type": f"{__name__}:Naming", "lr": 0.2}, {}, (torch.optim.SGD, 0.2, 0.05)),
        (Fixed, {"type": f"{__name__}:Reading", "lr": 0.2}, {}, (torch.optim.SGD, 0.2, 0.05)),
    ],
)
def test_lr_scale_is_a_factor_on_the_groups_rate_unless_the_class_has_its_own(
    tmp_path, task, settings, group, expected
):
    optimizer = settings | {"groups": [{"match": "0.*", "lr_scale": 0.5} | group]}
    optimizer["schedule"] = {"type": "step", "step_size": 2, "gamma": 0.5}
    for stop in (1, 4):
        st.train(config(tmp_path, steps=4, stop_at_step=stop) | {"optimizer": optimizer}, task)
    assert distance(weights(tmp_path), plain(*expected)) < 1e-6


def test_lr_scale_moves_between_engines(ranks, tmp_path):
    job = jobs.Regression()
    optimizers = {"scaled": {"lr_scale": 0.25}, "absolute": {"lr": 0.25 * 0.02}}
    for name, group in optimizers.items():
        optimizer = {"type": "SGD", "lr": 0.02, "groups": [{"match": "*bias"} | group]}
        for backend, stop in (("fsdp", 2), ("zero3", 4), ("ddp-zero1", 6)) if name == "scaled" else (("ddp", 6),):
            ranks(2).run(train_job, job, tmp_path / name, backend, optimizer=optimizer, stop_at_step=stop)
    assert distance(weights(tmp_path / "scaled"), weights(tmp_path / "absolute")) < 1e-6


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"groups": [{"match": "*", "lr_scale": -1}]}, "lr_scale: should be a number from 0 up"),
        ({"groups": [{"match": "*", "lr_scale": "half"}]}, "lr_scale: should be a number from 0 up"),
        ({"groups": [{"ndim": 3}]}, r"groups\[0\] matches no trainable parameter: .* ndim \[3\].* have ndim \[1, 2\]"),
        ({"groups": [{"match": "*bias", "ndim": 2}]}, r"matches no trainable .*'\*bias'\] have ndim \[1\]"),
        ({"groups": [{"match": "*weight"}, {"ndim": 2}]}, r"groups\[1\] gets no parameter: .* take 0.weight, 2.weight"),
        ({"groups": [{"ndim": [1, 2]}, {"match": "0.*", "type": "SGD"}]}, r"groups\[1\] gets no parameter"),
        ({"groups": [{"type": "Muon"}]}, 'Muon of .net. can.t step the 1-D parameters 0.bias, 2.bias. Add "ndim": 2'),
        ({"groups": [{"ndim": 2, "type": "Moun"}]}, r"groups\[\].type: torch.optim has no 'Moun'. Did you mean 'Muon'"),
        ({"groups": [{"ndim": 2, "type": "Muon", "betas": [0, 0]}]}, "'optimizer.groups.betas' for Muon"),
        ({"groups": [{"ndim": 2, "type": "Muon", "adjust_lr_fn": "rms"}]}, "function rms is not supported"),
        ({"lr_scale": 0.5}, r"optimizer\.groups\[\]\.lr_scale"),
        ({"min_factor": 0.5}, "optimizer.schedule.min_factor"),
    ],
)
def test_mistakes_are_named(tmp_path, optimizer, message):
    with pytest.raises(st.UsageError, match=message):
        train(tmp_path, optimizer=optimizer)


def test_muon_on_a_bias_names_the_parameters_and_a_way_that_works(tmp_path):
    with pytest.raises(st.UsageError, match=r"Muon of 'net' can't step the 1-D parameters 0\.bias, 2\.bias.*parts="):
        train(tmp_path, optimizer={"type": "Muon"})
    parts = {"matrices": ["0.weight", "2.weight"], "biases": ["0.bias", "2.bias"]}
    split = variant(models=lambda self: {"net": st.Model(network, parts=parts)})
    assert train(tmp_path, split, optimizer={"type": "Muon"}, optimizers={"biases": {"type": "AdamW"}}).step == 6


def test_muon_beside_adamw_steps_as_in_plain_torch(tmp_path):
    """In whole batches, since Muon rounds the gradient to bf16."""
    ours = network()
    plain = copy.deepcopy(ours)
    parts = {"matrices": ["0.weight", "2.weight"], "biases": ["0.bias", "2.bias"]}
    task = variant(
        models=lambda self: {"net": st.Model(ours, parts=parts)},
        data=lambda self: {"train": st.Data(examples(8), shuffle=False)},
    )
    train(
        tmp_path,
        task,
        micro_batch_size=8,
        optimizer={"type": "Muon", "lr": 0.05},
        optimizers={"biases": {"type": "AdamW"}},
    )

    muon = torch.optim.Muon([plain[0].weight, plain[2].weight], lr=0.05)
    adamw = torch.optim.AdamW([plain[0].bias, plain[2].bias], lr=0.05)
    batch = torch.utils.data.default_collate(examples(8))
    for _ in range(6):
        plain.zero_grad()
        torch.nn.functional.cross_entropy(plain(batch["x"]), batch["y"]).backward()
        muon.step()
        adamw.step()
    assert distance(weights(tmp_path), {f"net/{name}": value for name, value in plain.state_dict().items()}) < 1e-5


class ClipsItsStep(torch.optim.SGD):
    """Its `clip_value` limits how far a weight moves, not the gradient."""

    def __init__(self, params, lr=0.1, clip_value=1.0):
        super().__init__(params, lr)
        self.limit = clip_value

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter -= (group["lr"] * parameter.grad).clamp(-self.limit, self.limit)


def test_a_class_with_a_clip_value_of_its_own_gets_it(tmp_path):
    job = jobs.Regression()
    optimizer = {"type": "test_groups:ClipsItsStep", "lr": 0.1, "clip_value": 0.002}
    train_job(job, tmp_path, steps=1, optimizer=optimizer)
    models = job.build()
    job.loss(models, job.collate(job.examples()[: jobs.BATCH]), {}).backward()
    ClipsItsStep(models["net"].parameters(), lr=0.1, clip_value=0.002).step()
    assert distance(weights(tmp_path), jobs.named_weights(job, models)) < 1e-6


def test_patterns_alone_may_be_overshadowed(tmp_path):
    assert train(tmp_path, optimizer={"groups": [{"match": "*"}, {"match": "0.*"}]}).step == 6


def test_a_groups_type_is_refused_beside_the_tasks_optimizer(tmp_path):
    with pytest.raises(st.UsageError, match=r"names the type 'Muon', but the task's optimizer\(\) builds"):
        train(tmp_path, Own, optimizer={"groups": [{"ndim": 2, "type": "Muon"}]})


class Typed(torch.optim.SGD):
    def __init__(self, params, lr=0.1, type="plain", ndim=0):
        super().__init__(params, lr)


def test_a_class_with_a_type_and_an_ndim_of_its_own_gets_them(tmp_path):
    train(tmp_path, optimizer={"type": "test_groups:Typed", "groups": [{"match": "0.*", "type": "odd", "ndim": 7}]})
    group = stored(newest(tmp_path))[0]["optimizers"]["net"]["groups"][1]
    assert group["parameters"] == ["net/0.weight", "net/0.bias"]
    assert "'type', 'odd'" in str(group["settings"]) and "'ndim', 7" in str(group["settings"])


def test_groups_of_two_classes_share_one_clip_and_one_scheduler(tmp_path):
    """In whole batches, since Muon rounds the gradient to bf16. It inherits the decay, and not the betas."""
    net = Fixed().models()["net"]
    shared = {"lr": 0.02, "weight_decay": 0.3}
    groups = [{"match": "2.*", "ndim": 2, "type": "Muon", "lr_scale": 2}, {"ndim": 2, "type": "Muon", "lr": 0.05}]
    schedule = {"type": "CyclicLR", "base_lr": [0.02, 0.04, 0.05], "max_lr": 0.1, "step_size_up": 2}
    optimizer = shared | {"betas": [0.8, 0.95], "clip_norm": 0.3, "groups": groups, "schedule": schedule}
    in_order = variant(models=Fixed.models, data=lambda self: {"train": st.Data(examples(8), shuffle=False)})
    for stop in (3, 6):
        train(tmp_path, in_order, micro_batch_size=8, optimizer=optimizer, stop_at_step=stop)

    plain = [torch.optim.AdamW([net[0].bias, net[2].bias], betas=(0.8, 0.95), fused=True, **shared)]
    plain += [torch.optim.Muon([layer.weight], **shared) for layer in (net[2], net[0])]
    cyclic = torch.optim.lr_scheduler.CyclicLR
    schedulers = [cyclic(own, rate, 0.1, 2) for own, rate in zip(plain, schedule["base_lr"], strict=True)]
    batch = torch.utils.data.default_collate(examples(8))
    for _ in range(6):
        net.zero_grad()
        torch.nn.functional.cross_entropy(net(batch["x"]), batch["y"]).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.3)
        for stepped in (*plain, *schedulers):
            stepped.step()
    assert distance(weights(tmp_path), {f"net/{name}": value for name, value in net.state_dict().items()}) < 1e-5
    assert stored(newest(tmp_path))[0]["optimizers"]["net"]["group_types"] == ["AdamW", "Muon", "Muon"]


def test_a_resume_refuses_a_parameter_whose_class_has_changed(tmp_path):
    train(tmp_path, optimizer={"groups": [{"ndim": 2, "type": "Muon"}]}, stop_at_step=2)
    with pytest.raises(st.UsageError, match=r"changed: Muon -> AdamW for net/2\.weight"):
        train(tmp_path, optimizer={"groups": [{"match": "0.weight", "type": "Muon"}]})
