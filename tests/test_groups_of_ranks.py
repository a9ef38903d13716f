"""The ranks of a group get the same examples, and each example and token counts once."""

import json
import os
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parallel_jobs import IGNORED, SEQUENCE, Llama, LlamaTask, plain_validation, train_llama
from thinning import matrix, thinned
from torch.utils.data import IterableDataset

import scaletrain as st
from harness import checkpoints, config_for, distance, newest, rows, stored, weights, whole_rows
from jobs import BATCH, STEPS, plain_loop
from scaletrain.cli import main

JOB = Llama()
CONTEXT, TENSOR, BOTH = ("ddp", 2, 1), ("fsdp", 1, 2), ("fsdp", 2, 2)  # a backend, and the sizes of the axes
AXES = ("backend", "context", "tensor")
LENGTH = 23


def each_layout(*usual):
    return pytest.mark.parametrize(AXES, thinned([CONTEXT, TENSOR, BOTH], usual))


def rank():
    return int(os.environ.get("RANK", "0"))


def assert_weights(job, folder, steps=STEPS):
    assert distance(weights(folder), plain_loop(job, steps)[0]) < 1e-5


def assert_same_rows(ours, theirs):
    for our, their in zip(rows(ours), rows(theirs), strict=True):
        assert our == pytest.approx(their, rel=1e-5, abs=1e-6)


def errors_of(outcomes):
    """The one message that all ranks have raised."""
    (message,) = {str(outcome.error) for outcome in outcomes}
    assert len(outcomes) == 4 and isinstance(outcomes[0].error, st.ScaletrainError)
    return message


class Padded(Llama):
    """Every micro-batch has one odd length, so a mean over positions is a mean over examples."""

    def collate(self, examples):
        blank = {"input_ids": torch.zeros(LENGTH).long(), "labels": torch.zeros(LENGTH).long()}
        return {key: value[:-1] for key, value in super().collate([*examples, blank]).items()}

    def terms(self, models, batch):
        logits = self.logits(models, batch)
        labels = batch["labels"].flatten()
        return {"labels": F.cross_entropy(logits.flatten(0, 1), labels), "size": logits.square().mean()}

    def loss(self, models, batch, cache):
        return sum(self.terms(models, batch).values())


class Uncounted(Padded):
    count = None

    def loss(self, models, batch, cache):
        return self.terms(models, batch)["size"]


class Reporting(LlamaTask):
    """Counts by term, and logs in every way that there is."""

    def count(self, batch):
        return {"labels": self.job.count(batch)}

    def flops(self, batch):
        rows, positions = batch["input_ids"].shape
        return rows * positions**2

    def loss(self, batch, ctx):
        ctx.log(position=batch["position_ids"].float().mean())
        return self.job.terms(ctx.models, batch)

    def train_step(self, step):
        step.infer(lambda batch, ctx: ctx.log(position=batch["position_ids"].float().mean()))
        step.log(read=step.update("net", self.loss).loss)

    def evaluate(self, ev):
        ev.mean("val", self.loss)
        sums = ev.collect("val", lambda batch, ctx: self.job.logits(ev.models, batch).sum((1, 2)))
        ev.log(collected=len(sums), weighted=(sums * torch.arange(len(sums))).sum())


def trained_models(job):
    models = job.build()
    models["net"].load_state_dict({name.removeprefix("net/"): value for name, value in plain_loop(job)[0].items()})
    return models


@each_layout(CONTEXT, TENSOR)
def test_terms_logs_flops_and_evaluations_count_once(ranks, tmp_path, backend, context, tensor):
    job = Padded()
    ranks(4).run(train_llama, job, tmp_path, backend, context, tensor, task=Reporting)
    assert_weights(job, tmp_path)
    sizes = [7, 7, 7, 2, 7, 7]
    for row, plain, size in zip(whole_rows(tmp_path), plain_loop(job)[1], sizes, strict=True):
        losses = [row["net/loss"], row["read"], row["net/labels"] + row["net/size"]]
        assert losses == pytest.approx(3 * [plain["net/loss"]], abs=1e-5)
        assert [row["net/position"], row["infer/position"]] == pytest.approx(2 * [(LENGTH - 1) / 2])
        assert row["speed/flops_per_second"] * row["speed/step_seconds"] == pytest.approx(size * LENGTH**2)

    last = rows(tmp_path)[-1]
    with torch.no_grad():
        sums = job.logits(trained_models(job), job.collate(job.validation())).sum((1, 2))
    assert last["val/loss"] == pytest.approx(plain_validation(job), abs=1e-5)
    assert last["val/position"] == pytest.approx((LENGTH - 1) / 2)
    assert (last["val/collected"], last["total/examples"]) == (9, sum(sizes))
    assert last["val/weighted"] == pytest.approx((sums * torch.arange(9)).sum().item(), rel=1e-4)


