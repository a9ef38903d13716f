"""With `sync_batchnorm`, the ranks' micro-batches are normalised as one plain process normalises them together."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from thinning import thinned
from torch import nn
from torch.utils.checkpoint import checkpoint

import jobs
import scaletrain as st
from harness import JobTask, config_for, distance, initial, rows, train_job, weights
from jobs import BATCH, STEPS, named_weights, plain_loop
from ranks import BACKENDS, ENGINES


class Activated(nn.BatchNorm2d):
    """Calls the function itself, as timm's layers do."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return 2 * torch.tanh(F.batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.3, self.eps))


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), norm

    def forward(self, x):
        return x + self.norm(self.conv(x)).tanh_()


class Net(nn.Module):
    def __init__(self, outputs=5, flat_norm=nn.BatchNorm1d):
        super().__init__()
        self.on_input, self.stem = nn.BatchNorm1d(1), nn.Linear(5, 18)
        norms = [nn.BatchNorm2d(3, momentum=None), Activated(3), nn.BatchNorm2d(3, affine=False)]
        self.blocks = nn.Sequential(*map(Residual, norms))
        self.neck, self.flat, self.head = nn.Linear(18, 7), flat_norm(7, eps=0.1), nn.Linear(7, outputs)

    def features(self, x):
        return self.blocks(self.stem(self.on_input(x[:, None])).view(-1, 3, 2, 3)).flatten(1)

    def forward(self, x):
        return self.head(self.flat(self.neck(self.features(x))))


class Normalised(jobs.Regression):
    """The last layer has one value for each example, so a rank with one example can't normalise by itself."""

    optimizer = jobs.SGD | {"lr": 0.03}

    def modules(self):
        return {"net": Net()}


class PartlyLabelled(Normalised):
    """Whole micro-batches have no label and a loss of NaN, but their examples still shape the statistics."""

    def examples(self):
        unlabelled = (0, 1, 2, 3, 5, 11, 12, 13, 17, 18, 19, 22)
        return [example | {"label": float(i not in unlabelled)} for i, example in enumerate(super().examples())]

    def count(self, batch):
        return float(batch["label"].sum())

    def predict(self, net, z):
        return net(z)

    def loss(self, models, batch, cache):
        errors = (self.predict(models["net"], batch["z"]).float() - batch["x"]).square().mean(1)
        return (errors * batch["label"]).sum() / batch["label"].sum()


class OwnCheckpoint(PartlyLabelled):
    def predict(self, net, z):
        return net.head(checkpoint(net.flat, net.neck(net.features(z)), use_reentrant=False))


class Penalised(jobs.PenaltyGan):
    optimizer = jobs.SGD | {"lr": 0.01}

    def modules(self):
        return {"g": Net(), "d": nn.Sequential(Net(3), nn.Tanh(), nn.Linear(3, 1))}


class OwnSubclass(nn.SyncBatchNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Converted(Normalised):
    def modules(self):
        net = nn.SyncBatchNorm.convert_sync_batchnorm(Net())
        net.flat = OwnSubclass(7, eps=0.1)
        return {"net": net}


def named(value):
    return type(value).__name__ if isinstance(value, jobs.Job) else None


def train(group, job, folder, backend, **changes):
    changes = {"sync_batchnorm": True, "micro_batch_size": None} | changes
    group.run(train_job, job, folder, backend, **changes)


def assert_plain(job, folder):
    expected, history, _ = plain_loop(job)
    trained = [key for key in expected if "running" not in key and "tracked" not in key]
    assert distance(*({key: state[key] for key in trained} for state in (expected, initial(job)))) > 0.01
    print(f"gap {distance(weights(folder), expected):.1e}")
    assert distance(weights(folder), expected) < 1e-5
    for row, plain in zip(rows(folder), history, strict=True):
        assert {key: row[key] for key in plain} == pytest.approx(plain, rel=1e-4, abs=1e-6)


ONE_ROUND = [("ddp", 3), ("hsdp", 2), ("zero2", 3), ("zero1", 1)]


@pytest.mark.parametrize(("backend", "size"), thinned(product(BACKENDS, [1, 2, 3]), ONE_ROUND))
def test_one_round_is_the_whole_batch(ranks, tmp_path, backend, size):
    """On three ranks the micro-batches are 3, 3 and 1, and the last batch leaves two ranks a filler."""
    train(ranks(size), PartlyLabelled(), tmp_path, backend)
    assert "BatchNorm, which" not in ranks(size).output
    assert_plain(PartlyLabelled(), tmp_path)


def test_without_the_key_it_differs_and_says_so(ranks, tmp_path):
    train(ranks(2), Normalised(), tmp_path, "ddp", sync_batchnorm=False)
    assert "With sync_batchnorm" in ranks(2).output
    assert distance(weights(tmp_path), plain_loop(Normalised())[0]) > 0.01


@pytest.mark.parametrize(("backend", "recomputes"), thinned(product(ENGINES, [False, True]), [("ddp", True)]))
def test_a_gradient_penalty(ranks, tmp_path, backend, recomputes):
    train(ranks(3), Penalised(), tmp_path, backend, activation_checkpointing=recomputes)
    assert_plain(Penalised(), tmp_path)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["zero3"]))
