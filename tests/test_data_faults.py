"""An example that can't be loaded is named on every rank, costs no finished step, and may be left out."""

import os
import signal
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from thinning import thinned
from torch import nn
from torch.utils.data import default_collate

import scaletrain as st
from harness import checkpoints, distance, rows, stored, weights
from ranks import ENGINES
from toy import Toy, examples, network, train

SIZE, BATCH = 48, 8
SGD = {"type": "SGD", "lr": 0.1}


class Flawed:
    def __init__(self, flaws, size=SIZE):
        self.flaws, self.examples = flaws, examples(size)

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        flaw, example = self.flaws.get(index), self.examples[index]
        if flaw == "raises":
            raise FileNotFoundError(2, "no such image", "cat.png")
        if flaw == "stops":
            raise StopIteration
        if flaw == "kills":
            os.kill(os.getpid(), signal.SIGKILL)
        if flaw == "exits":
            os._exit(3)
        if flaw == "is longer":
            return example | {"x": torch.ones(5)}
        return {"is None": None, "holds None": example | {"x": None}}.get(flaw, example)


class Streamed:
    def __init__(self, indexed):
        self.indexed = indexed

    def __iter__(self):
        return (self.indexed[index] for index in range(len(self.indexed)))


class Faulty(Toy):
    def __init__(self, train=(), val=(), stream=False):
        super().__init__()
        self.sets, self.stream = {"train": Flawed(dict(train)), "val": Flawed(dict(val), 11)}, stream

    def models(self):
        return {"net": started_network}

    def data(self):
        wrap = Streamed if self.stream else lambda indexed: indexed
        return {name: st.Data(wrap(own), shuffle=False) for name, own in self.sets.items()}


def started_network():
    torch.manual_seed(0)
    return network()


def plain_weights(steps, without=()):
    net, everything = started_network(), examples(SIZE) * 2
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for first in range(0, steps * BATCH, BATCH):
        kept = [example for example in everything[first : first + BATCH] if example["index"] not in without]
        if kept:
            batch = default_collate(kept)
            optimizer.zero_grad()
            F.cross_entropy(net(batch["x"]), batch["y"]).backward()
            optimizer.step()
    return {f"net/{name}": value for name, value in net.state_dict().items()}


def run(folder, task, workers=0, skip_limit=0, **changes):
    return train(folder, task, optimizer=SGD, loader={"workers": workers, "skip_limit": skip_limit}, **changes)


def failure(*args, **kwargs):
    with pytest.raises(st.ScaletrainError) as caught:
        run(*args, **kwargs)
    return caught.value


CASES = [
    *product(["raises", "stops", "is None", "holds None", "is longer"], [0, 2], [False]),
    *product(["kills", "exits"], [2], [False]),
    *product(["raises", "is None", "holds None"], [0, 1], [True]),
]


@pytest.mark.parametrize(("flaw", "workers", "stream"), CASES)
def test_the_error_names_the_example_and_the_finished_steps_are_saved(tmp_path, flaw, workers, stream):
    error = failure(tmp_path, Faulty({37: flaw}, stream=stream), workers)
    assert "Example 37 of the set 'train'" in str(error) and "The 4 finished step(s) are saved" in str(error)
    assert isinstance(error, FileNotFoundError) == (flaw == "raises")
    assert checkpoints(tmp_path) == ["step-00000004"]
    assert run(tmp_path, Faulty(stream=stream)).steps_trained == 2
    assert distance(weights(tmp_path), plain_weights(6)) < 1e-6


def test_the_death_of_a_streams_worker_names_the_example(tmp_path):
    assert "Example 37 of the set 'train' ended" in str(failure(tmp_path, Faulty({37: "kills"}, stream=True), 1))
    run(tmp_path, Faulty(stream=True))
    assert distance(weights(tmp_path), plain_weights(6)) < 1e-6


@pytest.mark.parametrize(("flaw", "workers"), [("stops", 0), ("stops", 1), ("kills", 1)])
def test_a_fault_in_a_validation_set_gives_no_figure(tmp_path, flaw, workers):
    error = failure(tmp_path, Faulty(val={6: flaw}), workers, eval={"every_steps": 2})
    assert "Example 6 of the set 'val'" in str(error) and checkpoints(tmp_path) == ["step-00000002"]
    assert "val/loss" not in (tmp_path / "metrics.jsonl").read_text()