@pytest.mark.parametrize(AXES, thinned([("ddp", 4, 1), BOTH], [("ddp", 4, 1)]))
def test_a_loss_without_a_count_weights_unequal_slices(ranks, tmp_path, backend, context, tensor):
    job = Uncounted()
    ranks(4).run(train_llama, job, tmp_path, backend, context, tensor, spikes=True)
    assert_weights(job, tmp_path)
    assert rows(tmp_path)[-1]["val/loss"] == pytest.approx(plain_validation(job), abs=1e-5)


class CountsExamples(Uncounted):
    def count(self, batch):
        return len(batch["input_ids"])


def test_a_count_that_ignores_the_cut_counts_once(ranks, tmp_path):
    job = CountsExamples()
    ranks(4).run(train_llama, job, tmp_path, *CONTEXT)
    assert_weights(job, tmp_path)
    assert rows(tmp_path)[-1]["total/tokens"] == pytest.approx(37)


class RarePrompts(Llama):
    """Only examples 8 to 11 have slices without labels, which this count takes for one token each.

    Example 8 ends the validation set, so no further test of slices can come before the evaluation's own check.
    """

    def _examples(self, number, seed):
        texts = torch.randint(self.vocabulary, (number, 17), generator=torch.Generator().manual_seed(seed))
        examples = [{"input_ids": text[:-1], "labels": text[1:].clone()} for text in texts]
        for example in examples[8:12]:
            example["labels"][:12] = IGNORED
        return examples

    def count(self, batch):
        return max(1, super().count(batch))

    def loss(self, models, batch, cache):
        logits = self.logits(models, batch).flatten(0, 1)
        return F.cross_entropy(logits, batch["labels"].flatten(), reduction="sum") / self.count(batch)


@pytest.mark.parametrize("steps", [2, 1], ids=["training", "evaluation"])
def test_a_count_that_stops_adding_up_is_refused_before_it_is_used(ranks, tmp_path, steps):
    job = RarePrompts()
    changes = {"steps": steps, "checkpoint": {"every_steps": 1}, "eval": {"batch_size": 1}}
    outcomes = ranks(4).attempt(train_llama, job, tmp_path, *CONTEXT, **changes)
    assert "count() gives another number for a micro-batch than for its slices" in errors_of(outcomes)
    assert "val/loss" not in rows(tmp_path)[-1]
    assert_weights(job, tmp_path, steps=1)


class LongPrompts(Padded):
    """No first slice has a label."""

    def collate(self, examples):
        batch = super().collate(examples)
        batch["labels"][:, :12] = IGNORED
        batch["labels"][:, -1] = 1
        return batch

    def loss(self, models, batch, cache):
        return Llama.loss(self, models, batch, cache)


class CountsWhatItHas(LlamaTask):
    def loss(self, batch, ctx):
        return {"answers": super().loss(batch, ctx)}

    def count(self, batch):
        labels = self.job.count(batch)
        return {"answers": labels} if labels else {}


class CountsWhatItHasWithContext(CountsWhatItHas):
    def count(self, batch, ctx):
        return super().count(batch)


@pytest.mark.parametrize("task", [CountsWhatItHas, CountsWhatItHasWithContext])
def test_a_slice_s_count_may_leave_out_a_term_that_it_has_nothing_of(ranks, tmp_path, task):
    job = LongPrompts()
    ranks(4).run(train_llama, job, tmp_path, *CONTEXT, task=task)
    assert_weights(job, tmp_path)
    assert rows(tmp_path)[-1]["val/loss"] == pytest.approx(plain_validation(job), 1e-5)