def test_recomputation(ranks, tmp_path, backend):
    train(ranks(3), OwnCheckpoint(), tmp_path, backend, activation_checkpointing=True)
    assert_plain(OwnCheckpoint(), tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(("backend", "recomputes"), [("ddp", False), ("fsdp", True), ("zero3", False)])
def test_compiled(ranks, tmp_path, backend, recomputes):
    train(ranks(2), PartlyLabelled(), tmp_path, backend, compile=True, activation_checkpointing=recomputes)
    assert_plain(PartlyLabelled(), tmp_path)


@pytest.mark.parametrize(("backend", "size"), thinned(product(ENGINES, [3, 1]), [("ddp", 3), ("fsdp", 1)]))
def test_torchs_own_class_needs_neither_the_key_nor_a_gpu(ranks, tmp_path, backend, size):
    train(ranks(size), Converted(), tmp_path, backend, sync_batchnorm=False)
    assert_plain(Converted(), tmp_path)


@pytest.mark.parametrize(("first", "second"), thinned([("zero2", "fsdp"), ("fsdp", "zero3")], []))
def test_a_resume_on_another_layout(ranks, tmp_path, first, second):
    train(ranks(2), Normalised(), tmp_path, first, stop_at_step=3)
    train(ranks(3), Normalised(), tmp_path, second)
    assert_plain(Normalised(), tmp_path)


def in_rounds(job, size):
    """A plain loop that accumulates over pieces of `size` examples."""
    models, examples = job.build(), job.examples()
    optimizer = torch.optim.SGD(models["net"].parameters(), **{k: v for k, v in job.optimizer.items() if k != "type"})
    batches = [examples[start : start + BATCH] for start in range(0, len(examples), BATCH)]
    for step in range(STEPS):
        batch = batches[step % len(batches)]
        optimizer.zero_grad()
        for start in range(0, len(batch), size):
            piece = batch[start : start + size]
            (job.loss(models, job.collate(piece), {}) * len(piece) / len(batch)).backward()
        optimizer.step()
    return named_weights(job, models)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["ddp"]))
def test_with_accumulation_it_sees_each_round(ranks, tmp_path, backend):
    train(ranks(2), Normalised(), tmp_path, backend, micro_batch_size=2)
    assert "one micro-batch of each rank" in ranks(2).output
    assert distance(weights(tmp_path), in_rounds(Normalised(), 4)) < 1e-5


@pytest.mark.parametrize(
    ("backend", "precision"),
    thinned(
        product(["ddp", "zero2", {"name": "fsdp", "half_weights": True}, "zero3"], ["bf16", "fp16"]), [("ddp", "bf16")]
    ),
)
def test_mixed_precision(ranks, tmp_path, backend, precision):
    job = PartlyLabelled()
    train(ranks(2), job, tmp_path, backend, precision=precision, loss_scale={"initial": 64})
    assert distance(weights(tmp_path), plain_loop(job)[0]) < 0.03


class Evaluated(JobTask):
    """Rank 0 alone runs the model outside an update, and the last layer never has running statistics."""

    def models(self):
        models = super().models()
        models["net"].build.flat = nn.BatchNorm1d(7, track_running_stats=False)
        return models

    def data(self):
        return super().data() | {"val": st.Data(self.job.examples()[:8])}

    def train_step(self, step):
        super().train_step(step)
        if torch.distributed.get_rank() == 0:
            step.models["net"].flat(torch.randn(4, 7).to(next(step.models["net"].parameters())))

    def loss(self, batch, ctx):
        return self.job.loss(ctx.models, batch, {})


