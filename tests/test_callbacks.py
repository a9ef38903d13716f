"""Users' callbacks: their order, their state, their requests, what they see of gradients, and their exceptions."""

import asyncio
import csv
import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from thinning import thinned
from torch import nn

import jobs
import scaletrain as st
import toy
from harness import JobTask, checkpoints, config_for, distance, examples_in, rows, weights
from ranks import BACKENDS, ENGINES
from test_parity import assert_parity

NEXT_ENGINE = dict(zip(ENGINES, ENGINES[1:] + ENGINES[:1], strict=True))


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def train_with(callback, job, folder, backend="ddp", **changes):
    """The result, and the callback as this rank's run has left it."""
    task = JobTask(job)
    task.callbacks = lambda: [callback]
    return st.train(config_for(job, folder, backend, **changes), task), callback


def toy_with(folder, *callbacks, **changes):
    return toy.train(folder, toy.variant(callbacks=lambda self: list(callbacks)), **changes)


def hooks(**functions):
    callback = st.Callback()
    vars(callback).update(functions)
    return callback


class Diary(st.Callback):
    def __init__(self):
        self.events = []

    def on_start(self, trainer):
        self.events.append(("start", trainer.step))

    def before_optimizer_step(self, trainer, names):
        self.events.append((*names, trainer.step))

    def after_step(self, trainer):
        self.events.append(("step", trainer.step))

    def after_evaluation(self, trainer, metrics):
        self.events.append(("evaluation", trainer.step))
        self.metrics = metrics

    def after_save(self, trainer, path):
        assert (path / "manifest.json").is_file()
        self.events.append(("save", int(path.name[5:])))

    def on_end(self, trainer):
        self.events.append(("end", trainer.step))


def test_the_hooks_run_in_the_stated_order(tmp_path):
    diary = Diary()
    schedule = {"checkpoint": {"every_steps": 2, "background": False}, "eval": {"every_steps": 2, "at_start": True}}
    result = toy_with(tmp_path, diary, steps=3, **schedule)
    assert diary.events == [
        *[("start", 0), ("evaluation", 0)],
        *[("net", 0), ("step", 1)],
        *[("net", 1), ("step", 2), ("save", 2), ("evaluation", 2)],
        *[("net", 2), ("step", 3), ("save", 3), ("evaluation", 3)],
        ("end", 3),
    ]
    assert diary.metrics == {name: result.metrics[name] for name in ("val/loss", "val/accuracy")}


def test_each_background_save_is_announced_once_and_before_it_is_pruned(ranks, tmp_path):
    changes = {"checkpoint": {"every_steps": 1, "keep": 1}}
    for _, diary in ranks(2).run(train_with, Diary(), jobs.Regression(), tmp_path, **changes):
        assert [step for event, step in diary.events if event == "save"] == [1, 2, 3, 4, 5, 6]
        assert diary.events[-2:] == [("save", 6), ("end", 6)]


def test_what_a_callback_logs_is_in_the_row_of_its_step(tmp_path):
    callback = hooks(
        after_step=lambda trainer: trainer.log(twice=2 * trainer.step),
        after_evaluation=lambda trainer, metrics: trainer.log(perplexity=math.exp(metrics["val/loss"])),
        on_end=lambda trainer: trainer.log(ended=1),
    )
    result = toy_with(tmp_path, callback, log={"every_steps": 2}, eval={"every_steps": 4})
    logged = rows(tmp_path)
    assert [(row["step"], row["twice"]) for row in logged] == [(2, 4), (4, 8), (6, 12)]
    assert [row.get("perplexity") for row in logged] == [None, *(math.exp(row["val/loss"]) for row in logged[1:])]
    assert [row.get("ended") for row in logged] == [None, None, 1]
    assert result.metrics["ended"] == 1


class Tally(st.Callback):
    def __init__(self):
        self.state = {"steps": [], "evaluations": [], "sum": torch.zeros(2)}

    def after_step(self, trainer):
        self.state["steps"].append(trainer.step)
        self.state["sum"] = self.state["sum"] + torch.tensor([trainer.step, random.random()])

    def after_evaluation(self, trainer, metrics):
        self.state["evaluations"].append(trainer.step)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("backend", ENGINES)