class WarmsUp(Llama):
    """At first every slice has the model's own loss of the whole sequences. Then a mean over the slice joins it."""

    def collate(self, examples):
        batch = super().collate(examples)
        batch["labels"][:, 0] = IGNORED  # the model's shift drops it
        return batch

    def updates(self, step):
        return [(["net"], partial(self.loss, weight=0.1 * step))]

    def loss(self, models, batch, cache, weight=0.0):
        outputs = models["net"](input_ids=batch["input_ids"], labels=batch["labels"])
        sizes = outputs.logits.logsumexp(-1).square() * (batch["labels"] != IGNORED)
        return outputs.loss + weight * sizes.sum() / max(1, self.count(batch))


def test_a_model_s_own_loss_may_gain_a_mean_over_the_slice(ranks, tmp_path):
    job = WarmsUp()
    ranks(4).run(train_llama, job, tmp_path, *CONTEXT)
    assert_weights(job, tmp_path)


class Shifted:
    """Augments with all three seeded generators."""

    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        shift = random.randrange(5) + np.random.randint(5) + int(torch.randint(5, ()))
        example = self.examples[index]
        return example | {"input_ids": (example["input_ids"] + shift) % JOB.vocabulary}


def masking_collate(examples, generator=None):
    batch = JOB.collate(examples)
    batch["input_ids"][torch.rand(batch["input_ids"].shape, generator=generator) < 0.3] = 0
    return batch


class Mixed(LlamaTask):
    def data(self):
        examples = self.job.examples()
        mixture = st.Mixture({"a": Shifted(examples[:9]), "b": examples[9:]}, weights={"a": 2, "b": 1})
        lengths = [len(example["labels"]) for example in examples]
        data = st.Data(mixture, collate=masking_collate, length=lengths.__getitem__, sequence=SEQUENCE)
        return {"train": data, "val": data}


@each_layout(TENSOR)
def test_an_augmented_mixture_has_one_process_s_figures(ranks, tmp_path, backend, context, tensor):
    ranks(1).run(train_llama, JOB, tmp_path / "one", "ddp", task=Mixed)
    ranks(4).run(train_llama, JOB, tmp_path / "four", backend, context, tensor, task=Mixed, loader={"workers": 1})
    assert {"net/loss/a", "net/loss_running/b", "val/loss/a"} <= rows(tmp_path / "one")[-1].keys()
    assert_same_rows(tmp_path / "four", tmp_path / "one")
    assert distance(weights(tmp_path / "four"), weights(tmp_path / "one")) < 1e-5


class Contrastive(Padded):
    count = None

    def embed(self, models, batch):
        return st.whole_sequence(self.logits(models, batch)).mean(1)

    def compare(self, embeddings):
        return F.cross_entropy(
            embeddings @ embeddings.T / 4, torch.arange(len(embeddings)).roll(1).to(embeddings.device)
        )

    def loss(self, models, batch, cache):
        return self.compare(self.embed(models, batch))


class Comparing(LlamaTask):
    def embed(self, batch, ctx):
        return self.job.embed(ctx.models, batch)

    def compare(self, outputs, ctx):
        return self.job.compare(outputs)

    def train_step(self, step):
        step.update("net", self.embed, batch_loss=self.compare)

    def evaluate(self, ev):
        ev.mean("val", self.embed, batch_loss=self.compare)


@each_layout(TENSOR)
def test_a_batch_loss_sees_each_example_once(ranks, tmp_path, backend, context, tensor):
    job = Contrastive()
    ranks(4).run(train_llama, job, tmp_path, backend, context, tensor, task=Comparing, eval={"max_examples": BATCH})
    assert_weights(job, tmp_path)
    logged = rows(tmp_path)
    assert [row["net/loss"] for row in logged] == pytest.approx([row["net/loss"] for row in plain_loop(job)[1]], 1e-5)
    with torch.no_grad():
        expected = job.loss(trained_models(job), job.collate(job.validation()[:BATCH]), {})
    assert logged[-1]["val/loss"] == pytest.approx(expected.item(), 1e-5)


class Without(Llama):
    """The plain loop leaves out the examples `missing`."""

    missing = ()

    def examples(self):
        return [example | {"index": index} for index, example in enumerate(super().examples())]

    def collate(self, examples):
        return super().collate([example for example in examples if example["index"] not in self.missing])


