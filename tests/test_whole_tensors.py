"""Any optimizer, on any backend, ends where a plain single-process PyTorch loop does."""

import math
import shutil
from dataclasses import dataclass
from itertools import chain, product
from typing import ClassVar
from unittest.mock import patch

import branching_jobs
import habits
import optimizers
import pytest
import test_habits
import torch
from optimizers import plain_loop
from thinning import diagonal, thinned
from torch import nn

import jobs
import scaletrain as st
from harness import ROOT, JobTask, config_for, distance, initial, newest, stored, train_job, weights
from ranks import BACKENDS, ENGINES
from scaletrain.backends.optimizers import owners
from scaletrain.cli import main
from scaletrain.config.loading import load_config
from scaletrain.tools.planner import plan_here
from standin import stand_in

JOB = jobs.LanguageModel()
ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}


@dataclass(frozen=True)
class Choice:
    """A config's `optimizer` section, and the same in plain torch. `matrices` is the class and rate of the 2-D ones."""

    kind: type
    arguments: tuple
    matrices: tuple = ()

    def section(self, job):
        section = {"type": path(self.kind), **dict(self.arguments), "clip_norm": job.clip}
        section["schedule"] = {"type": "constant", "warmup_steps": 2}
        if self.matrices:
            section["groups"] = [{"ndim": 2, "type": path(self.matrices[0]), "lr": self.matrices[1]}]
        return section

    def __call__(self, named):
        if not self.matrices:
            return [self.kind(named.values(), **dict(self.arguments))]
        kind, rate = self.matrices
        rest = self.kind([p for p in named.values() if p.ndim != 2], **dict(self.arguments))
        return [rest, kind([p for p in named.values() if p.ndim == 2], lr=rate)]


def choice(kind, matrices=(), **arguments):
    return Choice(kind, tuple(arguments.items()), matrices)


def path(kind):
    if getattr(torch.optim, kind.__name__, None) is kind:
        return kind.__name__
    return f"{kind.__module__}:{kind.__name__}"


CHOICES = {
    "adafactor": choice(torch.optim.Adafactor, lr=0.05),
    "muon": choice(torch.optim.AdamW, (optimizers.ExactMuon, 0.05), **ADAMW),
    "late": choice(optimizers.LateTrust, lr=0.05, weight_decay=0.01),
    "subclass": choice(optimizers.LateSubclass, lr=0.05, momentum=0.9),
    "factored": choice(optimizers.Factored, lr=0.3),
    "counting": choice(optimizers.Counting, lr=0.1),
    "elementwise": choice(torch.optim.AdamW, (torch.optim.SGD, 0.1), lr=0.01, weight_decay=0.0, eps=1e-4),
}
STEPS = 8  # past the step at which the late ones change


def train(chosen, folder, backend, job=JOB, bucket=200, **changes):
    """In buckets so small that a step takes several."""
    with patch.object(owners, "BUCKET", bucket):
        return train_job(job, folder, backend, **{"optimizer": chosen.section(job), "steps": STEPS} | changes)


def assert_plain(chosen, folder, job=JOB):
    expected, _ = plain_loop(job, chosen, STEPS)
    assert distance(expected, initial(job)) > 0.01
    assert distance(weights(folder), expected) < 1e-5


LAYOUTS = [(size, backend, name) for size in (1, 2, 3) for backend in BACKENDS for name in CHOICES]
USUAL_LAYOUTS = [*diagonal([2, 3, 2, 1], BACKENDS, list(CHOICES)), (2, "fsdp", "late"), (2, "zero2", "late")]
USUAL_LAYOUTS += [(1, "fsdp", "factored")]  # it replaces `.data`, and one rank's shard of a vector looks whole


@pytest.mark.parametrize(("size", "backend", "name"), thinned(LAYOUTS, USUAL_LAYOUTS))
def test_same_weights(ranks, tmp_path, size, backend, name):
    ranks(size).run(train, CHOICES[name], tmp_path, backend)
    assert_plain(CHOICES[name], tmp_path)


@pytest.mark.parametrize("name", thinned(CHOICES, ["factored"]))
def test_the_state_moves_between_backends_and_world_sizes(ranks, tmp_path, name):
    layouts = [(2, "zero3", 1), (4, "hsdp", 2), (1, "ddp", 3), (3, "zero2", 5), (2, "ddp-zero1", 7), (3, "fsdp", 8)]
    for size, backend, stop in layouts:
        ranks(size).run(train, CHOICES[name], tmp_path, backend, stop_at_step=stop)
    assert_plain(CHOICES[name], tmp_path)


