"""A loss over the whole global batch gives what one plain process gets from that batch in one piece."""

import pytest
import torch
from loss_jobs import Contrastive, SeparateHead, Towers, Unpaired, plain_loop
from loss_tasks import WholeBatch, assert_near, assert_parity, train
from thinning import diagonal, thinned
from torch import nn

import scaletrain as st
from harness import distance, rows, weights
from jobs import EXAMPLES, Block, named_weights
from ranks import BACKENDS, ENGINES

JOB = Contrastive()
EVERYWHERE = [(size, backend) for size in (1, 2, 3) for backend in BACKENDS]


@pytest.mark.parametrize(("size", "backend"), thinned(EVERYWHERE, diagonal([1, 3, 2], [*ENGINES, "zero2-offload"])))
def test_same_weights_and_metrics(ranks, tmp_path, size, backend):
    ranks(size).run(train, WholeBatch(JOB), tmp_path, backend)
    assert_parity(JOB, tmp_path)


@pytest.mark.parametrize(
    ("backend", "micro"), thinned([(b, m) for b in BACKENDS for m in (2, 4)], [("fsdp", 2), ("zero3", 4)])
)
def test_a_head_with_blocks_and_buffers_sees_the_whole_batch_once(ranks, tmp_path, backend, micro):
    """With micro-batches of 4, each rank has one."""
    ranks(2).run(train, WholeBatch(SeparateHead()), tmp_path, backend, micro_batch_size=micro)
    assert_parity(SeparateHead(), tmp_path)
    assert "changes the buffer" not in ranks(2).output


@pytest.mark.full
@pytest.mark.parametrize(("job", "branching"), [(JOB, False), (SeparateHead(), True)], ids=["root", "blocks"])
def test_replicas_of_shards(ranks, tmp_path, job, branching):
    ranks(4).run(train, WholeBatch(job, model={"branching": branching}), tmp_path, "hsdp", micro_batch_size=1)
    assert_parity(job, tmp_path)


def test_it_resumes_on_other_backends(ranks, tmp_path):
    for size, backend, stop in [(2, "zero3", 2), (3, "fsdp", 4), (1, "ddp", 6)]:
        ranks(size).run(train, WholeBatch(JOB), tmp_path, backend, stop_at_step=stop)
    assert_parity(JOB, tmp_path)


SETTINGS = {
    "checkpointing": {"activation_checkpointing": True},
    "gather_once": {"gather_once": True},
    "ema": {"ema": 0.5},
    "compile": {"compile": True},
}


@pytest.mark.parametrize(
    ("setting", "backend"),
    thinned([(setting, backend) for setting in SETTINGS for backend in ENGINES], []),
)
def test_with_other_settings(ranks, tmp_path, setting, backend):
    ranks(2).run(torch.compiler.reset)
    ranks(2).run(train, WholeBatch(JOB), tmp_path, backend, **SETTINGS[setting])
    assert_parity(JOB, tmp_path)


@pytest.mark.parametrize(("backend", "micro"), thinned([(b, m) for b in BACKENDS for m in (2, 4)], [("fsdp", 4)]))
def test_micro_batches_may_skip_an_encoder(ranks, tmp_path, backend, micro):
    ranks(2).run(train, WholeBatch(Unpaired(), model={"branching": True}), tmp_path, backend, micro_batch_size=micro)
    assert_parity(Unpaired(), tmp_path)


@pytest.mark.parametrize(
    ("precision", "backend"), thinned([(p, b) for p in ("bf16", "fp16") for b in ENGINES], [("fp16", "fsdp")])
)
def test_in_16_bits(ranks, tmp_path, precision, backend):
    changes = {"precision": precision}
    if precision == "fp16":
        changes["loss_scale"] = {"initial": 256}
    ranks(2).run(train, WholeBatch(JOB), tmp_path, backend, **changes)
    assert_near(JOB, tmp_path, share=0.1)


class OnMeta(WholeBatch):
    def models(self):
        first = self.job.build()["net"].state_dict()
        return {"net": st.Model(Towers, blocks=[Block], meta=True, weights=first.get)}


@pytest.mark.full
@pytest.mark.parametrize("backend", ENGINES)
def test_from_the_meta_device_to_loaded_weights(ranks, tmp_path, backend):
    ranks(2).run(train, OnMeta(JOB), tmp_path, backend)
    st.load_weights(net := Towers(), tmp_path)
    assert distance(named_weights(JOB, {"net": net}), plain_loop(JOB)[0]) < 1e-5