def test_a_callbacks_state_survives_a_resume_on_another_backend(ranks, tmp_path, backend):
    job = jobs.LanguageModel()
    _, uninterrupted = train_with(Tally(), job, tmp_path / "whole")
    ranks(2).run(train_with, Tally(), job, tmp_path / "run", backend, stop_at_step=2)
    for _, tally in ranks(2).run(train_with, Tally(), job, tmp_path / "run", NEXT_ENGINE[backend]):
        assert tally.state["steps"] == [1, 2, 3, 4, 5, 6]
        assert torch.equal(tally.state["sum"], uninterrupted.state["sum"])
    assert_parity(job, tmp_path / "run")


@pytest.mark.parametrize("checkpoint", [{}, {"every_steps": 2}, {"best": "val/loss"}], ids=["after", "before", "best"])
def test_a_resumed_callback_has_seen_each_evaluation_once(tmp_path, checkpoint):
    """Whether the checkpoint is from before or after the evaluation. The stop that followed it isn't repeated."""
    stop = hooks(after_evaluation=lambda trainer, metrics: trainer.step == 2 and trainer.stop("good enough"))
    settings = {"eval": {"every_steps": 2}, "checkpoint": checkpoint}
    first = toy_with(tmp_path, Tally(), stop, **settings)
    assert (first.step, first.interrupted) == (2, "good enough")
    tally = Tally()
    assert toy_with(tmp_path, tally, stop, **settings).step == 6
    assert tally.state["evaluations"] == [2, 4, 6]


def test_a_method_that_is_named_like_a_hook_gets_a_warning(tmp_path, capsys):
    toy_with(tmp_path, type("Misspelt", (st.Callback,), {"after_evalution": print})(), steps=1)
    said = capsys.readouterr().err
    assert "Misspelt.after_evalution is no hook" in said and "Did you mean 'after_evaluation'" in said


def test_an_evaluation_that_a_callback_failed_in_comes_again_for_that_one_alone(tmp_path):
    class Flaky(Tally):
        failing_step = 4

        def after_evaluation(self, trainer, metrics):
            assert trainer.step != self.failing_step
            super().after_evaluation(trainer, metrics)

    with pytest.raises(AssertionError):
        toy_with(tmp_path, Flaky(), Tally(), eval={"every_steps": 2})
    Flaky.failing_step = None
    for _ in range(2):  # the second time, the run has finished, with a checkpoint from before its last evaluation
        callbacks = [Flaky(), Tally()]
        toy_with(tmp_path, *callbacks, eval={"every_steps": 2})
        assert [callback.state["evaluations"] for callback in callbacks] == [[2, 4, 6]] * 2


@pytest.mark.parametrize("stops", [[None], [2, None]], ids=["new", "resumed"])
def test_early_stopping_does_not_count_a_requested_evaluation(tmp_path, stops):
    settings = {"steps": 40, "eval": {"every_steps": 2}, "early_stopping": {"metric": "val/score", "patience": 4}}
    task = toy.variant(
        evaluate=lambda self, ev: ev.log(score=min(ev.step, 1)),
        callbacks=lambda self: [hooks(on_start=lambda trainer: trainer.request_evaluation())],
    )
    for stop in stops:
        result = toy.train(tmp_path, task, stop_at_step=stop, **settings)
    assert (result.step, result.stopped_early) == (10, True)
    assert json.loads((tmp_path / "best.json").read_text())["step"] == 2


def test_what_the_last_hooks_ask_for_and_log_is_in_one_row_and_reaches_the_trackers(tmp_path):
    def evaluate_and_stop(trainer, path):
        trainer.request_evaluation()
        trainer.stop()

    callback = hooks(after_save=evaluate_and_stop, on_end=lambda trainer: trainer.log(final=7))
    log = {"every_steps": 100, "first_steps": 0, "trackers": ["csv"]}
    toy_with(tmp_path, callback, log=log, checkpoint={"every_steps": 2, "background": False})
    (row,) = rows(tmp_path)
    assert (row["step"], row["final"]) == (2, 7) and {"net/loss", "val/loss"} <= row.keys()
    (sent,) = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert (float(sent["final"]), float(sent["val/loss"])) == (7, row["val/loss"])


