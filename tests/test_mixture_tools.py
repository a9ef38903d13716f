"""The planner, the finders and verify on a mixture, and on a set with weights."""

import pytest
import torch
from torch import nn

import scaletrain as st
from toy import config


def sequences(length):
    return list(torch.randn(12, length, 4, generator=torch.Generator().manual_seed(length)))


class Lengths(st.Task):
    """The sources' examples can't be stacked together. So many values in a micro-batch are `too_many`."""

    def __init__(self, kind="mixture", too_many=10**9):
        self.kind, self.too_many = kind, too_many

    def models(self):
        return {"net": lambda: nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 4))}

    def data(self):
        sources = {"short": sequences(2), "long": sequences(50), "unused": sequences(400)}
        sets = {
            "mixture": st.Mixture(sources, {"short": 2, "long": 1, "unused": 0}),
            "weights": st.Data(sources["long"], weights=range(12)),
            "plain": sources["long"],
        }
        return {"train": sets[self.kind]}

    def loss(self, batch, ctx):
        if batch.numel() >= self.too_many:
            raise MemoryError
        return (ctx.models["net"](batch) - batch).square().mean()


def test_the_plan_is_for_the_bulkiest_source_that_is_drawn(tmp_path):
    mixture, weights, plain = (
        st.plan(config(tmp_path), Lengths(kind), memory="1GB")["ddp"] for kind in ("mixture", "weights", "plain")
    )
    peaks = [plan["without_checkpointing"]["peak_bytes"] for plan in (mixture, weights, plain)]
    assert peaks[0] == peaks[1] == peaks[2]


@pytest.mark.slow
def test_the_micro_batch_that_is_found_fits_the_bulkiest_source(tmp_path):
    found = st.find_batch_size(config(tmp_path, batch_size=16), Lengths(too_many=6 * 50 * 4))
    assert found["largest_fitting"] == 5


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("kind", ["mixture", "weights"])
def test_verify_passes_with_dropout_and_find_lr_gives_a_rate(tmp_path, kind):
    settings = config(tmp_path, micro_batch_size=None, validation_split=0.2)
    assert st.verify(settings, Lengths(kind), backends=["fsdp"], steps=4)["passed"]
    assert 1e-4 < st.find_lr(settings, Lengths(kind), min_lr=1e-4, steps=40)["suggestion"] < 10
