"""Activation offload changes no gradient, and on the stand-in device the activations do leave."""

import weakref
from contextlib import contextmanager
from unittest.mock import patch

import loss_tasks
import pytest
import torch
from branching_jobs import Routes
from loss_jobs import Contrastive
from thinning import matrix, thinned
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import jobs
import scaletrain as st
from harness import JobTask, config_for, distance, train_job, weights
from ranks import BACKENDS, ENGINES
from scaletrain.cli.commands.plan import _describe
from scaletrain.models.activation_offload import ActivationOffload
from scaletrain.models.blocks import checkpoint_in_place
from standin import on_device, stand_in
from test_parity import assert_parity, compiled_graphs

CPU = torch.device("cpu")
JOBS = {"language": jobs.LanguageModel(), "gan": jobs.Gan(), "penalty": jobs.PenaltyGan(), "branching": Routes()}


@contextmanager
def copies():
    """Yields the size of each copy to the host."""
    sizes = []
    count = ActivationOffload._count

    def counting(self, size):
        if size > 0:
            sizes.append(size)
        count(self, size)

    with patch.object(ActivationOffload, "_count", counting):
        yield sizes


def offloading(train, *args, **changes):
    with copies() as sizes:
        train(*args, activation_offload=True, **changes)
    return sizes


@pytest.mark.parametrize(
    ("backend", "job", "recompute", "size"),
    matrix(BACKENDS, list(JOBS), [False, True, 2], [2], also=[("zero3", "penalty", False, 2)]),
)
def test_same_weights(ranks, tmp_path, size, backend, job, recompute):
    group = ranks(size)
    sizes = group.run(offloading, train_job, JOBS[job], tmp_path, backend, activation_checkpointing=recompute)
    assert_parity(JOBS[job], tmp_path)
    assert all(sizes) and "activation offload" in group.output


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp"]))
def test_with_a_loss_over_the_whole_batch(ranks, tmp_path, backend):
    assert all(ranks(2).run(offloading, loss_tasks.train, loss_tasks.WholeBatch(Contrastive()), tmp_path, backend))
    loss_tasks.assert_parity(Contrastive(), tmp_path)


@pytest.mark.parametrize(("backend", "recompute"), thinned([(b, r) for b in ENGINES for r in (False, 2)], []))
@pytest.mark.xdist_group("compiling")
def test_with_compile(ranks, tmp_path, backend, recompute):
    job = jobs.Regression()
    ranks(2).run(torch.compiler.reset)
    changes = {"compile": True, "micro_batch_size": 1, "activation_checkpointing": recompute}
    assert all(ranks(2).run(offloading, train_job, job, tmp_path, backend, **changes))
    assert_parity(job, tmp_path)
    assert ranks(2).run(compiled_graphs)[0] > 0


def test_a_resume_may_turn_it_on_and_off_and_a_cpu_says_that_it_saves_nothing(ranks, tmp_path):
    job = JOBS["language"]
    ranks(2).run(train_job, job, tmp_path, "zero3", stop_at_step=2)
    ranks(1).run(train_job, job, tmp_path, "ddp", stop_at_step=4, activation_offload=True)
    assert "activation offload (which saves no memory on a CPU)" in ranks(1).output
    ranks(2).run(train_job, job, tmp_path, "fsdp")
    assert_parity(job, tmp_path)


class Deep(jobs.Job):
    """Six blocks of width 16, of which one is frozen, on examples of 50 rows."""

    def modules(self):
        blocks = [jobs.Block(16) for _ in range(6)]
        blocks[2].requires_grad_(False)
        return {"net": nn.Sequential(*blocks)}

    def examples(self):
        return list(torch.randn(jobs.EXAMPLES, 50, 16, generator=torch.manual_seed(0)))

    def loss(self, models, batch, cache):
        return models["net"](batch).float().square().mean()


@pytest.mark.parametrize(
    ("backend", "precision"), matrix(["ddp", "zero3", "fsdp", "zero2"], ["bf16", "fp32"], also=[("zero3", "bf16")])
)
def test_only_activations_are_copied_and_no_bit_changes(ranks, tmp_path, backend, precision):
    changes = {"precision": precision, "steps": 2}
    sizes, _ = ranks(2).run(offloading, train_job, Deep(), tmp_path / "on", backend, **changes)
    assert sizes and all(size % 50 == 0 for size in sizes)  # no weight's size is a multiple of the rows
    ranks(2).run(train_job, Deep(), tmp_path / "off", backend, **changes)
    assert distance(weights(tmp_path / "on"), weights(tmp_path / "off")) == 0


class Watched(JobTask):
    """Notes how many bytes of what the forward made are on the device when it ends."""

    def apply(self, loss, batch, ctx):
        made = weakref.WeakSet()

        class Watching(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                for tensor in result if isinstance(result, tuple) else [result]:
                    if isinstance(tensor, torch.Tensor) and on_device(tensor) and 50 in tensor.shape:
                        made.add(tensor.untyped_storage())
                return result

        with Watching():
            result = super().apply(loss, batch, ctx)
        self.left = sum(storage.nbytes() for storage in made if storage is not batch.untyped_storage())
        return result


def left_on_the_device(folder, backend, **changes):
    task = Watched(Deep())
    with stand_in() as waits:
        st.train(config_for(task.job, folder, backend, steps=1, **changes), task)
    assert not [wait for wait in waits if "activation_offload" in wait]
    return task.left


@pytest.mark.parametrize(("backend", "recompute"), matrix(["ddp", "fsdp", "zero3", "zero2"], [False, True]))
def test_activations_leave_the_device_and_the_host_never_waits(ranks, tmp_path, backend, recompute):
    one_input = 2 * 50 * 16 * 4
    changes = {"activation_checkpointing": recompute}
    usual, _ = ranks(2).run(left_on_the_device, tmp_path / "off", backend, **changes)
    offloaded, _ = ranks(2).run(left_on_the_device, tmp_path / "on", backend, activation_offload=True, **changes)
    assert usual >= 6 * one_input
    assert offloaded == 2 * one_input  # the last block's input, and its output, which the loss saves


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs) * self.scale