def test_callbacks_may_come_and_go_between_starts(tmp_path, capsys):
    class Second(Tally):
        pass

    toy_with(tmp_path, Tally(), Second(), stop_at_step=2)
    kept, new = Second(), Second()
    toy_with(tmp_path, kept, new)
    assert kept.state["steps"] == [1, 2, 3, 4, 5, 6]
    assert new.state["steps"] == [3, 4, 5, 6]
    assert "no longer has the callback Tally" in capsys.readouterr().err


class Asking(st.Callback):
    """Rank 1 alone calls the trainer's `method`, in step 3."""

    def __init__(self, method, hook="after_step"):
        self.method, self.hook = method, hook

    def before_optimizer_step(self, trainer, names):
        if (self.hook, trainer.step, rank()) == ("before_optimizer_step", 2, 1):
            getattr(trainer, self.method)()

    def after_step(self, trainer):
        if (self.hook, trainer.step, rank()) == ("after_step", 3, 1):
            getattr(trainer, self.method)()


@pytest.mark.parametrize(
    ("backend", "hook"), list(zip(ENGINES, ["after_step", "before_optimizer_step"] * 2, strict=True))
)
def test_one_ranks_stop_ends_all_with_a_checkpoint(ranks, tmp_path, backend, hook):
    job = jobs.LanguageModel()
    for result, _ in ranks(2).run(train_with, Asking("stop", hook), job, tmp_path, backend):
        assert (result.step, result.interrupted, result.checkpoint.name) == (3, "trainer.stop()", "step-00000003")
    assert_parity(job, tmp_path, steps=3)
    ranks(2).run(train_with, Asking("stop", hook), job, tmp_path, backend)
    assert_parity(job, tmp_path)


def toy_asking(folder, method):
    toy_with(folder, Asking(method), log={"every_steps": 100})


def test_one_rank_requests_a_save_or_an_evaluation(ranks, tmp_path):
    ranks(2).run(toy_asking, tmp_path / "save", "request_save")
    assert checkpoints(tmp_path / "save") == ["step-00000003", "step-00000006"]
    ranks(2).run(toy_asking, tmp_path / "evaluation", "request_evaluation")
    expected = toy.train(tmp_path / "scheduled", stop_at_step=3).metrics["val/loss"]
    assert [row["step"] for row in rows(tmp_path / "evaluation")] == [3, 6]
    assert rows(tmp_path / "evaluation")[0]["val/loss"] == pytest.approx(expected, rel=1e-5)


def test_a_save_that_an_evaluation_prompts_is_of_that_step(tmp_path):
    saver = hooks(after_evaluation=lambda trainer, metrics: trainer.request_save())
    toy_with(tmp_path, saver, eval={"every_steps": 4})
    assert checkpoints(tmp_path) == ["step-00000004", "step-00000006"]


def test_a_stop_does_not_requeue_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SCALETRAIN_OUTCOME_FILE", str(tmp_path / "outcome"))
    toy_with(tmp_path / "run", hooks(after_step=lambda trainer: trainer.stop("SIGINT")))
    assert (tmp_path / "outcome").read_text() == "stopped\n"


def plain_norms(job):
    """For each update, the optimizer and its gradient and weight norms by parameter, from plain torch."""
    found, models = [], job.build()
    optimizers = {}
    for name, model in models.items():
        arguments = {key: value for key, value in job.optimizer.items() if key != "type"}
        trained = [(key, p) for key, p in model.named_parameters() if p.requires_grad]
        optimizers[name] = torch.optim.SGD(job.groups(trained), **arguments)
    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, job.factor) for optimizer in optimizers.values()]
    examples = job.examples()
    for step in range(3):
        batch, kept = job.collate(examples[jobs.BATCH * step : jobs.BATCH * (step + 1)]), {}
        for (name,), loss in job.updates(step):
            for model in models.values():
                model.zero_grad()
            loss(models, batch, kept).backward()
            kept = {key: value.detach() for key, value in kept.items()}
            trained = {key: p for key, p in models[name].named_parameters() if p.requires_grad}
            gradients = {key: p.grad.norm().item() for key, p in trained.items() if p.grad is not None}
            found.append((name, gradients, {key: p.norm().item() for key, p in trained.items()}))
            nn.utils.clip_grad_norm_(trained.values(), job.clip or math.inf)
            optimizers[name].step()
        for schedule in schedules:
            schedule.step()
    return found