def test_a_released_run_of_a_users_elementwise_optimizer_resumes(ranks, tmp_path):
    """Release 41d4f0f made its first three steps on the shards of fsdp, on two ranks."""
    chosen = choice(optimizers.SoftLion)
    run = shutil.copytree(ROOT / "tests/fixtures/own_optimizer", tmp_path / "run")
    assert ranks(3).run(train, chosen, run, "zero2", jobs.Regression())[0].steps_trained == STEPS - 3
    assert_plain(chosen, run, jobs.Regression())


class Exact(jobs.Job):
    """Its gradients are small whole numbers, so every backend sums them to the same bits.

    Muon rounds to bf16 and 8-bit Adam to a table, where a last bit can change a weight by far more than 1e-5.
    """

    shapes = ((67, 71), (71, 67), (5, 3), (4099,), (7,))

    def modules(self):
        return {"net": Weights(self.shapes)}

    def examples(self):
        generator = torch.Generator().manual_seed(2)
        size = sum(map(math.prod, self.shapes))
        return [{"x": torch.randint(-8, 9, (size,), generator=generator).float()} for _ in range(16)]

    def loss(self, models, batch, cache):
        return models["net"](batch["x"]).mean()


class Weights(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        for number, shape in enumerate(shapes):
            self.register_parameter(f"tensor{number}", nn.Parameter(0.1 * torch.randn(shape)))

    def forward(self, x):
        return x @ torch.cat([tensor.flatten() for tensor in self.parameters()])


def rounding_choice(name):
    if name == "muon":
        return choice(torch.optim.SGD, (torch.optim.Muon, 0.05), lr=0.01)
    import bitsandbytes

    return choice(bitsandbytes.optim.AdamW8bit, lr=0.01)


def train_exactly(name, folder, backend, **changes):
    train(rounding_choice(name), folder, backend, Exact(), bucket=5000, batch_size=8, **changes)


def assert_exactly_plain(name, folder):
    expected, (first, *_) = plain_loop(Exact(), rounding_choice(name), STEPS, batch_size=8)
    assert distance(expected, initial(Exact())) > 0.01
    assert distance(weights(folder), expected) < 1e-6
    return first


@pytest.mark.parametrize(
    ("name", "backend"),
    thinned(product(["muon", "8bit"], BACKENDS), [("muon", "ddp"), ("muon", "zero3"), ("8bit", "fsdp-offload")]),
)
def test_torchs_muon_and_8_bit_adam(ranks, tmp_path, name, backend):
    ranks(2).run(train_exactly, name, tmp_path, backend)
    assert_exactly_plain(name, tmp_path)


@pytest.mark.parametrize("name", thinned(["8bit", "muon"], ["8bit"]))
def test_they_move_between_backends_and_world_sizes(ranks, tmp_path, name):
    for size, backend, stop in [(2, "zero2", 2), (1, "ddp", 3), (4, "hsdp", 5), (2, "ddp-zero1", 6), (2, "zero3", 8)]:
        ranks(size).run(train_exactly, name, tmp_path, backend, stop_at_step=stop)
    plain = assert_exactly_plain(name, tmp_path)
    if name == "8bit":
        manifest, tensors = stored(newest(tmp_path))
        for number, parameter in enumerate(plain.param_groups[0]["params"]):
            state = dict(plain.state[parameter])
            assert manifest["counters"][f"net/tensor{number}"] == {"step": state.pop("step")}
            for slot, expected in state.items():
                torch.testing.assert_close(tensors[f"net/tensor{number}@{slot}"], expected)
        assert tensors["net/tensor0@state1"].dtype == torch.uint8
        assert tensors["net/tensor2@state1"].dtype == torch.float32


class WithStableEmbedding(jobs.Regression):
    def modules(self):
        import bitsandbytes

        return {"net": nn.Sequential(bitsandbytes.nn.StableEmbedding(2, 2100), nn.Linear(2100, 5))}

    def loss(self, models, batch, cache):
        return (models["net"]((batch["z"][:, 0] > 0).long()) - batch["x"]).square().mean()


def train_with_a_stable_embedding(folder, backend):
    import bitsandbytes

    try:
        train(rounding_choice("8bit"), folder, backend, WithStableEmbedding(), steps=1)
    finally:  # it remembers the layer's place in the groups, for all later optimizers of the process
        bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()


@pytest.mark.parametrize("backend", thinned([*ENGINES, "ddp-zero1"], ["fsdp"]))
def test_a_layer_that_asks_bitsandbytes_for_32_bits_gets_them(ranks, tmp_path, backend):
    ranks(2).run(train_with_a_stable_embedding, tmp_path, backend)
    _, tensors = stored(newest(tmp_path))
    assert (tensors["net/0.weight@state1"].dtype, tensors["net/1.weight@state1"].dtype) == (torch.float32, torch.uint8)


class Recording(optimizers.ExactMuon):
    calls: ClassVar = []

    def step(self):
        self.calls.append([tuple(p.shape) for group in self.param_groups for p in group["params"]])
        super().step()


class Lopsided(jobs.Regression):
    """One square matrix costs as much as its six flat ones together, with half their elements."""

    def modules(self):
        flat = [nn.Linear(*sizes, bias=False) for _ in range(3) for sizes in ((48, 8), (8, 48))]
        first, last = nn.Linear(5, 26).requires_grad_(False), nn.Linear(48, 5).requires_grad_(False)
        middle = nn.Linear(26, 48).requires_grad_(False)
        return {"net": nn.Sequential(first, nn.Linear(26, 26, bias=False), middle, *flat, last)}


def calls_in_a_step(folder, backend, job, bucket):
    class Task(JobTask):
        def train_step(self, step):
            Recording.calls.clear()
            super().train_step(step)

    train(choice(Recording), folder, backend, job, bucket, task=Task, steps=1)
    scrap = (48, 96)
    return [[shape for shape in call if shape != scrap] for call in Recording.calls]


@pytest.mark.parametrize("backend", thinned(["fsdp", "zero2", "ddp-zero1"], ["zero2"]))
def test_the_work_is_spread_by_cost_and_arrives_in_buckets(ranks, tmp_path, backend):
    first, second = ranks(2).run(calls_in_a_step, tmp_path, backend, Lopsided(), 800)
    assert list(chain(*first)) == [(26, 26)]
    assert sorted(chain(*second)) == [(8, 48)] * 3 + [(48, 8)] * 3
    if backend != "ddp-zero1":  # where the tensors are whole in any case
        assert [len(call) for call in second] == [2, 2, 2]


def test_hsdp_spreads_the_work_over_its_replicas_too(ranks, tmp_path):
    calls_by_rank = ranks(4).run(calls_in_a_step, tmp_path, "hsdp", Lopsided(), 10**6)
    assert [len(call) for (call,) in calls_by_rank] == [1, 2, 2, 2]


def on_owners(kind):
    """The habit with a subclass of SGD, which is not known to be element-wise."""

    def run(self, groups):
        with patch.object(torch.optim, "SGD", UsersSgd):
            return kind.optimizer(self, groups)

    return type(kind.__name__, (kind,), {"optimizer": run})


class UsersSgd(torch.optim.SGD):
    pass


class ResetThroughTheGroups(habits.EditGroupsOnce):
    def before(self, step):
        for tensor in self.own.param_groups[0]["params"]:
            if step % 2 and tensor in self.own.state:
                self.own.state[tensor]["momentum_buffer"].zero_()


class NormalisingHook(habits.Habit):
    """It makes torch's own SGD need whole tensors."""

    def optimizer(self, groups):
        optimizer = super().optimizer(groups)
        optimizer.register_step_pre_hook(self.hook)
        return optimizer

    def hook(self, optimizer, *_):
        for tensor in optimizer.param_groups[0]["params"]:
            tensor.grad.div_(1 + 10 * tensor.grad.norm())


class LateHook(habits.EditGroupsOnce):
    """It is added during the run, and must be called once a step."""

    handle = None

    def before(self, step):
        self.handle = self.handle or self.own.register_step_post_hook(self.hook)

    def hook(self, optimizer, *_):
        optimizer.param_groups[0]["lr"] *= 0.7


def train_habit(kind, folder, backend):
    if kind is not NormalisingHook:
        kind = on_owners(kind)
    with patch.object(owners, "BUCKET", 50):
        test_habits.train_with_a_resume(kind, folder, backend, backend)


HABITS = [habits.OneCycle, habits.DecayThroughTheGroups, habits.DecayInStepHooks, habits.ResetMomentum]
HABITS += [ResetThroughTheGroups, NormalisingHook, LateHook]
HABIT_BACKENDS = ["fsdp", "zero2", "zero3", "ddp-zero1"]
ON_THE_MODEL = [(habits.ClampInAStepHook, "fsdp"), (habits.ClipInAStepHook, "fsdp")]


@pytest.mark.parametrize(
    ("kind", "backend"),
    thinned(
        [*product(HABITS, HABIT_BACKENDS), *ON_THE_MODEL, (habits.ClipInAStepHook, "ddp-zero1")],
        [*diagonal(HABITS[1:], HABIT_BACKENDS[:2]), *ON_THE_MODEL],
    ),
    ids=test_habits.named,
)
def test_what_a_task_does_with_its_optimizer_has_its_plain_effect(ranks, tmp_path, kind, backend):
    ranks(2).run(train_habit, kind, tmp_path, backend)
    assert "on owner ranks" in ranks(2).output
    test_habits.assert_plain(kind, tmp_path)


def test_a_step_that_uses_the_models_own_parameters_stays_on_shards(ranks, tmp_path):
    ranks(2).run(train_habit, habits.ClampInAPatchedStep, tmp_path, "fsdp")
    assert "gives it shards instead of whole tensors" in ranks(2).output
    test_habits.assert_plain(habits.ClampInAPatchedStep, tmp_path)


def test_state_across_parameters_is_refused_before_it_shows_in_the_weights(tmp_path):
    with pytest.raises(st.UsageError, match="Pooling of 'net' keeps state across parameters"):
        train(choice(optimizers.Pooling), tmp_path, "fsdp", jobs.Regression())
    assert train(choice(optimizers.Pooling), tmp_path, "ddp", jobs.Regression()).step == STEPS


def test_owners_draw_different_noise(ranks, tmp_path):
    job = Exact(shapes=((40, 50), (40, 50)))
    ranks(2).run(train, choice(optimizers.Langevin, lr=2.0), tmp_path, "fsdp", job, steps=1)
    noise = torch.stack([(weights(tmp_path)[name] - start).flatten() for name, start in initial(job).items()])
    assert noise.std(dim=1).tolist() == pytest.approx([1, 1], abs=0.1)
    assert torch.corrcoef(noise)[0, 1].abs() < 0.1


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["zero2-offload"]))
def test_a_parameter_that_a_step_leaves_unused_is_left_alone(ranks, tmp_path, backend):
    """Offloaded ZeRO still holds the gradient that it had in the step before."""
    job = jobs.TwoHeads(rare=(*range(7), *range(14, 21)), clip=0.5)
    ranks(2).run(train, CHOICES["muon"], tmp_path, backend, job)
    assert_plain(CHOICES["muon"], tmp_path, job)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["zero3"]))