def test_stop_iteration_from_collate_or_length_is_a_fault_too(tmp_path):
    def stop(_):
        raise StopIteration

    for number, options in enumerate([{"collate": stop}, {"length": stop}]):
        task = Faulty()
        task.data = lambda options=options: {"train": examples(8), "val": st.Data(examples(4), **options)}
        assert "Example 0 of the set 'val'" in str(failure(tmp_path / str(number), task))


def test_a_held_out_example_goes_by_its_index_in_the_dataset(tmp_path):
    task = Faulty()
    task.data = lambda: {"train": Flawed({47: "raises"})}
    assert "Example 47 of" in str(failure(tmp_path, task, validation_split=10))


def test_a_collate_function_may_still_drop_none_by_itself(tmp_path):
    task = Faulty()
    flawed = Flawed({5: "is None"})
    dropping = st.Data(flawed, shuffle=False, collate=lambda some: default_collate([e for e in some if e]))
    task.data = lambda: {"train": dropping}
    assert run(tmp_path / "accumulated", task).step == 6
    run(tmp_path / "whole batches", task, micro_batch_size=BATCH)
    assert distance(weights(tmp_path / "whole batches"), plain_weights(6, without=[5])) < 1e-6


def on_each_rank(folder, backend):
    """Examples 33 and 37 fall to different ranks."""
    cases = [(33, "raises", 0, False), (37, "is None", 0, False), (3, "raises", 0, False)]
    if backend == "ddp":
        cases += [(37, "kills", 1, False), (33, "stops", 1, False), (37, "is None", 1, True), (37, "raises", 0, True)]
    said = []
    for number, (index, flaw, workers, stream) in enumerate(cases):
        own = folder / str(number)
        said.append(str(failure(own, Faulty({index: flaw}, stream=stream), workers, backend=backend)))
        assert f"Example {index} of the set 'train'" in said[-1]
        assert run(own, Faulty(stream=stream), backend=backend).steps_trained == 6 - index // BATCH
        assert distance(weights(own), plain_weights(6)) < 1e-6
    said.append(str(failure(folder / "val", Faulty(val={4: "stops"}), backend=backend)))
    assert "Example 4 of the set 'val'" in said[-1] and checkpoints(folder / "val") == ["step-00000006"]
    return said


@pytest.mark.parametrize("backend", thinned(ENGINES, ["zero3"]))
def test_every_rank_raises_the_fault_of_one(ranks, tmp_path, backend):
    first, second = ranks(2).run(on_each_rank, tmp_path, backend)
    assert first == second and "on rank 0" in first[0] and "on rank 1" in first[1]


class Normalized(Faulty):
    def models(self):
        return {"net": lambda: nn.Sequential(nn.BatchNorm1d(4), started_network())}


class Counting(Faulty):
    begun = 0

    def train_step(self, step):
        self.begun += 1
        super().train_step(step)

    def state_dict(self):
        return {"begun": self.begun}

    def load_state_dict(self, state):
        self.begun = state["begun"]


class Shrinking(Faulty):
    first = 0

    def train_step(self, step):
        if step.index >= self.first:
            step.constrain("net", lambda name, values: values.mul_(0.9))
        super().train_step(step)


class ShrinkingLate(Shrinking):
    first = 4


class Tallying(Faulty):
    """Its module counts its own forwards."""

    def models(self):
        net = started_network()
        net.forwards = 0
        return {"net": net}

    def loss(self, batch, ctx):
        ctx.models["net"].forwards += 1
        return super().loss(batch, ctx) / ctx.models["net"].forwards


class Idling(Faulty):
    def train_step(self, step):
        if step.index != 4:
            super().train_step(step)


def broken_and_whole(folder, kind):
    said = str(failure(folder / "broken", kind({37: "raises"}), micro_batch_size=2))
    for name in ("broken", "whole"):
        run(folder / name, kind(), micro_batch_size=2)
    return said


@pytest.mark.parametrize("kind", [Normalized, Counting, Shrinking, ShrinkingLate, Tallying, Idling])
def test_the_step_that_fails_leaves_no_trace_in_the_checkpoint(ranks, tmp_path, kind):
    said = ranks(2).run(broken_and_whole, tmp_path, kind)[0]
    assert ("Nothing more is saved" if kind is ShrinkingLate else "The 4 finished step(s) are saved") in said
    assert distance(weights(tmp_path / "broken"), weights(tmp_path / "whole")) == 0
    states = [stored(tmp_path / name / "checkpoints/step-00000006")[0]["task_state"] for name in ("broken", "whole")]
    assert states[0] == states[1]