def length(index):
    return index * 5 % 7 + 1


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(JOB.examples())


class Streaming(WholeBatch):
    def dataset(self):
        return Stream()


class Holes:
    """Examples 0 and 1 are a rank's whole first micro-batch."""

    BAD = (0, 1, 9)

    def __len__(self):
        return EXAMPLES

    def __getitem__(self, index):
        if index in self.BAD:
            raise OSError("unreadable")
        return JOB.examples()[index]


class Skipping(WholeBatch):
    def dataset(self):
        return Holes()


@pytest.mark.parametrize("task", [WholeBatch(JOB, data={"length": length}), Streaming(JOB)], ids=["length", "stream"])
def test_rows_keep_the_batchs_order(ranks, tmp_path, task):
    ranks(3).run(train, task, tmp_path)
    assert_parity(JOB, tmp_path)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp"]))
def test_skipped_examples_have_no_row(ranks, tmp_path, backend):
    ranks(2).run(train, Skipping(JOB), tmp_path, backend, steps=3, loader={"workers": 0, "skip_limit": 5})
    batches = [[index for index in range(start, start + 7) if index not in Holes.BAD] for start in (0, 7, 14)]
    assert_parity(JOB, tmp_path, batches, beside="skipped")


class Noisy(Contrastive):
    """Dropout and BatchNorm in the encoder, and a buffer that the encoder reads and the batch's loss moves."""

    def modules(self):
        net = Towers(lambda: nn.Sequential(Block(7, dropout=0.5), nn.BatchNorm1d(7, eps=0.1)))
        net.register_buffer("centre", torch.zeros(3))
        return {"net": net}

    def outputs(self, models, batch):
        outputs = super().outputs(models, batch)
        return outputs | {"right": outputs["right"] - models["net"].centre}

    def batch_loss(self, models, outputs):
        models["net"].centre += outputs["right"].detach().mean(0)
        return super().batch_loss(models, outputs)


class NotingSeeds(WholeBatch):
    """Notes the generator's state at each forward with gradients."""

    def outputs(self, batch, ctx):
        if torch.is_grad_enabled():
            self.seen.append((batch, torch.get_rng_state()))
        return super().outputs(batch, ctx)


def test_dropout_repeats_and_buffers_move_once(tmp_path):
    job = Noisy(clip=None)
    task = NotingSeeds(job)
    task.seen = []
    train(task, tmp_path, steps=1, batch_size=9, micro_batch_size=3)

    models = job.build()
    pieces = []
    for batch, state in task.seen:
        torch.set_rng_state(state)
        pieces.append(job.outputs(models, batch))
    outputs = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    sum(job.batch_loss(models, outputs).values()).backward()
    torch.optim.SGD(models["net"].parameters(), lr=0.1, weight_decay=0.01).step()
    assert len(pieces) == 3
    assert distance(weights(tmp_path), named_weights(job, models)) < 1e-5


class Talkative(WholeBatch):
    def train_step(self, step):
        super().train_step(step)
        step.update("net", self.outputs, batch_loss=self.batch_loss)

    def outputs(self, batch, ctx):
        ctx.cache["calls"] = ctx.cache.get("calls", 0) + 1
        ctx.log(label=batch["label"].float().mean(), calls=ctx.cache["calls"])
        return super().outputs(batch, ctx)

    def batch_loss(self, outputs, ctx):
        ctx.cache["noise"] = [*ctx.cache.get("noise", []), torch.rand(()).item()]
        ctx.log(rows=len(outputs["label"]))
        self.noise = ctx.cache["noise"]
        return super().batch_loss(outputs, ctx)


def talk(folder):
    task = Talkative(JOB)
    return train(task, folder, steps=1).metrics, task.noise


def test_logs_caches_and_noise(ranks, tmp_path):
    (metrics, noise), *others = ranks(3).run(talk, tmp_path / "three")
    assert [metrics[f"net/{name}"] for name in ("label", "calls", "rows")] == pytest.approx([6 / 7, 2, 7])
    assert len(set(noise)) == 2
    assert [theirs for _, theirs in others] == [noise, noise] and talk(tmp_path / "one")[1] == noise


