"""Losses with several terms, each a mean over its own count, and what a loss knows of fillers."""

import math

import pytest
import torch
import torch.distributed as dist
from loss_jobs import Detector, NormalisedDetector, SeparateBoxes, plain_loop
from loss_tasks import Terms, assert_near, assert_parity, train
from thinning import thinned

import scaletrain as st
from harness import config_for, distance, examples_in, initial, rows, weights
from ranks import BACKENDS, ENGINES

JOB = Detector()
EVERYWHERE = [(size, backend) for size in (1, 2, 3) for backend in BACKENDS]


@pytest.mark.parametrize(("size", "backend"), thinned(EVERYWHERE, [(3, "fsdp"), (2, "zero3")]))
def test_a_term_without_a_count_adds_nothing_though_it_is_nan(ranks, tmp_path, size, backend):
    ranks(size).run(train, Terms(JOB), tmp_path, backend)
    assert_parity(JOB, tmp_path)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["ddp"]))
def test_a_term_may_be_missing_where_its_count_is_zero(ranks, tmp_path, backend):
    job = Detector(style="missing")
    ranks(2).run(train, Terms(job, model={"branching": backend != "ddp"}), tmp_path, backend)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["fsdp"]))
def test_an_optimizer_whose_only_term_counts_nothing_is_left_alone(ranks, tmp_path, backend):
    ranks(2).run(train, Terms(SeparateBoxes()), tmp_path, backend)
    assert_parity(SeparateBoxes(), tmp_path)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["ddp"]))
def test_with_synchronised_batch_norm(ranks, tmp_path, backend):
    job = NormalisedDetector()
    ranks(2).run(train, Terms(job), tmp_path, backend, micro_batch_size=4, sync_batchnorm=True)
    assert_parity(job, tmp_path)


@pytest.mark.full
def test_it_resumes_on_other_backends(ranks, tmp_path):
    for size, backend, stop in [(2, "zero2", 1), (3, "fsdp", 4), (1, "ddp", 6)]:
        ranks(size).run(train, Terms(JOB), tmp_path, backend, stop_at_step=stop)
    assert_parity(JOB, tmp_path)


SETTINGS = {"checkpointing": {"activation_checkpointing": True}, "compile": {"compile": True}}


@pytest.mark.parametrize(
    ("setting", "backend"), thinned([(s, b) for s in SETTINGS for b in ENGINES], [("checkpointing", "fsdp")])
)
def test_with_other_settings(ranks, tmp_path, setting, backend):
    ranks(2).run(torch.compiler.reset)
    ranks(2).run(train, Terms(JOB), tmp_path, backend, **SETTINGS[setting])
    assert_parity(JOB, tmp_path)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["zero2"]))
def test_in_fp16(ranks, tmp_path, backend):
    ranks(2).run(train, Terms(JOB), tmp_path, backend, precision="fp16", loss_scale={"initial": 256})
    assert_near(JOB, tmp_path, share=0.05)
    assert {row["net/loss_scale"] for row in rows(tmp_path)} == {256}


def test_evaluation_gives_each_terms_mean_over_the_set(ranks, tmp_path):
    ranks(3).run(train, Terms(JOB, sets=("train", "val")), tmp_path, "fsdp")
    terms = JOB.terms(plain_loop(JOB)[2], JOB.collate(JOB.examples()))
    expected = {f"val/{name}": value.item() for name, value in (terms | {"loss": sum(terms.values())}).items()}
    assert {name: rows(tmp_path)[-1][name] for name in expected} == pytest.approx(expected, rel=1e-4)


def own_loop(folder):
    task = Terms(JOB)
    with st.Trainer(config_for(JOB, folder), task) as trainer:
        return [step.update("net", task.loss).loss for step in trainer.steps()]


def test_an_updates_loss_is_the_sum_of_the_terms_means(ranks, tmp_path):
    expected = [row["net/loss"] for row in plain_loop(JOB)[1]]
    for losses in ranks(2).run(own_loop, tmp_path):
        assert losses == pytest.approx(expected, rel=1e-4)


class TwoOverTokens(Detector):
    def count(self, batch):
        return batch["tokens"].sum()

    def loss(self, models, batch):
        errors = (models["net"]["body"](batch["z"]) - batch["x"])[batch["tokens"]]
        return {"l1": errors.abs().mean(), "l2": errors.square().mean()}


def test_one_number_counts_for_every_term(tmp_path):
    train(Terms(TwoOverTokens()), tmp_path)
    assert_parity(TwoOverTokens(), tmp_path)