class Norms(st.Callback):
    def __init__(self):
        self.found = []

    def before_optimizer_step(self, trainer, names):
        (name,) = names
        self.found.append((name, trainer.gradient_norms(name), trainer.weight_norms(name)))


GANS = [(name, jobs.Gan(), 3) for name in ENGINES]


@pytest.mark.parametrize(
    ("backend", "job", "size"),
    [*((name, jobs.LanguageModel(), 2) for name in BACKENDS), *thinned(GANS, GANS[1::2])],
    ids=lambda value: type(value).__name__ if isinstance(value, jobs.Job) else str(value),
)
def test_gradient_and_weight_norms_are_plain_torchs(ranks, tmp_path, backend, job, size):
    expected = plain_norms(job)
    for _, norms in ranks(size).run(train_with, Norms(), job, tmp_path, backend, stop_at_step=3):
        assert [update[0] for update in norms.found] == [update[0] for update in expected]
        for ours, plain in zip(norms.found, expected, strict=True):
            assert ours[1] == pytest.approx(plain[1], rel=1e-4, abs=1e-7)
            assert ours[2] == pytest.approx(plain[2], rel=1e-5, abs=1e-7)
    assert_parity(job, tmp_path, steps=3)


@pytest.mark.parametrize("backend", ENGINES)
def test_the_norms_are_free_of_the_loss_scale(ranks, tmp_path, backend):
    job, changes = jobs.LanguageModel(), {"precision": "fp16", "loss_scale": {"initial": 128}, "stop_at_step": 1}
    (_, norms), _ = ranks(2).run(train_with, Norms(), job, tmp_path, backend, **changes)
    assert norms.found[0][1] == pytest.approx(plain_norms(job)[0][1], rel=2e-2)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["ddp", "zero3"]))
def test_log_norms_is_named_in_the_config(ranks, tmp_path, backend):
    job = jobs.LanguageModel()
    callbacks = [{"type": "scaletrain:LogNorms", "every_steps": 2}]
    ranks(2).run(st.train, config_for(job, tmp_path, backend, callbacks=callbacks, stop_at_step=3), JobTask(job))
    _, gradients, weight_norms = plain_norms(job)[1]
    expected = {f"grad_norm/net/{key}": norm for key, norm in gradients.items()}
    expected |= {f"weight_norm/net/{key}": norm for key, norm in weight_norms.items()}
    logged = [{name: value for name, value in row.items() if "_norm/" in name} for row in rows(tmp_path)]
    assert logged == [{}, pytest.approx(expected, rel=1e-4, abs=1e-7), {}]
    assert "weight_norm/" not in ranks(2).output


class ClipsByHand(st.Callback):
    """Does what the job's `clip` would, in the way of a plain loop. It also draws noise, which must change nothing."""

    def before_optimizer_step(self, trainer, names):
        torch.rand(3)
        nn.utils.clip_grad_norm_(trainer.models["net"].parameters(), jobs.LanguageModel.clip)


@pytest.mark.parametrize("backend", thinned(BACKENDS, [*ENGINES, "ddp-zero1", "zero2-offload"]))
def test_a_callback_reads_and_changes_whole_gradients(ranks, tmp_path, backend):
    ranks(2).run(train_with, ClipsByHand(), jobs.LanguageModel(clip=None), tmp_path, backend)
    expected, history, _ = jobs.plain_loop(jobs.LanguageModel())
    assert distance(weights(tmp_path), expected) < 1e-5
    clipped = [min(row["net/grad_norm"], jobs.LanguageModel.clip) for row in history]
    assert [row["net/grad_norm"] for row in rows(tmp_path)] == pytest.approx(clipped, rel=1e-4)