def at_the_start_of_an_epoch(folder):
    class Failing(Flawed):
        def __getitem__(self, index):
            return None if task.begun == 2 and index == 4 else super().__getitem__(index)

    class Logging(Faulty):
        begun = 0

        def train_step(self, step):
            self.begun += 1
            step.log(begun=self.begun)
            super().train_step(step)

    task = Logging()
    task.sets = {"train": Failing({}, size=16)}
    failure(folder, task, log={"every_steps": 100, "first_steps": 0})


def test_the_last_row_is_that_of_the_last_finished_step(ranks, tmp_path):
    ranks(2).run(at_the_start_of_an_epoch, tmp_path)
    (row,) = rows(tmp_path)
    assert (row["step"], row["epoch"], row["begun"], row["total/examples"]) == (2, 1, 2, 16)


# A rank's whole share of the first step, a whole step, and single examples.
SKIPPED = dict.fromkeys([3, 4, 5, *range(16, 24)], "is None") | {37: "holds None", 46: "is None"}


@pytest.mark.parametrize("stream", [False, True])
def test_the_same_examples_are_left_out_on_every_layout_and_across_resumes(ranks, tmp_path, stream):
    flaws = SKIPPED if stream else SKIPPED | {4: "raises", 46: "stops"}
    layouts = [(2, "fsdp", 0, 3, 3), (1, "ddp", 1, 8, 4), (2, "zero3", 0, 1, 7), (2, "ddp", 1, 2, 9)]
    warnings = 0
    for size, backend, workers, micro, stop in layouts:
        changes = {"backend": backend, "micro_batch_size": micro, "steps": 9, "stop_at_step": stop}
        result = ranks(size).run(run, tmp_path, Faulty(flaws, {2: "is None"}, stream), workers, 13, **changes)[0]
        warnings += ranks(size).output.count("of the set 'train'")
    assert distance(weights(tmp_path), plain_weights(9, without=flaws)) < 1e-6
    assert warnings == 13 and result.metrics["total/examples"] == 72 - 13 - 11
    net, batch = network(), default_collate(examples(11)[:2] + examples(11)[3:])
    net.load_state_dict({name.removeprefix("net/"): value for name, value in weights(tmp_path).items()})
    assert result.metrics["val/loss"] == pytest.approx(F.cross_entropy(net(batch["x"]), batch["y"]).item(), rel=1e-5)


def test_the_limit_holds_across_a_resume_and_covers_a_workers_death(tmp_path):
    flaws = {1: "kills", 9: "raises", 37: "raises"}
    run(tmp_path, Faulty(flaws), 2, skip_limit=2, stop_at_step=3)
    said = str(failure(tmp_path, Faulty(flaws), 2, skip_limit=2))
    assert "Example 37 " in said and "used up" in said
    run(tmp_path, Faulty(flaws), 2, skip_limit=3)
    assert distance(weights(tmp_path), plain_weights(6, without=flaws)) < 1e-6


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero2"]))
def test_examples_are_left_out_of_steps_that_have_already_begun(ranks, tmp_path, backend):
    flaws = dict.fromkeys([*range(16, 24), 32, 33, 34, 35, 46], "raises")
    changes = {"backend": backend, "micro_batch_size": 4}
    result = ranks(2).run(run, tmp_path, Faulty(flaws), skip_limit=13, **changes)[0]
    assert distance(weights(tmp_path), plain_weights(6, without=flaws)) < 1e-6
    assert result.metrics["total/examples"] == 35


def test_the_search_for_a_micro_batch_passes_over_bad_examples(ranks, tmp_path):
    flaws = {0: "raises", 1: "is None", 2: "holds None", 3: "stops"}
    ranks(1).run(run, tmp_path / "some", Faulty(flaws), skip_limit=4, micro_batch_size="auto")
    assert distance(weights(tmp_path / "some"), plain_weights(6, without=flaws)) < 1e-6
    everything = Faulty(dict.fromkeys(range(SIZE), "raises"))
    said = str(ranks(1).attempt(run, tmp_path / "all", everything, micro_batch_size="auto")[0].error)
    assert "Example 0 of the set 'train' can't be read" in said


def with_streams_of_their_own(folder):
    task = Faulty()
    task.data = lambda: {"train": st.Data(Streamed(Flawed({9: "is None"} if dist.get_rank() else {})), per_rank=True)}
    return str(failure(folder, task)), run(folder, task, skip_limit=1).metrics["total/examples"]


def test_a_stream_of_one_rank_is_named(ranks, tmp_path):
    for said, seen in ranks(2).run(with_streams_of_their_own, tmp_path):
        assert "Example 9 (in the stream of rank 1) of the set 'train' is None" in said and seen == 47
