"""Runs on the stand-in device of standin.py, which shows misplaced tensors and the host's waits without a GPU."""

import json
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from thinning import matrix, thinned
from torch import nn

import jobs
import scaletrain as st
import toy
from harness import ROOT, JobTask, config_for, distance, initial, rows, train_job, weights
from ranks import BACKENDS, CUDA, ENGINES
from scaletrain.checkpoint.staging import Staging
from scaletrain.cli import main
from scaletrain.distributed import device
from scaletrain.distributed.world import World
from scaletrain.optim.probe import Counter
from scaletrain.train_module.losses import call_loss
from standin import DEVICE, MIXED, on_device, stand_in

pytestmark = pytest.mark.skipif(CUDA, reason="the shared ranks have joined on a real GPU, where all other tests run")

JOB = jobs.LanguageModel(optimizer={"type": "AdamW", "lr": 0.01, "eps": 1e-4})
DECAY = 0.5


def on_stand_in(function, *args, **kwargs):
    with stand_in():
        return function(*args, **kwargs)


def export(folder, *options):
    """The exported tensors, by the names that `weights` gives them."""
    target = folder / "-".join(["export", *options])
    with stand_in():
        assert main(["export", str(folder), str(target), *options]) == 0
    files = target.glob("*/*.safetensors")
    return {f"{file.parent.name}/{name}": tensor for file in files for name, tensor in load_file(file).items()}


def places(tensors):
    return {"device" if on_device(tensor) else "host" for tensor in tensors if tensor.numel()}


class Observed(JobTask):
    """Evaluates on a few of its examples, and notes where the run keeps its tensors."""

    def data(self):
        return super().data() | {"val": st.Data(self.job.examples()[4:8], collate=self.job.collate)}

    def count(self, batch):
        return self.job.count(batch)

    def loss(self, batch, ctx):
        return self.job.loss(ctx.models, batch, ctx.cache)

    def train_step(self, step):
        seen = []
        layer = step.models["net"].blocks[0].up
        with layer.register_forward_pre_hook(lambda layer, args: seen.extend(places([layer.weight, *args]))):
            super().train_step(step)
        engine = step._module.updaters["net"].engine
        # FSDP keeps the scalar weight whole, and so on the device.
        masters = [value.view for value in engine.stateful() if value.shape]
        self.found = {
            "forward": set(seen),
            "masters": places(masters),
            "moments": places(engine.state[view]["exp_avg"] for view in masters if engine.state.get(view)),
            "average": places(piece.view for piece in self.trainer._start.built.ema.pieces() if piece.shape),
        }

    def callbacks(self):
        keeper = st.Callback()
        keeper.on_start = lambda trainer: setattr(self, "trainer", trainer)
        return [keeper]


def train_observed(folder, backend, **changes):
    task = Observed(JOB)
    with stand_in():
        st.train(config_for(JOB, folder, backend, ema=DECAY, **changes), task)
    return task.found


def expected_places(backend):
    state = {"host" if backend.endswith("offload") else "device"}
    return {"forward": {"device"}, "masters": state, "moments": state, "average": state}


def plain_average():
    average = jobs.plain_loop(JOB, steps=0)[0]
    for steps in range(1, jobs.STEPS + 1):
        latest = jobs.plain_loop(JOB, steps=steps)[0]
        average = {key: torch.lerp(latest[key], average[key], DECAY) for key in average}
    return average


def plain_validation_loss(state):
    net = jobs.Decoder()
    net.load_state_dict({key.removeprefix("net/"): value for key, value in state.items()})
    return JOB.loss({"net": net}, JOB.collate(JOB.examples()[4:8]), {}).item()


MOVES = list(zip(BACKENDS, BACKENDS[3:] + BACKENDS[:3], strict=True))


@pytest.mark.parametrize(("first", "second"), thinned(MOVES, MOVES[::2]))  # each backend is in one of these
def test_a_run_evaluates_saves_moves_to_another_backend_and_exports(ranks, tmp_path, first, second):
    for backend, stop in ((first, 3), (second, jobs.STEPS)):
        found = ranks(2).run(train_observed, tmp_path, backend, stop_at_step=stop, checkpoint={"every_steps": 2})
        assert found == [expected_places(backend)] * 2
    average = plain_average()
    assert distance(export(tmp_path), jobs.plain_loop(JOB)[0]) < 1e-5
    assert distance(export(tmp_path, "--ema"), average) < 1e-5
    assert rows(tmp_path)[-1]["val/loss"] == pytest.approx(plain_validation_loss(average), rel=1e-5)


