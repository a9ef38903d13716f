"""Models that are built without values, sharded frozen models, length-aware batches, and the profile."""

import json
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as strategy
from safetensors.torch import save_file
from thinning import thinned
from torch import nn

import jobs
import scaletrain as st
from harness import JobTask, distance, initial, train_job, weights, whole_rows
from ranks import BACKENDS, ENGINES
from scaletrain.data.dealing import deal
from scaletrain.data.order import GlobalBatch, Position
from toy import examples, network, train, variant

JOB = jobs.LanguageModel()


def from_file(folder, backend, stop):
    class FromFile(JobTask):
        def models(self):
            return {"net": st.Model(jobs.Decoder, meta=True, weights=folder / "start.safetensors")}

    train_job(JOB, folder / "run", backend, task=FromFile, stop_at_step=stop)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp", "fsdp", "zero2", "zero3-offload"]))
def test_a_meta_model_is_filled_from_weights_and_then_from_its_checkpoint(ranks, tmp_path, backend):
    save_file({key.removeprefix("net/"): value for key, value in initial(JOB).items()}, tmp_path / "start.safetensors")
    ranks(2).run(from_file, tmp_path, backend, 3)
    (tmp_path / "start.safetensors").unlink()
    ranks(2).run(from_file, tmp_path, backend, 6)
    assert distance(weights(tmp_path / "run"), jobs.plain_loop(JOB)[0]) < 1e-5


def reset(module):
    if isinstance(module, jobs.Block):  # a parent overrides its child
        nn.init.constant_(module.down.bias, 0.123)
    elif isinstance(module, jobs.Decoder):
        module.temperature.fill_(0.7)
        module.blocks[0].down.weight.fill_(0.5)  # and so does the root, inside a block
    elif hasattr(module, "reset_parameters"):
        module.reset_parameters()


class Initialised(JobTask):
    def models(self):
        return {"net": st.Model(jobs.Decoder, init=reset)}


def test_init_gives_the_same_weights_on_every_layout(ranks, tmp_path):
    half = [{"name": name, "half_weights": True} for name in ("fsdp", "zero2", "zero3")]
    still = {"task": Initialised, "steps": 1, "optimizer": {"type": "SGD", "lr": 0.0}, "precision": "bf16"}
    for turn, (size, backend) in enumerate([(1, "ddp"), (3, "fsdp"), (3, "zero3"), *((2, own) for own in half)]):
        ranks(size).run(train_job, JOB, tmp_path / str(turn), backend, **still)
        assert distance(weights(tmp_path / str(turn)), weights(tmp_path / "0")) == 0
    first = weights(tmp_path / "0")
    assert torch.equal(first["net/blocks.1.down.bias"], torch.full((9,), 0.123))
    assert first["net/blocks.0.down.weight"].unique().tolist() == [0.5]
    assert not torch.equal(first["net/blocks.0.up.weight"], first["net/blocks.1.up.weight"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"meta": True}, "nothing fills 0.bias, 0.weight"),
        ({"init": lambda module: hasattr(module, "weight") and module.weight.zero_()}, "nothing fills 0.bias, 2.bias"),
        ({"meta": True, "weights": lambda name: torch.zeros(1)}, "the shape"),
        ({"init": reset, "weights": {"module.0.weight": torch.zeros(6, 4)}.get}, "gives None for every name"),
    ],
)
def test_a_parameter_that_nothing_fills_is_named(tmp_path, options, message):
    with pytest.raises(st.UsageError, match=message):
        train(tmp_path, variant(models=lambda self: {"net": st.Model(network, **options)}))


class Gained(nn.Linear):
    def __init__(self, persistent=True):
        super().__init__(4, 4)
        self.register_buffer("gain", torch.ones(4), persistent)


def test_init_reaches_buffers_once_and_spares_what_has_values(tmp_path):
    trained = nn.BatchNorm1d(4).eval()
    trained.running_mean += 3

    def init(module):
        reset(module)
        if isinstance(module, nn.Sequential):
            module[0].gain *= 0.5
            module[1].gain = module[1].gain * 0.25

    def run(folder, persistent):
        model = st.Model(lambda: nn.Sequential(Gained(persistent), Gained(), trained), init=init)
        train(folder, variant(models=lambda self: {"net": model}), steps=1)
        return weights(folder)

    with pytest.raises(st.UsageError, match=r"net/0\.gain, a buffer that no checkpoint restores"):
        run(tmp_path / "transient", False)
    stored = run(tmp_path / "run", True)
    assert [stored[f"net/{key}"][0] for key in ("0.gain", "1.gain", "2.running_mean")] == [0.5, 0.25, 3]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_meta_model_with_weight_norm(tmp_path):
    def build():
        return nn.utils.weight_norm(nn.Linear(4, 3))

    start = build().state_dict()
    for meta in (False, True):
        save_file(start, file := tmp_path / "start.safetensors")
        model = st.Model(build, meta=meta, weights=file)
        train(tmp_path / str(meta), variant(models=lambda self, model=model: {"net": model}))
    assert distance(weights(tmp_path / "True"), weights(tmp_path / "False")) == 0


