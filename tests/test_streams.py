"""Streams: shared or one for each rank, resumed by their own state or by replay."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from thinning import thinned
from torch.utils.data import IterableDataset, default_collate

import jobs
import scaletrain as st
from harness import JobTask, distance, rows, train_job, weights
from ranks import ENGINES
from toy import Toy, examples, train

JOB = jobs.LanguageModel()


class Plain(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Stateful(Plain):
    """It never rewinds by itself, and refuses to be replayed."""

    position, floor = 0, 0

    def __iter__(self):
        assert self.position >= self.floor
        while self.position < len(self.items):
            self.position, self.floor = self.position + 1, 0
            yield self.items[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Streaming(JobTask):
    kind = Plain

    def data(self):
        return {"train": st.Data(self.kind(self.job.examples()), collate=self.job.collate)}


class StatefulStreaming(Streaming):
    kind = Stateful


@pytest.mark.parametrize("task", [Streaming, StatefulStreaming])
def test_a_shared_stream_is_the_plain_loop_on_any_layout(ranks, tmp_path, task):
    layouts = [(2, "ddp", 1), (3, "fsdp", 0), (1, "zero2", 1), (2, "zero3", 0), (3, "ddp", 0), (2, "fsdp", 1)]
    for stop, (size, backend, workers) in enumerate(layouts, 1):
        ranks(size).run(train_job, JOB, tmp_path, backend, task=task, stop_at_step=stop, loader={"workers": workers})
    assert ("its state_dict" if task.kind is Stateful else "replay") in ranks(2).output
    assert distance(weights(tmp_path), jobs.plain_loop(JOB)[0]) < 1e-5


class Recording(Toy):
    def __init__(self, make):
        super().__init__()
        self.make, self.seen = make, []

    def data(self):
        return self.make()

    def loss(self, batch, ctx):
        self.seen += batch["index"].tolist() * ctx.models["net"].training
        return super().loss(batch, ctx)


def test_a_stream_with_state_is_not_replayed(tmp_path):
    train(tmp_path, Recording(lambda: {"train": Stateful(examples(20))}), stop_at_step=2)
    (stream := Stateful(examples(20))).floor = 16
    train(tmp_path, task := Recording(lambda: {"train": stream}), steps=None, epochs=2)
    assert task.seen == [*range(16, 20), *range(20)] and rows(tmp_path)[-1]["step"] == 6


def test_a_replay_that_differs_is_named(tmp_path, capsys):
    for stop, seed in ((1, 0), (2, 0), (3, 1)):
        train(tmp_path, Recording(lambda seed=seed: {"train": Plain(examples(30, seed))}), stop_at_step=stop)
        assert ("this resume is not exact" in capsys.readouterr().err) == bool(seed)


class Endless(IterableDataset):
    def __iter__(self):
        for index in itertools.count():
            yield {"x": (x := torch.randn(4) * random.random()), "y": x[:3].argmax(), "index": index}


def test_an_endless_noisy_stream_resumes_bit_for_bit(tmp_path):
    task, settings = Recording(lambda: {"train": Endless(), "val": Endless()}), {"eval": {"max_examples": 10}}
    train(tmp_path / "whole", task, **settings)
    for stop in (2, 6):
        train(tmp_path / "parts", task, stop_at_step=stop, loader={"workers": stop // 6}, **settings)
    assert distance(weights(tmp_path / "parts"), weights(tmp_path / "whole")) == 0
    assert rows(tmp_path / "parts")[-1]["val/loss"] == rows(tmp_path / "whole")[-1]["val/loss"]


class Uneven(Toy):
    """Three batches on rank 0, and five on rank 1."""

    per_rank = None

    def data(self):
        own = examples(15)[:6] if dist.get_rank() == 0 else examples(15)[6:]
        return {name: st.Data(Plain(own), per_rank=self.per_rank) for name in ("train", "val")}

    def evaluate(self, ev):
        super().evaluate(ev)
        assert ev.collect("val", lambda batch, ctx: batch["index"]).tolist() == list(range(15))


class Joined(Toy):
    def data(self):
        groups = [[0, 1, 6, 7], [2, 3, 8, 9], [4, 5, 10, 11], [12, 13], [14]]
        batches = [[examples(15)[index] for index in group] for group in groups]
        train = st.Data(batches, shuffle=False, collate=lambda one: default_collate(one[0]))
        return {"train": train, "val": examples(15)}


@pytest.mark.parametrize("backend", thinned(ENGINES, ["fsdp", "zero3"]))
def test_streams_of_three_and_of_five_batches(ranks, tmp_path, backend):
    settings = {"steps": None, "epochs": 2, "optimizer": {"type": "SGD", "lr": 0.1}}
    for stop in (4, 50):
        options = settings | {"backend": backend, "batch_size": 4, "micro_batch_size": 1, "stop_at_step": stop}
        result = ranks(2).run(train, tmp_path / "uneven", Uneven, **options)[0]
    expected = train(tmp_path / "joined", Joined, batch_size=1, **settings)
    assert result.step == 10 and result.metrics["total/examples"] == 30
    assert result.metrics["val/loss"] == pytest.approx(expected.metrics["val/loss"], rel=1e-5)
    assert distance(weights(tmp_path / "uneven"), weights(tmp_path / "joined")) < 1e-5


class Striped(Toy):
    def data(self):
        return {"train": Plain(examples(16)[dist.get_rank() :: dist.get_world_size()])}


def test_own_streams_change_their_number_only_between_epochs(ranks, tmp_path):
    ranks(2).run(train, tmp_path, Striped, stop_at_step=1)
    assert "only at the end of an epoch" in str(ranks(3).attempt(train, tmp_path, Striped)[0].error)
    ranks(2).run(train, tmp_path, Striped, stop_at_step=2)
    assert ranks(3).run(train, tmp_path, Striped, steps=None, epochs=2)[0].metrics["total/examples"] == 32


class AlikeAtFirst(Toy):
    def data(self):
        return {"train": Plain(examples(12 + 8 * dist.get_rank()))}


def test_streams_that_part_ways_are_stopped(ranks, tmp_path):
    assert "per_rank=True" in str(ranks(2).attempt(train, tmp_path, AlikeAtFirst)[0].error)


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (lambda: (example for example in examples(9)), {}, "only once"),
        (lambda: Plain([]), {}, "no batch in epoch 1"),
        (lambda: Plain(iter(examples(9))), {}, "start afresh"),
        (lambda: st.Data(Plain(examples(9)), shuffle=True), {}, "`shuffle` can't apply"),
        (lambda: Plain(examples(9)), {"validation_split": 0.1}, "can't be split"),
        (lambda: Plain(examples(9)), {"steps": None, "epochs": 1, "optimizer": {"schedule": "cosine"}}, "Set `steps`"),
    ],
)
def test_what_a_stream_cannot_do(tmp_path, data, changes, message):
    with pytest.raises(st.UsageError, match=message):
        train(tmp_path, Recording(lambda: {"train": data()}), **changes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "stream", "shuffled stream"])
def test_hugging_face_datasets_resume_exactly(tmp_path, kind, capsys):
    import datasets

    def make():
        data = datasets.Dataset.from_list(
            [{key: torch.as_tensor(v).tolist() for key, v in own.items()} for own in examples(20)]
        )
        data = data if kind == "table" else data.to_iterable_dataset(num_shards=2).map(lambda example: example)
        return {"train": data.shuffle(seed=1, buffer_size=6) if "shuffled" in kind else data}

    train(tmp_path / "whole", whole := Recording(make), steps=7)
    parts = Recording(make)
    for stop in (1, 3, 5, 7):
        train(tmp_path / "parts", parts, steps=7, stop_at_step=stop, loader={"workers": int(stop == 3)})
    assert parts.seen == whole.seen and sorted(whole.seen[:20]) == sorted(whole.seen[20:40]) == list(range(20))
    assert ("its state_dict" in capsys.readouterr().out) == (kind == "stream")


class Rewinding(Stateful):
    def set_epoch(self, epoch):
        self.position = 0

    def __iter__(self):
        yield from super().__iter__()
        self.position = 0


def test_set_epoch_and_an_evaluation_leave_the_place_alone(tmp_path):
    task = Recording(lambda: dict.fromkeys(("train", "val"), Rewinding(examples(28))))
    for stop in (2, 6):
        train(tmp_path, task, stop_at_step=stop, eval={"every_steps": 1})
    assert task.seen == [*range(28), *range(16)]


def test_a_larger_batch_starts_no_epoch_past_the_budget(tmp_path):
    task = Recording(lambda: {"train": st.Data(Plain(examples(14)), drop_last=True)})
    train(tmp_path, task, steps=None, epochs=1, batch_size=4, stop_at_step=2)
    assert train(tmp_path, task, steps=None, epochs=1).step == 2 and task.seen == list(range(8))


class Wrapped(Toy):
    """Examples that are objects, in streams that rewind when they end."""

    def data(self):
        own = [SimpleNamespace(**example) for example in examples(16)[:4] if dist.get_rank() == 0]
        own = own or [SimpleNamespace(**example) for example in examples(16)[4:]]
        return {"train": st.Data(Rewinding(own), collate=lambda some: default_collate(list(map(vars, some))))}


def test_a_stream_that_has_ended_stays_ended_after_a_resume(ranks, tmp_path):
    for stop in (3, 50):
        result = ranks(2).run(train, tmp_path, Wrapped, steps=None, epochs=1, batch_size=4, stop_at_step=stop)[0]
    assert result.metrics["total/examples"] == 16