def offloaded(*functions, recompute=False):
    blocks = [Block(function) for function in functions]
    offload = ActivationOffload(CPU)
    for block in blocks:
        if recompute:
            checkpoint_in_place(block, CPU)
        offload.apply_to(block)
    return offload, blocks


class Keeping(torch.autograd.Function):
    """Saves the `views` of a tensor, and checks in the backward that they are as they were."""

    @staticmethod
    def forward(ctx, x, views):
        kept = views(torch.arange(48.0))
        ctx.expected = [(view.clone(), view.stride(), view.storage_offset()) for view in kept]
        ctx.save_for_backward(*kept)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        for view, (values, stride, offset) in zip(ctx.saved_tensors, ctx.expected, strict=True):
            assert torch.equal(view, values) and view.dtype == values.dtype
            assert (view.stride(), view.storage_offset()) == (stride, offset)
        return gradient, None


def test_views_of_one_storage_are_copied_once_and_keep_their_strides():
    def views(whole):
        grid = whole.view(2, 4, 3, 2)
        others = [whole.view(torch.int16), torch.view_as_complex(grid), whole[7].expand(5, 5), whole[3]]
        return [whole, whole, grid.permute(0, 3, 1, 2), grid[1, 1::2], *others]

    offload, (block,) = offloaded(lambda x: Keeping.apply(x, views))
    with copies() as sizes:
        loss = block(torch.ones(1, requires_grad=True)).sum()
    assert sorted(sizes) == [4, 48 * 4]
    loss.backward(retain_graph=True)
    loss.backward()
    assert offload.host_bytes == 0 and block.scale.grad == 2


def test_what_others_hold_stays_and_a_graph_that_is_dropped_frees_the_host():
    mask = torch.ones(100)
    offload, (first, second) = offloaded(lambda x: (x * mask).sum(), lambda x: (x * mask).sum())
    output = second(first(torch.ones((), requires_grad=True)))
    assert 0 < offload.host_bytes < mask.nbytes
    del output
    assert offload.host_bytes == 0


@pytest.mark.parametrize("held", [False, True])
def test_overwriting_a_saved_tensor_is_an_error_as_in_torch(held):
    kept = []

    def overwrite(x):
        y = x.exp()
        if held:
            kept.append(y)
        return y.add_(1).sum()

    _, (block,) = offloaded(overwrite)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        block(torch.ones(3, requires_grad=True)).backward()


def test_a_recomputed_block_offloads_keyword_inputs_and_gets_one_tensor_where_it_gave_one():
    def attend(query, key):
        assert query is key
        return query.sin() * key

    def run(blocks):
        x = start = torch.linspace(0, 1, 10, requires_grad=True)
        for block in blocks:
            x = block(query=x, key=x)
        return torch.autograd.grad(x.sum(), start)[0]

    with copies() as sizes:
        gradient = run(offloaded(attend, attend, attend, recompute=True)[1])
    assert sizes == [40] and torch.equal(gradient, run([Block(attend)] * 3))


@pytest.mark.parametrize("own", [False, True])
def test_the_tasks_own_checkpointing_is_left_in_charge(own):
    _, (block,) = offloaded(lambda x: x.exp().sin())
    x = torch.ones(3, requires_grad=True)
    with copies() as sizes, patch("scaletrain.models.activation_offload.log") as log:
        output = checkpoint(block, x, use_reentrant=False) if own else block(x)
        output.sum().backward()
    assert bool(sizes) != own and log.warning.call_count == own


def test_it_needs_blocks(tmp_path):
    class Flat(Deep):
        def modules(self):
            return {"net": nn.Linear(16, 16)}

    with pytest.raises(st.UsageError, match="activation_offload found no blocks"):
        train_job(Flat(), tmp_path, activation_offload=True)


@pytest.mark.slow
def test_the_plan_counts_what_a_run_copies(ranks, tmp_path):
    def plan(**changes):
        return st.plan(config_for(Deep(), tmp_path, **changes), JobTask(Deep()))

    usual, report = plan(), plan(activation_offload=True)
    assert "note" not in report and "Activation offload keeps another" in _describe(report)
    for variant, recompute in (("without_checkpointing", False), ("with_checkpointing", True)):
        figures = report["ddp"][variant]
        changes = {"activation_checkpointing": recompute, "steps": 1, "batch_size": 2}
        (sizes,) = ranks(1).run(offloading, train_job, Deep(), tmp_path / variant, **changes)
        assert figures["offloaded_bytes"] == sum(sizes)
        saved = usual["ddp"][variant]["activation_bytes"] - figures["activation_bytes"]
        assert 0.5 * sum(sizes) < saved <= sum(sizes)