def test_with_ranks_that_take_different_paths(ranks, tmp_path, backend):
    job = branching_jobs.Routes(seed=2)
    ranks(2).run(train, CHOICES["late"], tmp_path, backend, job)
    assert_plain(CHOICES["late"], tmp_path, job)


@pytest.mark.parametrize(
    ("backend", "precision"),
    thinned(product(["fsdp", "zero1", "zero2", "zero3"], ["bf16", "fp16"]), [("zero1", "bf16")]),
)
def test_16_bit_working_weights_follow(ranks, tmp_path, backend, precision):
    chosen = CHOICES["late"]
    halved = {"name": backend, "half_weights": True}
    changes = {"precision": precision, "loss_scale": {"initial": 128}} if precision == "fp16" else {"precision": "bf16"}
    ranks(2).run(train, chosen, tmp_path, halved, **changes)
    expected, _ = plain_loop(JOB, chosen, STEPS)
    assert 0 < distance(weights(tmp_path), expected) < distance(initial(JOB), expected) / 20


class OnMeta(JobTask):
    def models(self):
        return {"net": st.Model(lambda: jobs.stack(5, 5), meta=True, weights=self.file)}


def train_with_everything(folder, backend):
    job = jobs.Regression()
    OnMeta.file = folder / "start.pt"
    changes = {"task": OnMeta, "ema": {"decay": 0.5}, "activation_checkpointing": True}
    train(CHOICES["counting"], folder / "run", backend, job, **changes)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["zero3"]))