class Flaky:
    """`failures` has, for an example, the place in each pair of ranks on which it can't be read."""

    def __init__(self, failures):
        self.examples, self.failures = JOB.examples(), failures

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        if self.failures.get(index) == rank() % 2:
            raise OSError("a stale file handle")
        return self.examples[index]


class FlakyStream(IterableDataset):
    def __init__(self, failures):
        self.failures = failures

    def __iter__(self):
        for index, example in enumerate(JOB.examples()):
            yield None if self.failures.get(index) == rank() % 2 else example


def train_on(dataset, folder, backend, context, tensor, collate=JOB.collate, **changes):
    class OnDataset(LlamaTask):
        def data(self):
            return {"train": st.Data(dataset, shuffle=False, collate=collate, sequence=SEQUENCE)}

    return train_llama(JOB, folder, backend, context, tensor, task=OnDataset, **changes)


@pytest.mark.parametrize((*AXES, "kind", "workers"), matrix([CONTEXT, TENSOR], [Flaky, FlakyStream], [0, 1]))
def test_an_example_that_fails_on_one_rank_is_left_out_by_its_group(
    ranks, tmp_path, backend, context, tensor, kind, workers
):
    # A whole micro-batch of the first step, halves of others, and one that the other group runs as a filler.
    failures = {2: 1, 3: 1, 8: 0, 15: 1, 21: 1}
    loader = {"workers": workers, "skip_limit": 5}
    ranks(4).run(train_on, kind(failures), tmp_path, backend, context, tensor, loader=loader)
    assert_weights(Without(missing=tuple(failures)), tmp_path)
    assert rows(tmp_path)[-1]["total/examples"] == 37 - 8
    assert ranks(4).output.count("It is left out") == 5


@pytest.mark.full
def test_two_ranks_of_a_group_that_fail_on_different_examples_agree(ranks, tmp_path):
    ranks(4).run(train_on, Flaky({7: 0, 8: 1}), tmp_path, *CONTEXT, loader={"workers": 0, "skip_limit": 2})
    assert_weights(Without(missing=(7,)), tmp_path)
    assert ranks(4).output.count("It is left out") == 1


@each_layout(CONTEXT)
def test_without_a_skip_limit_it_stops_all_ranks_before_its_step(ranks, tmp_path, backend, context, tensor):
    message = errors_of(ranks(4).attempt(train_on, Flaky({15: 1}), tmp_path, backend, context, tensor))
    assert "Example 15" in message and "a stale file handle" in message
    assert_weights(JOB, tmp_path, steps=2)


def collate_with_own_generator(examples):
    """From the third step on."""
    if any(torch.equal(example["labels"], JOB.examples()[15]["labels"]) for example in examples):
        return masking_collate(examples, torch.Generator().manual_seed(rank()))
    return JOB.collate(examples)


@each_layout(TENSOR)
def test_a_group_whose_micro_batches_differ_stops_before_it_trains_on_them(ranks, tmp_path, backend, context, tensor):
    outcomes = ranks(4).attempt(
        train_on, JOB.examples(), tmp_path, backend, context, tensor, collate=collate_with_own_generator
    )
    assert "differ in batch['input_ids']" in errors_of(outcomes) and "generator of your own" in errors_of(outcomes)
    assert_weights(JOB, tmp_path, steps=2)


class DependsOnRank(LlamaTask):
    def apply(self, loss, batch, ctx):
        return super().apply(loss, batch, ctx) * (1 + 0.01 * (rank() == 3 and ctx.step > 0))


def test_a_tensor_group_whose_losses_differ_is_warned_of_once(ranks, tmp_path):
    ranks(4).run(train_llama, JOB, tmp_path, *TENSOR, task=DependsOnRank, steps=3)
    assert ranks(4).output.count("so the gradient is wrong") == 1 and "step 2: ranks 2 and 3" in ranks(4).output


class Split(IterableDataset):
    """Ranks in runs of `alike` get the same part. With two parts, the batches are the plain loop's."""

    def __init__(self, alike):
        self.alike = alike

    def __iter__(self):
        parts = int(os.environ["WORLD_SIZE"]) // self.alike
        return (
            example for index, example in enumerate(JOB.examples()) if index % BATCH % parts == rank() // self.alike
        )