class Clamps(st.Callback):
    def after_step(self, trainer):
        for parameter in trainer.models["net"].parameters():
            parameter.data.clamp_(-jobs.Clipped.bound, jobs.Clipped.bound)


@pytest.mark.parametrize("backend", ENGINES)
def test_a_callback_changes_the_weights_between_steps(ranks, tmp_path, backend):
    ranks(2).run(train_with, Clamps(), jobs.Clipped(bound=None), tmp_path, backend)
    assert_parity(jobs.Clipped(), tmp_path)


class Decays(st.Callback):
    """Weight decay by hand: it reads the weights in the middle of an update."""

    def before_optimizer_step(self, trainer, names):
        for name, parameter in trainer.models["net"].named_parameters():
            if parameter.grad is not None and not name.endswith("bias"):
                parameter.grad = parameter.grad + jobs.SGD["weight_decay"] * parameter.detach()


@pytest.mark.parametrize("backend", ENGINES)
def test_a_callback_sees_whole_weights_before_the_optimizer_step(ranks, tmp_path, backend):
    undecayed = jobs.LanguageModel(clip=None, optimizer=jobs.SGD | {"weight_decay": 0})
    ranks(2).run(train_with, Decays(), undecayed, tmp_path, backend)
    assert distance(weights(tmp_path), jobs.plain_loop(jobs.LanguageModel(clip=None))[0]) < 1e-5


class Halves(st.Callback):
    def before_optimizer_step(self, trainer, names):
        before = trainer.weight_norms("net")
        for parameter in trainer.models["net"].parameters():
            parameter.data.mul_(0.5)
        self.ratios = [norm / before[name] for name, norm in trainer.weight_norms("net").items()]


def halved(folder, backend):
    callback = Halves()
    toy_with(folder, callback, backend=backend, steps=1)
    return callback.ratios


@pytest.mark.parametrize("backend", ["fsdp", "zero2"])
def test_the_weight_norms_follow_a_write_in_the_same_hook(ranks, tmp_path, backend):
    assert ranks(2).run(halved, tmp_path, backend) == [pytest.approx([0.5] * 4)] * 2


def with_backward_in_the_hook(folder, backend):
    """A graph of the callback's own is no reason to refuse."""

    def add_a_term(trainer, names):
        probe = nn.Linear(2, 1)
        probe(torch.ones(2)).sum().backward()
        assert probe.weight.grad.tolist() == [[1, 1]]
        trainer.models["net"](torch.ones(2, 4)).sum().backward()

    toy_with(folder, hooks(before_optimizer_step=add_a_term), backend=backend)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["ddp", "fsdp"]))
def test_a_backward_into_complete_gradients_is_refused(ranks, tmp_path, backend):
    for outcome in ranks(2).attempt(with_backward_in_the_hook, tmp_path, backend):
        assert "calls backward() through net/" in str(outcome.error)
    assert "Step 1 goes ahead without the rest" in ranks(2).output


class Fails(st.Callback):
    def __init__(self, hook, step, on_rank):
        def fail(trainer, *arguments):
            if (trainer.step, rank()) == (step, on_rank):
                raise ValueError("the callback's own fault")

        setattr(self, hook, fail)


def failing(hook, step, job, folder, backend, **changes):
    train_with(Fails(hook, step, on_rank=1), job, folder, backend, **changes)


@pytest.mark.parametrize(
    ("backend", "hook", "step"),
    [
        ("ddp", "after_step", 3),
        ("fsdp", "before_optimizer_step", 2),
        ("zero2", "after_save", 3),
        ("zero3", "after_step", 3),
    ],
)
def test_an_exception_on_one_rank_is_reported_and_loses_no_step(ranks, tmp_path, backend, hook, step):
    job, saves = jobs.Gan(), {"checkpoint": {"milestones": [3] if hook == "after_save" else [], "background": False}}
    outcomes = ranks(2).attempt(failing, hook, step, job, tmp_path, backend, **saves)
    for outcome in outcomes:
        assert isinstance(outcome.error, ValueError) and isinstance(outcome.error, st.ScaletrainError)
        assert "rank 1" in str(outcome.error) and "the callback's own fault" in str(outcome.error)
    assert len(outcomes) == 2
    assert "The 3 finished step(s) are saved" in ranks(2).output
    assert any(
        "in fail\n" in path.read_text()
        for path in tmp_path.rglob("*")
        if "fail" in str(path.relative_to(tmp_path)) and path.is_file()
    )
    assert checkpoints(tmp_path) == ["step-00000003"]
    ranks(2).run(train_with, st.Callback(), job, tmp_path, backend)
    assert_parity(job, tmp_path)