def test_outside_an_update_a_layer_sees_its_own_input(ranks, tmp_path):
    train(ranks(2), Normalised(), tmp_path, "ddp", task=Evaluated)
    job = Normalised()
    net = Evaluated(job).models()["net"].build.eval()
    st.load_weights(net, tmp_path)
    halves = [job.loss({"net": net}, job.collate(job.examples()[start : start + 4]), {}).item() for start in (0, 4)]
    assert rows(tmp_path)[-1]["val/loss"] == pytest.approx(sum(halves) / 2, rel=1e-5)


def contrastive_models():
    torch.manual_seed(1)
    return {
        "net": Net(),
        "head": nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5, 0.5)) for _ in "ab")),
    }


def contrast(head, embedded, targets):
    return F.cross_entropy(head(embedded) @ targets.T, torch.arange(len(targets), device=targets.device))


class Contrastive(JobTask):
    """The targets come from a pass without gradients, and the head runs on the whole batch on every rank."""

    def models(self):
        return contrastive_models()

    def train_step(self, step):
        step.infer(lambda batch, ctx: {"target": ctx.models["net"](batch["x"])})
        step.update(
            step.optimizers,
            lambda batch, ctx: {"embedded": ctx.models["net"](batch["z"]), "target": ctx.cache["target"]},
            batch_loss=lambda rows, ctx: contrast(ctx.models["head"], rows["embedded"], rows["target"]),
        )


@pytest.mark.parametrize(("backend", "micro"), thinned(product(ENGINES, [3, 2]), [("fsdp", 2)]))
def test_beside_a_batch_loss_and_inference(ranks, tmp_path, backend, micro):
    """Micro-batches of 2 make two rounds, and so a replay."""
    job, models = Normalised(), contrastive_models()
    arguments = {key: value for key, value in job.optimizer.items() if key != "type"}
    optimizer = torch.optim.SGD(nn.ModuleDict(models).parameters(), **arguments)
    for start in (0, 9, 18):
        batch = job.collate(job.examples()[start : start + 9])
        with torch.no_grad():
            targets = torch.cat([models["net"](piece) for piece in batch["x"].split(3 * micro)])
        embedded = torch.cat([models["net"](piece) for piece in batch["z"].split(3 * micro)])
        optimizer.zero_grad()
        contrast(models["head"], embedded, targets).backward()
        optimizer.step()
    changes = {"batch_size": 9, "micro_batch_size": micro, "steps": 3, "activation_checkpointing": True}
    train(ranks(3), job, tmp_path, backend, task=Contrastive, **changes)
    assert distance(weights(tmp_path), named_weights(job, models)) < 1e-5


class Routed(PartlyLabelled):
    """Only the labelled examples go through a block that lies between BatchNorm layers."""

    def modules(self):
        net = Net()
        net.extra = jobs.Block(18)
        return {"net": net}

    def loss(self, models, batch, cache):
        net, chosen = models["net"], batch["label"].bool()
        features = net.features(batch["z"])
        if chosen.any():
            features = features.index_put((chosen,), net.extra(features[chosen]))
        errors = (net.head(net.flat(net.neck(features))) - batch["x"]).square().mean(1)
        return (errors * batch["label"]).sum() / batch["label"].sum()


class Branching(JobTask):
    def models(self):
        return {"net": st.Model(self.job.build()["net"], blocks=[Residual, jobs.Block], branching=True)}


@pytest.mark.parametrize(("backend", "recomputes"), thinned(product(ENGINES, [False, True]), [("fsdp", False)]))
def test_ranks_may_branch_between_the_layers(ranks, tmp_path, backend, recomputes):
    train(ranks(3), Routed(), tmp_path, backend, task=Branching, activation_checkpointing=recomputes)
    assert_plain(Routed(), tmp_path)


class TwoTerms(JobTask):
    """The second term has a BatchNorm of its own, which micro-batches without a label go through too."""

    def models(self):
        return contrastive_models()

    def train_step(self, step):
        step.update(
            step.optimizers,
            lambda batch, ctx: two_terms(ctx.models, batch),
            lambda batch: {"labelled": self.job.count(batch)},
        )


def two_terms(models, batch):
    embedded = models["net"](batch["z"])
    errors = (models["head"](embedded) - batch["x"]).square().mean(1)
    return {"all": embedded.tanh().mean(), "labelled": (errors * batch["label"]).sum() / batch["label"].sum()}