@pytest.mark.parametrize(
    ("backend", "precision"),
    thinned(
        [("fsdp", "bf16"), ("zero1", "fp16"), ("zero2-offload", "bf16"), ("zero3", "fp16"), ("zero3-offload", "bf16")],
        usual=[("fsdp", "bf16"), ("zero2-offload", "bf16"), ("zero3", "fp16")],
    ),
)
def test_16_bit_working_weights_train_and_resume_as_on_the_host(ranks, tmp_path, backend, precision):
    layout = {"name": backend, "half_weights": True}
    settings = {"precision": precision, "loss_scale": {"initial": 256}, "activation_checkpointing": True}
    for stop in (1, 2):
        found = ranks(2).run(train_observed, tmp_path / "device", layout, stop_at_step=stop, **settings)
        assert found == [expected_places(backend)] * 2
    ranks(2).run(train_job, JOB, tmp_path / "host", layout, stop_at_step=2, **settings)
    assert distance(weights(tmp_path / "device"), weights(tmp_path / "host")) < 1e-5
    assert distance(weights(tmp_path / "device"), initial(JOB)) > 1e-3


def test_one_process_trains_and_a_checkpoint_is_evaluated_on_its_own(tmp_path):
    with stand_in():
        result = toy.train(tmp_path, checkpoint={"background": False})
        metrics = st.evaluate(toy.config(tmp_path))
    assert metrics["val/loss"] == pytest.approx(result.metrics["val/loss"])


SMALL = {"steps": 2, "batch_size": 4, "micro_batch_size": 2, "loader": {"workers": 0}, "eval": {"max_examples": 3}}
TERSE = "{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}{{ 'a' if add_generation_prompt }}"
RECIPES = {  # for each: task_args, a backend to start on, and one to resume on
    "gpt": ({"layers": 1, "heads": 2, "width": 8, "context": 8}, "zero3-offload", "hsdp"),
    "gpt-muon": ({"layers": 1, "heads": 2, "width": 8, "context": 8}, "fsdp", "zero2-offload"),
    "gan": ({"noise": 4, "width": 8}, "fsdp", "zero2"),
    "contrastive": ({"size": 8, "width": 4}, "zero3", "hsdp"),
    "classifier": ({"size": 8, "width": 4}, "ddp", "fsdp-offload"),
    "pipeline": ({"size": 8}, "zero1", "ddp-zero1"),
    "super-resolution": ({"tile": 8, "width": 4, "blocks": 1}, "zero2-offload", "ddp"),
    "vqgan": ({"tile": 8, "width": 4, "discriminator_start": 0}, "ddp-zero1", "zero3"),
    "causal-lm": ({"max_length": 16}, "zero2", "fsdp"),
    "causal-lm-lora": ({"max_length": 16}, "fsdp-offload", "zero3"),
    "chat": ({"max_length": 16, "pack": True, "chat_template": TERSE, "sample_prompt": "1"}, "zero3", "ddp"),
    "dpo": ({"max_length": 16, "pack": True}, "zero3", "fsdp"),
}


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    """The task_args for a tiny GPT-2 and its text."""
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    folder = tmp_path_factory.mktemp("language")
    settings = GPT2Config(vocab_size=384, n_positions=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    GPT2LMHeadModel(settings).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    (folder / "text.txt").write_text("\n\n".join(f"{n} and one: {n + 1}" for n in range(48)))
    return {"model": str(folder), "data": str(folder / "text.txt")}


def test_every_shipped_config_is_among_the_recipes():
    assert {path.stem for path in ROOT.glob("configs/*.json")} == set(RECIPES)


@pytest.mark.parametrize("name", thinned(RECIPES, ["gpt", "gan", "classifier", "causal-lm-lora"]))
def test_a_recipe_evaluates_resumes_under_autocast_and_exports(ranks, request, tmp_path, name):
    arguments, first, second = RECIPES[name]
    if name.startswith("causal-lm"):
        arguments = arguments | request.getfixturevalue("language")
    if name == "dpo":
        pairs = [{"prompt": f"{n} and one:", "chosen": f" {n + 1}", "rejected": f" {n}"} for n in range(48)]
        (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        arguments = arguments | request.getfixturevalue("language") | {"data": str(tmp_path / "pairs.jsonl")}
    if name == "chat":
        chats = [{"instruction": f"{n}+1", "output": f"{n + 1}"} for n in range(48)]
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
        arguments = arguments | request.getfixturevalue("language") | {"data": str(tmp_path / "chats.jsonl")}
    layers = [ROOT / f"configs/{name}.json", SMALL, {"output_dir": tmp_path, "task_args": arguments}]
    start = {"backend": first, "precision": "fp32", "stop_at_step": 1}
    ranks(2).run(on_stand_in, st.train, [*layers, start])
    before = weights(tmp_path)
    result = ranks(2).run(on_stand_in, st.train, [*layers, {"backend": second, "precision": "bf16"}])[0]
    assert "Resumed from" in ranks(2).output
    assert 0 < distance(weights(tmp_path), before) < 1
    evaluated = "val/loss" in result.metrics or list(tmp_path.glob("samples/*-00000002.*"))
    assert evaluated
    exported = export(tmp_path)
    assert exported and all(tensor.isfinite().all() for tensor in exported.values())


class WithBCELoss(toy.Toy):
    def loss(self, batch, ctx):
        chances = ctx.models["net"](batch["x"]).sigmoid()
        return nn.BCELoss()(chances, F.one_hot(batch["y"], 3).to(chances.dtype))


def test_bce_loss_under_autocast_is_refused_with_its_fix(tmp_path):
    with stand_in():
        assert toy.train(tmp_path / "fp32", WithBCELoss, precision="fp32", steps=1).step == 1
        with pytest.raises(st.UsageError, match="binary_cross_entropy_with_logits"):
            toy.train(tmp_path / "bf16", WithBCELoss, precision="bf16")


class WithHostWeights(toy.Toy):
    def loss(self, batch, ctx):
        return F.cross_entropy(ctx.models["net"](batch["x"]), batch["y"], weight=torch.ones(3))


class WithHostTensorInBackward(toy.Toy):
    def loss(self, batch, ctx):
        logits = ctx.models["net"](batch["x"])
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient * torch.ones(3))
        return F.cross_entropy(logits, batch["y"])


@pytest.mark.parametrize("task", [WithHostWeights, WithHostTensorInBackward])
def test_a_host_tensor_planted_in_a_task_is_caught(tmp_path, task):
    with stand_in(), pytest.raises(RuntimeError, match=MIXED):
        toy.train(tmp_path / "device", task)
    assert toy.train(tmp_path / "host", task).step == 6


def test_batches_that_are_not_uploaded_are_caught(tmp_path, monkeypatch):
    monkeypatch.setattr("scaletrain.data.copies.upload", lambda tensor, device, layout: tensor)
    assert toy.train(tmp_path / "host").step == 6
    with stand_in(), pytest.raises(RuntimeError, match=MIXED):
        toy.train(tmp_path / "device")


def test_optimizer_state_that_resumes_on_the_host_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Counter, "make", lambda counter, value, device: torch.tensor(value))
    with stand_in():
        toy.train(tmp_path, stop_at_step=1)
        with pytest.raises(RuntimeError, match=MIXED):
            toy.train(tmp_path)