@pytest.mark.parametrize(
    ("hook", "step", "saved"),
    [
        ("on_start", 0, 0),
        ("before_optimizer_step", 2, 3),
        ("after_step", 2, 2),
        ("after_evaluation", 4, 4),
        ("on_end", 6, 6),
    ],
)
def test_alone_the_exception_itself_reaches_the_caller(tmp_path, hook, step, saved):
    with pytest.raises(ValueError, match="own fault") as caught:
        toy_with(tmp_path / "run", Fails(hook, step, on_rank=0), eval={"every_steps": 4})
    assert type(caught.value) is ValueError
    assert checkpoints(tmp_path / "run") == [f"step-{saved:08d}"]
    toy.train(tmp_path / "run", eval={"every_steps": 4})
    toy.train(tmp_path / "whole", eval={"every_steps": 4})
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "whole")) == 0
    assert rows(tmp_path / "run") == rows(tmp_path / "whole")


class NormsOnOneRank(st.Callback):
    def before_optimizer_step(self, trainer, names):
        if trainer.is_main:
            trainer.gradient_norms("net")


def test_sharded_norms_on_one_rank_alone_are_refused(ranks, tmp_path):
    for outcome in ranks(2).attempt(train_with, NormsOnOneRank(), jobs.Regression(), tmp_path, "fsdp"):
        assert "rank 0 asks for the norms of net" in str(outcome.error)
        assert "on all ranks or on none" in str(outcome.error)


class ChangesOnOneRank(st.Callback):
    """Every rank reads the tensor, so only the change itself differs."""

    def __init__(self, hook, raises=False):
        def change(trainer, *arguments):
            weight = next(trainer.models["net"].parameters())
            tensor = weight.grad if hook == "before_optimizer_step" else weight.data
            if trainer.step == 4 and trainer.is_main:
                tensor.mul_(0.5)
            elif trainer.step == 4 and raises:
                raise ValueError("the callback's own fault")

        setattr(self, hook, change)


def changing_on_one_rank(hook, folder, backend, **options):
    train_with(ChangesOnOneRank(hook, **options), jobs.Regression(), folder, backend)


@pytest.mark.parametrize(
    ("backend", "hook", "message"),
    [
        ("ddp", "before_optimizer_step", "rank 0 may have changed the gradients of net"),
        ("fsdp", "before_optimizer_step", "gives the gradients of net different values on different ranks"),
        ("zero2", "after_step", "rank 0 changes net/0.weight"),
    ],
)
def test_a_change_on_one_rank_alone_is_refused(ranks, tmp_path, backend, hook, message):
    outcomes = ranks(2).attempt(changing_on_one_rank, hook, tmp_path, backend)
    assert any(message in str(outcome.error) for outcome in outcomes)


def test_an_exception_that_sets_the_ranks_apart_is_shown_too(ranks, tmp_path):
    outcomes = ranks(2).attempt(changing_on_one_rank, "before_optimizer_step", tmp_path, "ddp", raises=True)
    assert all("different paths" in str(outcome.error) for outcome in outcomes)
    assert "the callback's own fault" in outcomes[1].output


class ReadsOnOneRank(st.Callback):
    def __init__(self):
        self.finite = []

    def before_optimizer_step(self, trainer, names):
        if trainer.is_main:
            self.finite.append(all(p.grad.isfinite().all() for p in trainer.models["first"].parameters()))