def test_with_a_meta_model_recomputation_and_an_average(ranks, tmp_path, backend):
    job = jobs.Regression()
    torch.save(job.build()["net"].state_dict(), tmp_path / "start.pt")
    ranks(2).run(train_with_everything, tmp_path, backend)
    assert_plain(CHOICES["counting"], tmp_path / "run", job)


def test_an_export_has_nested_state_as_the_class_keeps_it(tmp_path):
    chosen = choice(optimizers.Factored, window=0)  # torch loads no deque with weights_only
    train(chosen, tmp_path / "run", "ddp", jobs.Regression())
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--optimizer"]) == 0
    state = torch.load(tmp_path / "out/net/optimizer.pt", weights_only=True)["state"][0]
    (plain,) = plain_loop(jobs.Regression(), chosen, STEPS)[1]
    expected = plain.state_dict()["state"][0]
    torch.testing.assert_close(state["factors"], expected["factors"])
    assert state["notes"] == expected["notes"]


@pytest.mark.parametrize("name", ["muon", "8bit"])
def test_the_plan_counts_the_fullest_owners_state(ranks, tmp_path, name):
    job = Exact(shapes=((267, 271), (171, 167), (171, 167), (9000,)))
    section = rounding_choice(name).section(job)
    report = st.plan(config_for(job, tmp_path, optimizer=section), JobTask(job), ranks=3, memory="1GB")
    assert not any("refused" in report[backend] for backend in BACKENDS)

    (*_, plain) = plain_loop(job, rounding_choice(name), 1)[1]
    largest = plain.state[plain.param_groups[0]["params"][0]]
    expected = sum(slot.nbytes for slot in largest.values() if torch.is_tensor(slot))
    for backend in ("fsdp", "hsdp", "ddp-zero1"):
        assert report[backend]["optimizer_bytes"] == pytest.approx(expected, rel=0.02)
    assert report["fsdp-offload"]["optimizer_bytes"] == 0

    on_shards = st.plan(config_for(job, tmp_path, optimizer={"type": "SGD"}), JobTask(job), ranks=3)
    assert report["fsdp-offload"]["host_bytes"] - on_shards["fsdp-offload"]["host_bytes"] >= 8 * 267 * 271