def test_a_background_save_that_reads_the_device_directly_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Staging, "finish_copy", lambda staging: [source.numpy() for _, source in staging._later])
    monkeypatch.setattr(Staging, "wait_for_copy", lambda staging: None)
    with stand_in(), pytest.raises(st.ScaletrainError, match="stand-in device to numpy"):
        toy.train(tmp_path, checkpoint={"every_steps": 2})


def test_the_stand_in_leaves_nothing_behind():
    with stand_in() as waits:
        assert World().device == DEVICE
    assert World().device == torch.ones(1, device=DEVICE).device == torch.device("cpu")
    device.synchronize(DEVICE)
    assert not waits


@pytest.mark.parametrize("make", [torch.tensor, torch.as_tensor])
@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
def test_a_tensor_is_made_where_its_data_is_unless_a_device_is_named(make, dtype):
    with stand_in():
        for data in ([1.0], np.ones(1), torch.ones(1)):
            assert not on_device(make(data, dtype=dtype))
            assert on_device(make(data, dtype=dtype, device=DEVICE))
        assert on_device(make(torch.ones(1, device=DEVICE), dtype=dtype))


@pytest.mark.parametrize(
    "action",
    [
        pytest.param(lambda x: x + torch.ones(3), id="sum"),
        pytest.param(lambda x: x.cpu() * x[0], id="a scalar of the device"),
        pytest.param(lambda x: torch.zeros(()).add_(x[0]), id="writing to a scalar of the host"),
        pytest.param(lambda x: torch.stack([x[0], torch.zeros(())]), id="stack"),
        pytest.param(lambda x: torch._foreach_add_([x, x], [x, torch.ones(3)]), id="foreach"),
        pytest.param(lambda x: torch.ones(3)[x.long()], id="indices of the device"),
        pytest.param(lambda x: dist.all_reduce(x.cpu()), id="collective"),
    ],
)
def test_what_is_refused(action):
    with stand_in(), pytest.raises(RuntimeError, match="on the stand-in device"):
        action(torch.ones(3, device=DEVICE))