@pytest.mark.parametrize("backend", thinned(ENGINES, ["ddp"]))
def test_a_term_that_counts_on_other_ranks_only(ranks, tmp_path, backend):
    job, models = PartlyLabelled(), contrastive_models()
    arguments = {key: value for key, value in job.optimizer.items() if key != "type"}
    optimizer = torch.optim.SGD(nn.ModuleDict(models).parameters(), **arguments)
    for start in (0, 7, 14, 21):
        optimizer.zero_grad()
        sum(two_terms(models, job.collate(job.examples()[start : start + 7])).values()).backward()
        optimizer.step()
    train(ranks(3), job, tmp_path, backend, task=TwoTerms, steps=4)
    assert distance(weights(tmp_path), named_weights(job, models)) < 1e-5


class WithDropout(PartlyLabelled):
    def modules(self):
        return {"net": nn.Sequential(nn.Dropout(0.2), Net())}


@pytest.mark.slow
@pytest.mark.full
def test_verify_passes_it(tmp_path):
    config = config_for(WithDropout(), tmp_path, sync_batchnorm=True)
    found = st.verify(config, JobTask(WithDropout()), backends=["zero3"], steps=4)
    assert found["passed"] and found["runs"][-1]["name"] == "micro-batches of 4 in one process, no dropout"


class Straying(Normalised):
    """In the second batch, the micro-batch that is one example short takes another path."""

    def examples(self):
        return [example | {"strays": i == 13} for i, example in enumerate(super().examples())]

    def loss(self, models, batch, cache):
        net = models["net"]
        features = net.neck(net.features(batch["z"]))
        if not batch["strays"].any():
            return net.head(net.flat(features)).square().mean()
        if self.how == "detaches":
            features = net.flat(features).detach()
        return net.head(features).square().mean()


@pytest.mark.parametrize(("how", "words"), thinned([("skips", "no further"), ("detaches", "depends on")], []))
def test_ranks_that_stray_from_a_known_path_get_an_error(ranks, tmp_path, how, words):
    config = config_for(Straying(), tmp_path, sync_batchnorm=True, micro_batch_size=None)
    outcomes = ranks(2).attempt(st.train, config, JobTask(Straying(how=how)))
    assert any("different paths" in str(outcome.error) and words in str(outcome.error) for outcome in outcomes)


@pytest.mark.parametrize(("how", "words"), [("skips", "statistics of net/flat"), ("detaches", "depends on 4 Batch")])
def test_ranks_on_different_paths_get_an_error(ranks, tmp_path, how, words):
    with pytest.raises(st.UsageError, match=f"different paths.*{words}.*same BatchNorm layers"):
        train(ranks(2), Straying(how=how), tmp_path, "ddp", batch_size=14)


def test_a_lone_example_is_refused_as_in_torch(ranks, tmp_path):
    with pytest.raises(st.UsageError, match=r"net/flat gets one value for each channel.*drop_last"):
        train(ranks(2), Normalised(), tmp_path, "ddp", batch_size=22)


class CallsBackward(Normalised):
    def loss(self, models, batch, cache):
        super().loss(models, batch, cache).backward()
        return super().loss(models, batch, cache)


def test_what_cannot_be_exact_is_refused(ranks, tmp_path):
    with pytest.raises(st.UsageError, match=r"calls backward\(\) itself.*synchronised BatchNorm"):
        train(ranks(2), CallsBackward(), tmp_path / "inner", "ddp")
    with pytest.raises(st.UsageError, match=r"Remove compile_options\.fullgraph"):
        train(ranks(2), Normalised(), tmp_path / "graph", "ddp", compile={"fullgraph": True})


class Centring(nn.BatchNorm1d):
    def forward(self, x):
        return x - x.mean(0) + self.bias


class Centred(Normalised):
    def modules(self):
        return {"net": Net(flat_norm=Centring)}


def test_a_subclass_with_statistics_of_its_own_is_warned_of(ranks, tmp_path):
    train(ranks(2), Centred(), tmp_path, "ddp", steps=2)
    assert ranks(2).output.count("net/flat doesn't call F.batch_norm") == 1


class Offset(Normalised):
    """Inputs whose mean is a thousand times their spread."""

    def modules(self):
        return {"net": nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 5))}

    def examples(self):
        return [example | {"z": example["z"] + 1000} for example in super().examples()]


def test_the_variance_survives_a_large_mean(ranks, tmp_path):
    train(ranks(2), Offset(), tmp_path, "ddp")
    key = "net/0.running_var"
    assert math.isclose((weights(tmp_path)[key] / plain_loop(Offset())[0][key]).max(), 1, rel_tol=1e-4)
