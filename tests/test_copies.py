"""No update sees what another did to the micro-batch, whatever holds its tensors."""

import threading
from collections import OrderedDict, UserList, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import scaletrain as st
from toy import Toy, train

Pair = namedtuple("Pair", ["x", "name"])


class Listed(list):
    pass


@dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor


class Movable:
    """As graph libraries' batches do, it moves in place, and its parts refer back to it."""

    def __init__(self, x):
        self.store, self.lock = SimpleNamespace(x=x, parent=self), threading.Lock()

    def to(self, device):
        self.store.x = self.store.x.to(device)
        return self


def ragged(x):
    rows = np.empty(2, dtype=object)
    rows[0], rows[1] = x.numpy(), x.numpy()[:1]
    return rows


KINDS = {
    "namedtuple": (lambda x: Pair(x, "a"), lambda batch: batch.x),
    "nested": (lambda x: OrderedDict(a=[Pair((x,), "a")]), lambda batch: batch["a"][0].x[0]),
    "list subclass": (lambda x: Listed([x]), lambda batch: batch[0]),
    "UserList": (lambda x: UserList([x]), lambda batch: batch[0]),
    "deque": (lambda x: deque([x]), lambda batch: batch[0]),
    "read-only mapping": (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "slots": (Slotted, lambda batch: batch.x),
    "object": (lambda x: SimpleNamespace(x=x), lambda batch: batch.x),
    "object that moves itself": (Movable, lambda batch: batch.store.parent.store.x),
    "packed sequence": (lambda x: pack_sequence([x]), lambda batch: batch.data),
    "array": (lambda x: {"x": x.numpy()}, lambda batch: torch.from_numpy(batch["x"])),
    "array of arrays": (ragged, lambda batch: torch.from_numpy(batch[0])),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_second_update_gets_the_batch_as_it_was_loaded(tmp_path, kind):
    wrap, unwrap = KINDS[kind]
    seen = []

    class Twice(Toy):
        def data(self):
            return {"train": st.Data([torch.ones(4)] * 3, collate=lambda some: wrap(torch.stack(some)))}

        def train_step(self, step):
            step.update("net", self.loss)
            step.update("net", self.loss)

        def loss(self, batch, ctx):
            seen.append((type(batch), unwrap(batch).sum().item()))
            return ctx.models["net"](unwrap(batch).mul_(2).to(ctx.device)).mean()

    train(tmp_path, Twice, steps=1)
    assert seen == [(type(wrap(torch.ones(3, 4))), 12)] * 2


class Replay:
    def __init__(self):
        self.priorities = torch.zeros(3)

    def raise_all(self):
        self.priorities += 1


def test_an_object_that_the_batch_refers_to_is_shared(tmp_path):
    replay, tally = Replay(), SimpleNamespace(seen=0)

    class Sharing(Toy):
        def data(self):
            return {"train": st.Data([torch.ones(4)] * 3, collate=lambda some: (torch.stack(some), replay, tally))}

        def loss(self, batch, ctx):
            batch[1].raise_all()
            batch[2].seen += 1
            return ctx.models["net"](batch[0]).mean()

    train(tmp_path, Sharing, steps=2)
    assert replay.priorities.tolist() == [2, 2, 2] and tally.seen == 2