class OnlyBoxes(Detector):
    def count(self, batch):
        return {"boxes": batch["boxes"].sum()}

    def loss(self, models, batch):
        return {"boxes": super().loss(models, batch)["boxes"]}


@pytest.mark.parametrize("backend", thinned(BACKENDS, ["zero3"]))
def test_an_update_in_which_no_term_counts_is_skipped(ranks, tmp_path, backend):
    job = OnlyBoxes()
    ranks(2).run(train, Terms(job), tmp_path, backend, steps=3)
    expected, _, _ = plain_loop(job, [range(7), range(14, 21)])
    assert distance(weights(tmp_path), expected) < 1e-5 < distance(initial(job), expected)
    assert "step 2: the batch's count is zero" in ranks(2).output


def test_a_set_in_which_no_term_counts_has_no_mean(tmp_path):
    class Evaluated(Terms):
        def evaluate(self, ev):
            self.mean = ev.mean("val", self.loss)

    task = Evaluated(OnlyBoxes(), sets=("train", "val"))
    train(task, tmp_path, steps=1, eval={"max_examples": 4})
    assert math.isnan(task.mean)


def test_a_term_keeps_its_name_when_the_same_is_logged(tmp_path):
    class Logging(Terms):
        def loss(self, batch, ctx):
            ctx.log(tokens=7)
            return super().loss(batch, ctx)

    metrics = train(Logging(JOB), tmp_path, steps=1).metrics
    expected = plain_loop(JOB)[1][0]["net/tokens"]
    assert (metrics["net/tokens"], metrics["net/tokens_logged"]) == pytest.approx((expected, 7))


class Given(Terms):
    def __init__(self, count, change=dict):
        super().__init__(JOB)
        self.count, self.change = count, change

    def loss(self, batch, ctx):
        return self.change(super().loss(batch, ctx))


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (Given(lambda batch: {"token": 3}), "a count of 3 for the term 'token', but .* Did you mean 'tokens'"),
        (Given(JOB.count, lambda terms: terms["all"]), r"\['boxes', 'tokens'\], but the loss is a single tensor"),
        (Given(lambda batch: {"tokens": -1}), "a count from 0 up for the term 'tokens'"),
        (Given(lambda batch: {"tokens": batch["tokens"]}), "one number for the term 'tokens'"),
        (Given(JOB.count, lambda terms: terms | {"logits": torch.ones(2)}), "scalar tensor for the term 'logits'"),
        (Given(JOB.count, lambda terms: dict(enumerate(terms.values()))), "name its terms with strings"),
    ],
)
def test_mistakes_are_named(tmp_path, task, words):
    with pytest.raises(st.UsageError, match=words):
        train(task, tmp_path)


def test_evaluation_names_a_count_without_its_term(tmp_path):
    class Evaluated(Terms):
        def evaluate(self, ev):
            ev.mean("val", self.loss, lambda batch: {"masks": 1})

    with pytest.raises(st.UsageError, match="for the term 'masks', but the loss has no such term"):
        train(Evaluated(JOB, sets=("train", "val")), tmp_path, steps=1)


def dict_where_there_are_boxes(batch):
    if batch["boxes"].any():
        return JOB.count(batch)
    return None


def test_counts_of_two_kinds_stop_every_rank(ranks, tmp_path):
    outcomes = ranks(2).attempt(train, Given(dict_where_there_are_boxes), tmp_path, micro_batch_size=4)
    assert ["a dict for some micro-batches" in str(outcome.error) for outcome in outcomes] == [True, True]


class CountingByHand(Terms):
    """Counts the real examples with a collective of its own."""

    def loss(self, batch, ctx):
        examples = torch.tensor(len(batch["x"]) * (not ctx.filler), device=ctx.device)
        dist.all_reduce(examples)
        key = ctx.step if torch.is_grad_enabled() else "evaluation"
        self.seen[key] = self.seen.get(key, 0) + examples.item()
        return super().loss(batch, ctx)


def count_by_hand(folder):
    task = CountingByHand(JOB, sets=("train", "val"))
    task.seen = {}
    train(task, folder, steps=4, eval={"batch_size": 5})
    return task.seen


def test_a_loss_knows_a_filler(ranks, tmp_path):
    assert ranks(3).run(count_by_hand, tmp_path) == [{0: 7, 1: 7, 2: 7, 3: 2, "evaluation": 23}] * 3


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples_in("docs/losses.md", "python"), {})
    logged = {"detect": "val/boxes", "clip": "val/loss", "reinforce": "infer/reward"}
    for run, name in logged.items():
        assert rows(tmp_path / "runs" / run)[-1][name] > 0