def test_the_plan_counts_a_bucket_or_else_an_owners_whole_share(tmp_path):
    def buffers(name):
        config = config_for(job, tmp_path, optimizer=CHOICES[name].section(job))
        with patch.object(owners, "BUCKET", 100 * 100):
            return plan_here(load_config(config), JobTask(job), 2, None)["fsdp"]["buffers_bytes"]

    class Deep(jobs.Regression):
        def modules(self):
            blocks = [nn.Sequential(nn.Linear(100, 100, bias=False)) for _ in range(20)]
            return {"net": nn.Sequential(nn.Linear(5, 100), *blocks, nn.Linear(100, 5))}

    job = Deep()
    matrix = 4 * 100 * 100
    assert 4 * matrix <= buffers("late") < 6 * matrix
    assert buffers("counting") >= (2 * 10 + 2) * matrix


@pytest.mark.full
def test_verify_passes(tmp_path):
    config = config_for(JOB, tmp_path, optimizer=CHOICES["muon"].section(JOB))
    assert st.verify(config, JobTask(JOB))["passed"]


@pytest.mark.full
def test_verify_allows_for_muons_rounding(tmp_path):
    small = {"task_args": {"layers": 2, "heads": 2, "width": 64, "context": 32}, "precision": "fp32"}
    found = st.verify([ROOT / "configs/gpt-muon.json", small, {"output_dir": tmp_path}], backends=["fsdp"])
    assert found["passed"] and "amplifies rounding" in found["remarks"][0]
    assert max(run["weights"] for run in found["runs"]) > found["tolerance"]


class Uncounted(jobs.LanguageModel):
    count = None

    def loss(self, models, batch, cache):
        if (batch["labels"] == -100).all():
            return torch.zeros(())
        return super().loss(models, batch, cache)


@pytest.mark.full
def test_verify_still_finds_a_missing_count_under_muon(tmp_path):
    optimizer = {"type": "SGD", "lr": 0.1, "groups": [{"ndim": 2, "type": "Muon", "lr": 0.02}]}
    found = st.verify(config_for(JOB, tmp_path, optimizer=optimizer), JobTask(Uncounted()), backends=["fsdp"])
    assert not found["passed"] and "missing `count`" in found["causes"][0]


def train_on_the_stand_in(folder, backend, stop):
    small = {"task_args": {"layers": 1, "heads": 2, "width": 8, "context": 8}, "batch_size": 4, "precision": "fp32"}
    changes = {"output_dir": folder, "backend": backend, "steps": 3, "stop_at_step": stop, "eval": {"max_examples": 3}}
    with stand_in():
        st.train([ROOT / "configs/gpt-muon.json", small, changes, {"loader": {"workers": 0}}])


@pytest.mark.parametrize(
    "backends", thinned(["zero3-offload fsdp ddp", "zero2 fsdp-offload zero3"], ["zero2 fsdp-offload zero3"])
)
def test_the_shipped_config_keeps_tensors_on_their_devices(ranks, tmp_path, backends):
    for stop, backend in enumerate(backends.split(), 1):
        ranks(2).run(train_on_the_stand_in, tmp_path, backend, stop)
    manifest, tensors = stored(newest(tmp_path))
    assert manifest["step"] == 3
    with_muon = {key.partition("@")[0] for key in tensors if key.endswith("@momentum_buffer")}
    assert with_muon == {f"gpt/blocks.0.{layer}.weight" for layer in ("qkv", "attention_out", "mlp_in", "mlp_out")}