def test_a_meta_build_lets_go_of_each_parameter_that_was_made_with_values(tmp_path):
    made, alive = [], []

    def build():
        net = network()
        for layer in (net[0], net[2]):
            parameter = nn.Parameter(torch.randn(layer.weight.shape))
            layer.weight = layer.alias = parameter
            made.append(weakref.ref(parameter))
            del parameter
            alive.append(sum(reference() is not None for reference in made))
            assert layer.alias is layer.weight
        return net

    train(tmp_path, variant(models=lambda self: {"net": st.Model(build, init=reset)}), steps=1)
    assert alive == [0, 0]


class ShardedTeacher(JobTask):
    def models(self):
        models = super().models()
        self.source = models["teacher"].build.state_dict()
        return models | {"teacher": st.Model(lambda: jobs.stack(5, 3), frozen=True, meta=True, weights=self.source.get)}


@pytest.mark.parametrize(
    "backend",
    thinned(["ddp", "fsdp", "hsdp", "fsdp-offload", "zero2", "zero3", "zero3-offload"], ["fsdp", "zero2", "zero3"]),
)
def test_a_frozen_model_is_sharded_and_passes_gradients_on(ranks, tmp_path, backend):
    ranks(2).run(train_job, jobs.Gan(), tmp_path, backend, task=ShardedTeacher)
    assert ("frozen and sharded" in ranks(2).output) == (backend not in ("ddp", "zero2"))
    assert distance(weights(tmp_path), jobs.plain_loop(jobs.Gan())[0]) < 1e-5


class ByLength(JobTask):
    def data(self):
        examples = self.job.examples()
        return {"train": st.Data(examples, shuffle=False, collate=self.job.collate, length=lambda i: len(examples[i]))}


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero2"]))
def test_a_token_budget_changes_no_result(ranks, tmp_path, backend):
    ranks(3).run(train_job, JOB, tmp_path, backend, task=ByLength, micro_batch_size=None, micro_batch_tokens=12)
    assert distance(weights(tmp_path), jobs.plain_loop(JOB)[0]) < 1e-5


def test_a_token_budget_bounds_the_evaluation_too(tmp_path):
    task = variant(data=lambda self: {"train": st.Data(examples(9), length=lambda index: 5), "val": examples(9)})
    budget = {"micro_batch_size": None, "micro_batch_tokens": 10}
    with pytest.raises(st.UsageError, match=r"sizes in the set 'val'.*eval\.batch_size"):
        train(tmp_path, task, **budget)
    metrics = train(tmp_path, task, **budget, eval={"batch_size": 2}).metrics
    net = network()
    st.load_weights(net, tmp_path)
    batch = torch.utils.data.default_collate(examples(9))
    expected = nn.functional.cross_entropy(net(batch["x"]), batch["y"]).item()
    assert metrics["val/loss"] == pytest.approx(expected, rel=1e-5)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    strategy.lists(strategy.integers(0, 50), min_size=1, max_size=60),
    strategy.integers(1, 6),
    strategy.integers(20, 200),
)
def test_a_token_budget_holds_and_the_ranks_are_balanced(lengths, ranks, budget):
    batch, data = (
        GlobalBatch(list(range(len(lengths))), *[Position(0, 0, 0)] * 2),
        st.Data([], length=lengths.__getitem__),
    )
    hands = [deal(batch, data, 8, rank, ranks, budget) for rank in range(ranks)]
    assert sorted(i for hand in hands for m in hand if not m.filler for i in m.indices) == batch.indices
    assert not any(micro.filler for micro in hands[0])
    costs = [[len(micro.indices) * max(lengths[i] for i in micro.indices) for micro in hand] for hand in hands]
    assert max(map(max, costs)) <= max(budget, *lengths)
    assert max(map(sum, costs)) - min(map(sum, costs)) <= max(map(max, costs))


def test_every_second_block_is_recomputed(tmp_path):
    calls = []

    class Counted(nn.Linear):
        def forward(self, x):
            calls.append(self.number)
            return super().forward(x).tanh()

    def build():
        for number, layer in enumerate(layers := nn.Sequential(*(Counted(4, 4) for _ in range(4)))):
            layer.number = number
        return layers

    task = variant(models=lambda self: {"net": build}, evaluate=lambda self, ev: None)
    train(tmp_path, task, steps=1, micro_batch_size=8, activation_checkpointing=2)
    assert calls == [0, 1, 2, 3, 2, 0]


def test_the_profile_and_the_utilisation(tmp_path):
    task = variant(flops=lambda self, batch: 1e6 * (batch["index"] >= 0).sum())
    train(tmp_path, task, profile=3, peak_tflops=2, steps=4)
    assert "scaletrain: forward" in {
        event.get("name") for event in json.loads((tmp_path / "profile/step-00000003.json").read_text())["traceEvents"]
    }
    assert all(word in (tmp_path / "profile/step-00000003.txt").read_text() for word in ("data", "backward", "aten::"))
    row = whole_rows(tmp_path)[-1]
    assert row["speed/mfu"] == pytest.approx(1e6 * row["speed/examples_per_second"] / 2e12)