class Unrepeatable(WholeBatch):
    """Only example 5's noise differs between calls, so only one rank can see it."""

    def outputs(self, batch, ctx):
        self.generator = getattr(self, "generator", torch.Generator())
        chosen = (batch["x"].cpu() == JOB.examples()[5]["x"]).all(1, keepdim=True)
        noise = 0.1 * chosen * torch.randn(batch["x"].shape, generator=self.generator)
        return super().outputs(batch | {"x": batch["x"] + noise.to(ctx.device)}, ctx)


def test_a_forward_that_doesnt_repeat_stops_every_rank(ranks, tmp_path):
    outcomes = ranks(2).attempt(train, Unrepeatable(JOB), tmp_path, "fsdp")
    assert len(outcomes) == 2
    for outcome in outcomes:
        assert "Unrepeatable.outputs() gave other outputs when it ran again" in str(outcome.error)
    assert not list(tmp_path.glob("checkpoints/step-*"))


class Given(WholeBatch):
    def __init__(self, change, count=None):
        super().__init__(JOB)
        self.change, self.given_count = change, count

    def train_step(self, step):
        step.update("net", self.embed, self.given_count, batch_loss=lambda outputs, ctx: outputs.square().mean())

    def embed(self, batch, ctx):
        return self.change(ctx.models["net"].left(batch["x"]))


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (Given(torch.mean), r"embed\(\) should return .* one row per example.* 2 example.* the output is .* \(\)"),
        (Given(lambda rows: {"a": rows, "b": rows.T}), r"one row per example.* the output 'b' is .* \(3, 2\)"),
        (Given(lambda rows: (rows, rows)), "a dict of tensors.* is a tuple"),
        (Given(lambda rows: {}), "one row per example"),
        (Given(lambda rows: rows[:, : len(rows)]), r"can't be joined.* \(2,\).* \(1,\).* pad the rows"),
        (Given(torch.clone, count=len), "has no count"),
        (Given(torch.Tensor.detach), "doesn't depend on any parameter"),
    ],
)
def test_mistakes_are_named(tmp_path, task, words):
    with pytest.raises(st.UsageError, match=words):
        train(task, tmp_path)


def test_a_single_tensor_comes_back_as_one(tmp_path):
    class Plain(Contrastive):
        def terms(self, models, batch):
            return {"loss": models["net"].left(batch["x"]).square().mean()}

    train(Given(torch.clone), tmp_path)
    assert_parity(Plain(), tmp_path)


class Evaluated(WholeBatch):
    def evaluate(self, ev):
        ev.mean("val", self.outputs, batch_loss=self.batch_loss)


@pytest.mark.parametrize(("size", "backend"), thinned([(3, "zero3"), (2, "zero3"), (2, "fsdp")], [(3, "zero3")]))
def test_evaluation_takes_batches_of_trainings_size(ranks, tmp_path, size, backend):
    task = Evaluated(JOB, data={"length": length}, sets=("train", "val"))
    ranks(size).run(train, task, tmp_path, backend, eval={"whole_weights": backend == "fsdp"})
    models = plain_loop(JOB)[2]
    expected = {"val/pairs": 0.0, "val/classes": 0.0}
    for start in range(0, EXAMPLES, 7):
        examples = JOB.examples()[start : start + 7]
        for name, value in JOB.terms(models, JOB.collate(examples)).items():
            expected[f"val/{name}"] += value.item() * len(examples) / EXAMPLES
    expected["val/loss"] = sum(expected.values())
    assert {name: rows(tmp_path)[-1][name] for name in expected} == pytest.approx(expected, rel=1e-4)


class Centred(st.Task):
    """As in DINO. The targets have no gradient in plain torch, so nothing detaches their running mean."""

    def models(self):
        self.net = torch.nn.Linear(2, 2)
        self.net.register_buffer("centre", torch.zeros(2))
        return {"net": self.net}

    def data(self):
        return {"train": torch.ones(8, 2)}

    def train_step(self, step):
        step.update("net", lambda x, ctx: {"own": self.net(x), "target": 3 * x}, batch_loss=self.distance)

    def distance(self, outputs, ctx):
        loss = (outputs["own"] - (outputs["target"] - self.net.centre)).square().mean()
        self.net.centre.mul_(0.5).add_(0.5 * outputs["target"].mean(0))
        return loss


def test_a_buffer_may_follow_outputs_that_have_no_gradient(tmp_path):
    st.train({"output_dir": tmp_path, "steps": 3, "batch_size": 8, "micro_batch_size": 2}, task := Centred())
    assert task.net.centre.tolist() == [3 * 7 / 8] * 2
