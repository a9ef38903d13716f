"""`st.Trainer`: a loop of the user's own, and what `step.update` returns."""

import math
import signal
from functools import partial
from itertools import count, islice

import pytest
import torch
from test_callbacks import NEXT_ENGINE, Diary, rank
from thinning import thinned

import jobs
import scaletrain as st
import toy
from harness import JobTask, checkpoints, config_for, distance, rows, train_job, weights
from ranks import BACKENDS, ENGINES
from test_parity import assert_parity


class WithoutStep(JobTask):
    train_step = st.Task.train_step


def make_updates(job, step):
    apply = JobTask(job).apply
    return [step.update(names, partial(apply, loss), count=job.count) for names, loss in job.updates(step.index)]


def own_loop(job, folder, backend="ddp", before=None, after=None, breaking=(0, 1), **changes):
    """The ranks `breaking` leave `before` or `after` the updates of the step with that index."""
    with st.Trainer(config_for(job, folder, backend, **changes), WithoutStep(job)) as trainer:
        for step in trainer.steps():
            if step.index == before and rank() in breaking:
                step.log(dropped=1)
                break
            make_updates(job, step)
            if step.index == after and rank() in breaking:
                break
    return trainer.result


@pytest.mark.parametrize("backend", ENGINES)
@pytest.mark.parametrize(("job", "leave", "step"), [(jobs.LanguageModel(), "before", 2), (jobs.Gan(), "after", 3)])
def test_a_loop_that_breaks_goes_on_under_another_backend(ranks, tmp_path, backend, job, leave, step):
    for result in ranks(2).run(own_loop, job, tmp_path, backend, **{leave: 2}):
        assert (result.step, result.interrupted, result.checkpoint.name) == (step, "break", f"step-{step:08d}")
    assert_parity(job, tmp_path, steps=step)
    for result in ranks(3).run(own_loop, job, tmp_path, NEXT_ENGINE[backend]):
        assert (result.step, result.interrupted, result.steps_trained) == (6, None, 6 - step)
    assert_parity(job, tmp_path)


def test_it_is_st_train_bit_for_bit_with_noise_too(tmp_path):
    job = jobs.LanguageModel(dropout=0.2)
    train_job(job, tmp_path / "train", noisy=True, ema=0.5)
    for last in (1, None):
        with st.Trainer(config_for(job, tmp_path / "own", ema=0.5), JobTask(job, noisy=True)) as trainer:
            for step in trainer.steps():
                trainer.task.train_step(step)
                if step.index == last:
                    break
    assert distance(weights(tmp_path / "own"), weights(tmp_path / "train")) == 0
    assert rows(tmp_path / "own") == rows(tmp_path / "train")
    models = [job.build()["net"], job.build()["net"]]
    for model, name in zip(models, ("own", "train"), strict=True):
        st.load_weights(model, tmp_path / name, ema=True)
    assert distance(models[0].state_dict(), models[1].state_dict()) == 0


def test_one_ranks_break_after_the_updates_ends_all(ranks, tmp_path):
    job = jobs.Regression()
    assert [result.step for result in ranks(2).run(own_loop, job, tmp_path, "fsdp", after=2, breaking=[1])] == [3, 3]
    assert_parity(job, tmp_path, steps=3)


def test_one_ranks_break_before_the_updates_is_named(ranks, tmp_path):
    for outcome in ranks(2).attempt(own_loop, jobs.Regression(), tmp_path, before=0, breaking=[1]):
        assert "rank 0 updates net, while rank 1 leaves its loop" in str(outcome.error)


def test_a_second_loop_goes_on_where_the_first_has_left(tmp_path):
    job, seen = jobs.Regression(), []
    with st.Trainer(config_for(job, tmp_path), WithoutStep(job)) as trainer:
        for step in islice(trainer.steps(), 2):
            make_updates(job, step)
        assert trainer.step == 2
        assert next(trainer.steps()).index == trainer.step == 2
        for step in trainer.steps():
            seen.append((step.index, trainer.step))
            make_updates(job, step)
        assert list(trainer.steps()) == []
    assert seen == [(2, 2), (3, 3), (4, 4), (5, 5)]
    assert trainer.step == 6
    assert_parity(job, tmp_path)


