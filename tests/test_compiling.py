"""Compiling the head and the loss changes no gradient."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jobs
from harness import train_job
from test_engines import Untied
from test_parity import assert_parity, named

pytestmark = pytest.mark.xdist_group("compiling")  # a process's first compilation takes by far the longest


def compiled_operations(job, folder, backend, **changes):
    """The text of every graph of the head and the loss that reached the compiler."""
    torch.compiler.reset()
    graphs, inductor = [], torch._dynamo.lookup_backend("inductor")

    def noting(graph, inputs, **options):
        graphs.append(graph.code)
        return inductor(graph, inputs, **options)

    with patch.object(torch._dynamo, "lookup_backend", lambda name: noting):
        train_job(job, folder, backend, compile=True, **changes)
    return "".join(graphs)


@pytest.mark.full  # test_parity.py compiles a smaller model, in a fraction of the time
@pytest.mark.parametrize(("backend", "tail"), [("ddp", True), ("fsdp", True), ("fsdp", False)])
def test_the_head_and_the_loss_are_compiled_with_the_blocks(ranks, tmp_path, backend, tail):
    options = {"dynamic": True} | ({} if tail else {"loss": False})
    graphs = ranks(2).run(compiled_operations, Untied(), tmp_path, backend, compile_options=options)[0]
    assert ("cross_entropy" in graphs, "linear" in graphs) == (tail, tail)
    assert_parity(Untied(), tmp_path)


class WithSpare(jobs.Regression):
    def modules(self):
        layers = {"blocks": nn.Sequential(jobs.Block(5), jobs.Block(5)), "head": nn.Linear(5, 5)}
        return {"net": nn.ModuleDict(layers | {"spare": nn.Linear(5, 5)})}


class InfiniteSlope(WithSpare):
    """A number that is only printed has an infinite derivative."""

    def loss(self, models, batch, cache):
        output = models["net"]["head"](models["net"]["blocks"](batch["z"]))
        spread = (output[:, None] - output[None]).square().sum(-1).sqrt().mean()
        assert spread.item() >= 0
        return F.mse_loss(output, batch["x"])


class OnlyWatched(WithSpare):
    """The spare head's output is looked at, but reaches no loss, so that head must not decay."""

    def loss(self, models, batch, cache):
        hidden = models["net"]["blocks"](batch["z"])
        output, spare = models["net"]["head"](hidden), models["net"]["spare"](hidden)
        return F.mse_loss(output, batch["x"]) + 0 * spare.detach().mean()


class Penalised(jobs.Regression):
    """It never calls the model itself, which is all that is compiled of a model without blocks."""

    def modules(self):
        return {"net": nn.ModuleDict({"first": nn.Linear(5, 7), "second": nn.Linear(7, 5)})}

    def loss(self, models, batch, cache):
        z = batch["z"].clone().requires_grad_()
        output = models["net"]["second"](models["net"]["first"](z).tanh())
        (slope,) = torch.autograd.grad(output.sum(), z, create_graph=True)
        return F.mse_loss(output, batch["x"]) + slope.square().mean()


@pytest.mark.parametrize("job", [InfiniteSlope(), OnlyWatched(), Penalised()], ids=named)
def test_what_compiling_would_change_is_left_alone(ranks, tmp_path, job):
    ranks(1).run(compiled_operations, job, tmp_path, "ddp", micro_batch_size=1)
    assert_parity(job, tmp_path)