def test_a_stream_for_each_group_resumes_on_other_layouts(ranks, tmp_path):
    ranks(4).run(train_on, Split(2), tmp_path, *CONTEXT, stop_at_step=1)
    assert "a stream for each group of ranks" in ranks(4).output
    assert "middle of 2 stream(s)" in errors_of(ranks(4).attempt(train_on, Split(1), tmp_path, "ddp", 1, 1))
    ranks(2).run(train_on, Split(1), tmp_path, "ddp", 1, 1, stop_at_step=2)
    ranks(4).run(train_on, Split(2), tmp_path, *TENSOR)
    assert_weights(JOB, tmp_path)
    assert rows(tmp_path)[-1]["total/examples"] == 37


@each_layout(CONTEXT)
def test_a_stream_that_is_split_by_rank_is_refused(ranks, tmp_path, backend, context, tensor):
    message = errors_of(ranks(4).attempt(train_on, Split(1), tmp_path, backend, context, tensor))
    assert "begins differently" in message and f"RANK // {context * tensor}" in message
    assert not list(tmp_path.glob("checkpoints/*"))


def test_the_layout_is_shown_and_stored_and_one_process_evaluates_the_run(ranks, tmp_path, capsys):
    ranks(4).run(train_llama, JOB, tmp_path, "ddp", stop_at_step=1)
    assert stored(newest(tmp_path))[0]["layout"].keys() == {"backend", "ranks", "precision", "micro_batch_size"}
    ranks(4).run(train_llama, JOB, tmp_path, *CONTEXT, stop_at_step=2, micro_batch_size=None)
    assert "ddp on 4 rank(s) = data 2 x context 2" in ranks(4).output
    assert "7 = 4 per micro-batch x 2 group(s) of 2 ranks x 1 accumulated" in ranks(4).output
    assert "changed since the save: parallel.context: 1 -> 2" in ranks(4).output
    ranks(4).run(train_llama, JOB, tmp_path, *BOTH, stop_at_step=3)
    assert "(ddp on 4 rank(s) = data 2 x context 2) at step 2" in ranks(4).output

    assert main(["inspect", str(tmp_path)]) == 0
    assert "fsdp on 4 rank(s) = context 2 x tensor 2, fp32" in capsys.readouterr().out
    starts = [json.loads(line) for line in (tmp_path / "starts.jsonl").read_text().splitlines()]
    assert [(start.get("context"), start.get("tensor")) for start in starts] == [(None, None), (2, None), (2, 2)]

    for size in (1, 4):
        for metrics in ranks(size).run(st.evaluate, tmp_path, LlamaTask(JOB)):
            assert metrics["val/loss"] == pytest.approx(plain_validation(JOB, steps=3), abs=1e-5)
    assert "One process evaluates without `parallel`" in ranks(1).output
    assert checkpoints(tmp_path)[-1] == "step-00000003"


class Lagging(LlamaTask):
    def apply(self, loss, batch, ctx):
        time.sleep(0.5 * (rank() == 3))
        return super().apply(loss, batch, ctx)


@pytest.mark.full
@pytest.mark.parametrize(AXES, [CONTEXT, TENSOR])
def test_a_slow_rank_is_named_without_those_that_wait_in_its_group(ranks, tmp_path, backend, context, tensor):
    ranks(4).run(train_llama, JOB, tmp_path, backend, context, tensor, task=Lagging, steps=11, micro_batch_size=4)
    assert ranks(4).output.count("steadily slow") == 1 and "warning: rank 3 on" in ranks(4).output


class Hanging(LlamaTask):
    def apply(self, loss, batch, ctx):
        if ctx.step == 2 and rank() == 3:
            time.sleep(1000)
        return super().apply(loss, batch, ctx)


HANGS = [(*BOTH, False), (*CONTEXT, False), (*TENSOR, False), (*TENSOR, True)]