def test_one_rank_of_ddp_may_read_gradients_that_are_not_finite(ranks, tmp_path):
    (_, callback), _ = ranks(2).run(train_with, ReadsOnOneRank(), jobs.Poisoned(), tmp_path)
    assert callback.finite == [True, False, True, True, True, False]
    assert_parity(jobs.Poisoned(), tmp_path)


class Needy(st.Callback):
    def __init__(self, size, label="a"):
        self.size, self.label = size, label

    def on_end(self, trainer):
        trainer.log(**{self.label: self.size})


@pytest.mark.parametrize(
    ("listed", "named", "message"),
    [
        ([Diary], [], r"lists the class Diary. List an instance: Diary\(\)"),
        ([print], [], "not an st.Callback"),
        (Diary(), [], "should return a list of st.Callback, not a Diary"),
        ([hooks(on_end=lambda: None)], [], r"should be defined as on_end\(self, trainer\)"),
        ([hooks(before_optimizer_step=lambda trainer: None)], [], r"\(self, trainer, names\)"),
        ([hooks(after_step=asyncio.sleep)], [], "would never run"),
        ([hooks(state_dict=lambda: {})], [], "a resume needs load_state_dict"),
        ([hooks(load_state_dict=id)], [], "nothing would be saved"),
        ([], ["scaletrain:LogNorm"], "Did you mean 'LogNorms'"),
        ([], ["toy:Toy"], "toy:Toy is not a subclass of st.Callback"),
        ([], ["test_callbacks:Neddy"], "Did you mean 'Needy'"),
        ([], ["test_callbacks:Needy"], "Needy requires the argument 'size'"),
        ([], [{"type": "test_callbacks:Needy", "size": 1, "lable": "b"}], "no argument 'lable'. Did you mean 'label'"),
        ([], [{"type": "scaletrain:LogNorms", "every_steps": 0}], "a whole number from 1 up"),
    ],
)
def test_a_mistake_in_the_list_is_named_and_leaves_no_folder(tmp_path, listed, named, message):
    with pytest.raises(st.UsageError, match=message):
        toy.train(tmp_path / "run", toy.variant(callbacks=lambda self: listed), callbacks=named)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"after_step": lambda trainer: trainer.gradient_norms("net")}, "Call gradient_norms in before_optimizer_step"),
        ({"before_optimizer_step": lambda trainer, _: trainer.gradient_norms("nte")}, "Did you mean 'net'"),
        ({"before_optimizer_step": lambda trainer, _: trainer.models["net"].zero_grad()}, "can only change its values"),
        ({"on_end": lambda trainer: trainer.request_save()}, "comes too late"),
        ({"after_step": lambda trainer: trainer.log(all=torch.ones(2))}, r"trainer.log\(all=...\) takes one number"),
        (
            {"state_dict": lambda: {"file": Path()}, "load_state_dict": id},
            r"callback's state_dict\(\).*\['file'\] is a PosixPath",
        ),
    ],
)
def test_a_misuse_is_named(tmp_path, functions, message):
    with pytest.raises(st.UsageError, match=message):
        toy_with(tmp_path, hooks(**functions))


def test_a_callbacks_file_is_found_beside_the_config_and_from_the_runs_folder(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    (project / "watch.py").write_text("from test_callbacks import Needy\n")
    callbacks = ["scaletrain:LogNorms", {"type": "watch.py:Needy", "size": 7}]
    (project / "run.json").write_text(json.dumps(toy.config(project / "run", callbacks=callbacks)))
    monkeypatch.chdir(tmp_path)
    assert st.train([project / "run.json", {"stop_at_step": 2}]).metrics["a"] == 7
    monkeypatch.chdir(project)
    st.train(["run.json", {"output_dir": "run", "stop_at_step": 4}])
    monkeypatch.chdir(tmp_path)
    assert st.train([project / "run", {"stop_at_step": 6}]).metrics["a"] == 7


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples_in("docs/callbacks.md", "python"), names := {"__name__": "manual"})
    stopped, own = names["result"], names["trainer"].result
    assert stopped.interrupted == "the target" and stopped.metrics["val/loss"] < 0.05
    assert stopped.metrics["largest_gradient"] > 0
    assert own.interrupted == "break" and own.metrics["net/loss"] < 0.01