@pytest.mark.parametrize(
    ("action", "count"),
    [
        pytest.param(lambda x: x.sum().item(), 1, id="item"),
        pytest.param(lambda x: x.tolist(), 1, id="tolist"),
        pytest.param(lambda x: bool(x.any()), 1, id="bool"),
        pytest.param(lambda x: float(x[0]), 1, id="float"),
        pytest.param(lambda x: x[x > 0], 1, id="mask"),
        pytest.param(lambda x: x.cpu().numpy(), 1, id="download"),
        pytest.param(lambda x: torch.ones(3).to(x), 1, id="upload"),
        pytest.param(lambda x: torch.tensor([1.0], device=x.device), 1, id="literal"),
        pytest.param(lambda x: x.copy_(torch.ones(3)), 1, id="copy"),
        pytest.param(lambda x: device.synchronize(x.device), 1, id="synchronize"),
        pytest.param(lambda x: x.copy_(torch.ones(3), non_blocking=True), 0, id="non-blocking copy"),
        pytest.param(lambda x: torch.ones(3).to(x.device, non_blocking=True) + x, 0, id="non-blocking upload"),
        pytest.param(lambda x: x.to(x.device, torch.float64) * torch.tensor(2.0), 0, id="staying on the device"),
        pytest.param(lambda x: torch.ones(3).sum().item(), 0, id="staying on the host"),
    ],
)
def test_what_counts_as_a_wait(action, count):
    with stand_in() as waits:
        action(torch.ones(3, device=DEVICE))
    assert len(waits) == count


class EagerGan(jobs.Gan):
    """Its critic trains from the first step."""

    def updates(self, step):
        return [(["g"], self.generator_loss), (["d"], self.critic_loss)]


def steady_waits(job, folder, backend):
    """The waits outside the engines from the start of step 5 to that of step 6, which nothing logs, saves or checks."""
    counts = {}

    class Marking(JobTask):
        def train_step(self, step):
            counts[step.index + 1] = len(waits)
            super().train_step(step)

    with stand_in() as waits:
        train_job(job, folder, backend, task=Marking, steps=6, ema=DECAY, log={"every_steps": 100, "first_steps": 0})
    return [wait for wait in waits[counts[5] : counts[6]] if not wait.startswith(("torch.", "deepspeed."))]


@pytest.mark.parametrize(
    ("job", "backend"),
    [*thinned(product([JOB], BACKENDS), [(JOB, "fsdp")]), *matrix([jobs.Pipeline(), EagerGan()], ENGINES)],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_host_waits_at_most_once_for_an_update(ranks, tmp_path, job, backend):
    for waits in ranks(2).run(steady_waits, job, tmp_path, backend):
        assert len(waits) <= len(job.updates(2)), waits


def call_loss_and_read_it(*args):
    loss = call_loss(*args)
    loss.item()
    return loss


def test_a_wait_planted_in_the_package_is_counted(tmp_path, monkeypatch):
    job = jobs.Regression()
    usual = steady_waits(job, tmp_path / "usual", "ddp")
    monkeypatch.setattr("scaletrain.train_module.step.call_loss", call_loss_and_read_it)
    planted = steady_waits(job, tmp_path / "planted", "ddp")
    micro_batches = 4  # of 2 examples, for a batch of 7
    assert len(planted) == len(usual) + micro_batches


class Tallying(nn.Linear):
    """Keeps a sum on the device and a count on the host, as extra state."""

    def __init__(self):
        super().__init__(4, 3)
        self.tally = {}

    def forward(self, x):
        add_to(self.tally, x)
        return super().forward(x)

    def get_extra_state(self):
        return self.tally

    def set_extra_state(self, state):
        self.tally = state


def add_to(tally, x):
    tally["sum"] = tally.get("sum", 0) + x.sum(0)
    tally["count"] = tally.get("count", 0) + torch.ones(1)


class Stateful(toy.Toy):
    """Keeps the same tally in its own state."""

    def __init__(self):
        super().__init__()
        self.net = Tallying()
        self.tally = {}

    def models(self):
        return {"net": self.net}

    def loss(self, batch, ctx):
        add_to(self.tally, batch["x"])
        return super().loss(batch, ctx)

    def state_dict(self):
        return self.tally

    def load_state_dict(self, state):
        self.tally = state


def resumed_places(folder, backend):
    with stand_in():
        toy.train(folder, Stateful(), backend=backend, stop_at_step=1)
        task = Stateful()
        toy.train(folder, task, backend=backend, stop_at_step=2)
    return [{name: places([tensor]) for name, tensor in tally.items()} for tally in (task.tally, task.net.tally)]


@pytest.mark.parametrize("backend", ["ddp", "zero3-offload"])
def test_a_tasks_and_a_modules_own_tensors_resume_where_they_were(ranks, tmp_path, backend):
    for found in ranks(2).run(resumed_places, tmp_path, backend):
        assert found == [{"sum": {"device"}, "count": {"host"}}] * 2