def test_logging_saving_evaluation_and_callbacks_happen_between_the_iterations(tmp_path):
    diary = Diary()
    task = toy.variant(callbacks=lambda self: [diary])()
    config = toy.config(tmp_path, eval={"every_steps": 2}, checkpoint={"every_steps": 2, "background": False})
    with st.Trainer(config, task) as trainer:
        for step in trainer.steps():
            if step.index == 2:
                assert diary.events[-3:] == [("step", 2), ("save", 2), ("evaluation", 2)]
                assert "val/loss" in rows(tmp_path)[-1]
                trainer.stop("enough")
            trainer.log(index=step.index)
            step.update("net", task.loss)
        trainer.log(afterwards=5)
    assert diary.events[-3:] == [("step", 3), ("save", 3), ("end", 3)]
    assert [row["index"] for row in rows(tmp_path)] == [0, 1, 2]
    assert rows(tmp_path)[-1]["afterwards"] == trainer.result.metrics["afterwards"] == 5
    assert trainer.result.interrupted == "enough"


def figures_on_rank_0(job, folder, backend):
    """Also the weights, as the block finds them after its loop."""
    figures = []
    with st.Trainer(config_for(job, folder, backend), WithoutStep(job)) as trainer:
        for step in trainer.steps():
            (update,) = make_updates(job, step)
            if trainer.is_main:
                figures.append((update.loss, update.grad_norm, update.stepped))
        final = {f"net/{key}": value.clone() for key, value in trainer.models["net"].state_dict().items()}
    return figures, {key: value.tolist() for key, value in final.items()}


def assert_figures(figures, job):
    history = jobs.plain_loop(job)[1]
    assert [figure[0] for figure in figures] == pytest.approx([row["net/loss"] for row in history], rel=1e-5)
    assert [figure[1] for figure in figures] == pytest.approx([row["net/grad_norm"] for row in history], rel=1e-4)
    assert [figure[2] for figure in figures] == [True] * 6


@pytest.mark.parametrize("backend", ENGINES)
def test_an_update_tells_one_rank_its_global_loss_and_norm(ranks, tmp_path, backend):
    job = jobs.LanguageModel()
    (figures, final), _ = ranks(2).run(figures_on_rank_0, job, tmp_path, backend)
    assert_figures(figures, job)
    assert distance({key: torch.tensor(value) for key, value in final.items()}, jobs.plain_loop(job)[0]) < 1e-5


class Reading(JobTask):
    readers = (0, 1)

    def train_step(self, step):
        (update,) = make_updates(self.job, step)
        if rank() in self.readers:
            self.figures.append((update.loss, update.grad_norm, update.stepped))


def figures_in_train_step(job, folder, readers):
    task = Reading(job)
    task.figures, task.readers = [], readers
    st.train(config_for(job, folder, "zero2"), task)
    return task.figures


def test_in_train_step_every_rank_reads_the_loss_or_none(ranks, tmp_path):
    job = jobs.LanguageModel()
    for figures in ranks(2).run(figures_in_train_step, job, tmp_path / "all", (0, 1)):
        assert_figures(figures, job)
    for outcome in ranks(2).attempt(figures_in_train_step, job, tmp_path / "one", (0,)):
        assert "rank 0 reads update.loss" in str(outcome.error)


def test_a_skipped_update_says_so(tmp_path):
    task = toy.Toy()
    with st.Trainer(toy.config(tmp_path, steps=1), task) as trainer:
        for step in trainer.steps():
            empty = step.update("net", task.loss, count=lambda batch: 0)
            infinite = step.update("net", lambda batch, ctx: math.inf * task.loss(batch, ctx))
    assert (empty.stepped, empty.grad_norm, math.isnan(empty.loss)) == (False, 0, True)
    assert (infinite.stepped, math.isfinite(infinite.grad_norm), infinite.loss) == (False, False, math.inf)


class ReadsItsLoss(toy.Toy):
    def train_step(self, step):
        update = step.update("net", self.loss)
        step.log(size=update.loss + update.grad_norm + update.stepped)


def test_the_tools_take_a_task_that_reads_its_update(tmp_path):
    config = toy.config(tmp_path)
    assert st.plan(config, ReadsItsLoss) == st.plan(config, toy.Toy)
    assert st.verify(config, ReadsItsLoss, backends=["ddp"], nproc=1, steps=2)["passed"]