@pytest.mark.parametrize((*AXES, "compiled"), thinned(HANGS, HANGS[:1]))
def test_a_hang_report_blames_only_the_rank_that_is_stuck(ranks, tmp_path, backend, context, tensor, compiled):
    job, settings = Uncounted(), {"batch_size": 4, "compile": compiled}  # one shape, so nothing is compiled again
    ranks(4).run(train_llama, job, tmp_path / "warm", backend, context, tensor, steps=1, **settings)
    outcomes = ranks(4).attempt(
        train_llama, job, tmp_path, backend, context, tensor, task=Hanging, watchdog={"seconds": 6}, **settings
    )
    assert all(outcome.error for outcome in outcomes)
    (report,) = (path.read_text() for path in tmp_path.glob("failures/*"))
    _, culprit, *others = report.partition("\n\n")[0].splitlines()
    print(culprit, *others, sep="\n")
    place = {CONTEXT: "data 1, context 1", TENSOR: "data 1, tensor 1", BOTH: "data 0, context 1, tensor 1"}
    assert f"rank 3 ({place[backend, context, tensor]}) on" in culprit and "is stuck in apply()" in culprit
    assert any("waits" in line for line in others) and not any("is stuck" in line for line in others)
    assert {line.partition("missing there: ")[2].partition(" on ")[0] for line in others} <= {"rank 3", ""}


@pytest.mark.parametrize(
    ("command", "parallel", "message"),
    [
        ("submit --time 10 --nodes 3 --gpus-per-node 2 --dry-run", "context=4", "don't divide the run's 6"),
        ("submit --time 10 --nodes 2 --gpus-per-node 2 --dry-run", "tensor=4", "split between nodes"),
        ("train --nproc 3", "context=2", "don't divide the run's 3"),
        ("find-batch-size --nproc 3", "tensor=2", "don't divide the run's 3"),
        ("verify --nproc 3", "tensor=2", "don't divide the run's 3"),
        ("verify --backends ddp,zero3", "tensor=2", "runs on none of those backends"),
    ],
)
def test_ranks_that_cant_take_the_axes_are_refused_before_any_starts(
    tmp_path, capsys, monkeypatch, command, parallel, message
):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    (file := tmp_path / "job.json").write_text(json.dumps(config_for(JOB, tmp_path / "run", "fsdp", task="toy:Toy")))
    name, *options = command.split()
    assert main([name, str(file), *options, "--set", f"parallel.{parallel}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


class Dropping(Llama):
    def modules(self):
        models = super().modules()
        for layer in models["net"].model.layers:
            layer.self_attn.attention_dropout = 0.2
        return models


@pytest.mark.slow
def test_verify_compares_the_axes_with_one_plain_process(tmp_path):
    job = Dropping()
    found = st.verify(config_for(job, tmp_path, "fsdp", parallel={"tensor": 2}), LlamaTask(job), steps=2)
    assert found["passed"] and found["runs"][2]["name"] == "fsdp on 2, tensor 2, resumed"
    assert "needs an FSDP backend: ddp, zero3" in found["remarks"][0] and "dropout off" in found["remarks"][1]


class NoisyPositions(Llama):
    """A slice draws other noise than its positions get in the whole sequence."""

    def logits(self, models, batch):
        logits = super().logits(models, batch)
        return logits + torch.randn_like(logits)


@pytest.mark.slow
@pytest.mark.full
def test_verify_fails_a_loss_that_differs_on_slices_and_names_the_axis(tmp_path):
    job = NoisyPositions()
    found = st.verify(config_for(job, tmp_path, parallel={"context": 2}), LlamaTask(job), backends=["ddp"], steps=2)
    assert not found["passed"] and "passes without `parallel`" in found["causes"][0]


@pytest.mark.slow
@pytest.mark.parametrize(AXES, thinned([CONTEXT, TENSOR], [TENSOR]))
def test_the_finders_take_a_group_for_one_rank(tmp_path, backend, context, tensor):
    config = config_for(JOB, tmp_path, backend, parallel={"context": context, "tensor": tensor})
    assert st.find_batch_size(config, LlamaTask(JOB), nproc=2)["micro_batch_size"] == BATCH
    found = st.find_lr(config, LlamaTask(JOB), nproc=2, steps=2)
    assert found["curve"][0]["loss"] == pytest.approx(plain_loop(JOB)[1][0]["net/loss"], abs=1e-5)