@pytest.mark.parametrize("kind", [ValueError, StopIteration])
def test_an_exception_in_the_loop_saves_no_half_step(tmp_path, kind):
    job = jobs.Gan()
    config = config_for(job, tmp_path, checkpoint={"every_steps": 2})
    with pytest.raises(kind, match="mine"), st.Trainer(config, WithoutStep(job)) as trainer:
        for step in trainer.steps():
            make_updates(job, step)
            if step.index == 3:
                raise kind("mine")
    assert checkpoints(tmp_path) == ["step-00000002"]
    with pytest.raises(st.UsageError, match="has not ended, or it has failed"):
        print(trainer.result)
    own_loop(job, tmp_path)
    assert_parity(job, tmp_path)


def retrying(job, folder, backend, where):
    """In two steps, the first try fails in the middle of its second or its last micro-batch."""
    task = WithoutStep(job)

    def fail(*arguments):
        raise RuntimeError("out of memory")

    def midway(module, inputs, output):
        if where == "forward":
            fail()
        output.register_hook(fail)

    def failing(calls, failing_call, batch, ctx):
        if next(calls) != failing_call:
            return task.apply(job.loss, batch, ctx)
        first_block = next(layer for layer in ctx.models["net"].modules() if isinstance(layer, jobs.Block))
        with first_block.register_forward_hook(midway):
            return task.apply(job.loss, batch, ctx)

    with st.Trainer(config_for(job, folder, backend, micro_batch_size=1), task) as trainer:
        for step in trainer.steps():
            if step.index in (0, 2):
                with pytest.raises(RuntimeError, match="out of memory"):
                    step.update("net", partial(failing, count(1), 2 + step.index), count=job.count)
            make_updates(job, step)


@pytest.mark.parametrize("backend", thinned(BACKENDS, ENGINES))
def test_a_failed_update_leaves_nothing_in_the_next(ranks, tmp_path, backend):
    job = jobs.LanguageModel()
    ranks(2).run(retrying, job, tmp_path, backend, "forward")
    assert_parity(job, tmp_path)


def test_one_process_goes_on_after_a_failed_backward(tmp_path):
    retrying(jobs.LanguageModel(), tmp_path, "ddp", "backward")
    assert_parity(jobs.LanguageModel(), tmp_path)


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp"]))
def test_several_ranks_refuse_to_go_on_after_a_failed_backward(ranks, tmp_path, backend):
    for outcome in ranks(2).attempt(retrying, jobs.LanguageModel(), tmp_path, backend, "backward"):
        assert "has raised in its backward" in str(outcome.error)


def test_eval_mode_after_a_break_is_not_saved(tmp_path):
    modes = []
    for last in (2, None):
        with st.Trainer(toy.config(tmp_path)) as trainer:
            net = trainer.models["net"]
            for step in trainer.steps():
                if step.index == 1:
                    net[2].eval()
                modes.append((net[0].training, net[2].training))
                step.update("net", trainer.task.loss)
                if step.index == last:
                    break
            net.eval()
        assert not net.training
    assert modes == [(True, True)] + [(True, False)] * 5


def test_ctrl_c_after_the_loop_acts_at_once(tmp_path):
    with pytest.raises(KeyboardInterrupt), st.Trainer(toy.config(tmp_path, steps=1)) as trainer:
        for step in trainer.steps():
            step.update("net", trainer.task.loss)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the block went on")
    assert checkpoints(tmp_path) == ["step-00000001"]


def test_a_break_after_a_failed_update_saves_nothing(tmp_path):
    with pytest.raises(st.ScaletrainError, match="can't be saved"), st.Trainer(toy.config(tmp_path)) as trainer:
        for step in trainer.steps():
            try:
                step.update("net", lambda batch, ctx: 1 / 0)
            except ZeroDivisionError:
                break
    assert not list(tmp_path.glob("checkpoints/step-*"))


def test_misuses_are_named(tmp_path):
    with pytest.raises(st.UsageError, match=r"needs st\.train"):
        st.Trainer(toy.config(tmp_path, backend="auto"))
    trainer = st.Trainer(toy.config(tmp_path))
    with pytest.raises(st.UsageError, match="works only inside the block"):
        next(trainer.steps())
    with trainer:
        for step in trainer.steps():
            step.update("net", trainer.task.loss)
        with pytest.raises(st.UsageError, match="after its step had ended"):
            step.update("net", trainer.task.loss)
        with pytest.raises(st.UsageError, match="comes too late"):
            trainer.request_evaluation()
    with pytest.raises(st.UsageError, match="runs once"), trainer:
        pass
    assert trainer.result.step == 6
