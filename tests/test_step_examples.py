"""`scaletrain preview --step` prints the examples that a step has trained on."""

import random
import re

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import scaletrain as st
from scaletrain.cli import main


class Numbered:
    """Each example has its name, and noise from the augmentation."""

    def __init__(self, size, first=0):
        self.size, self.first = size, first

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"name": self.first + index, "noise": random.randrange(10**6)}


class Stream(IterableDataset):
    def __iter__(self):
        for name in random.sample(range(11), 11):
            yield {"name": name, "noise": random.randrange(10**6)}


class Resumable(IterableDataset):
    """Each epoch goes on where the last has ended."""

    read = 0

    def __iter__(self):
        for _ in range(11 - self.read % 11):
            self.read += 1
            yield {"name": self.read, "noise": 0}

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class Recording(st.Task):
    def __init__(self, kind: str = "plain", size: int = 13, weight: float = 3.0):
        self.kind, self.size, self.weight, self.seen = kind, size, weight, {}

    def models(self):
        return {"net": nn.Linear(1, 1)}

    def data(self):
        sources = {"a": Numbered(self.size), "b": Numbered(5, first=100)}
        kinds = {
            "plain": st.Data(sources["a"]),
            "drop_last": st.Data(sources["a"], drop_last=True),
            "weights": st.Data(sources["a"], weights=range(self.size)),
            "mixture": st.Mixture(sources, {"a": self.weight, "b": 1}),
            "stream": Stream(),
            "resumable": Resumable(),
            "per_rank": st.Data(Stream(), per_rank=True),
        }
        return {"train": kinds[self.kind]}

    def loss(self, batch, ctx):
        self.seen.setdefault(ctx.step + 1, []).extend(zip(batch["name"].tolist(), batch["noise"].tolist(), strict=True))
        return ctx.models["net"](torch.ones(1)).mean()

    def evaluate(self, ev):
        pass


def train(folder, kind, **changes):
    """By step, the examples that the loss got."""
    config = {"output_dir": str(folder), "steps": 12, "batch_size": 4, "task_args": {"kind": kind}}
    with st.Trainer(config | {"task": f"{__file__}:Recording", "loader": {"workers": 0}} | changes) as trainer:
        for step in trainer.steps():
            step.update("net", trainer.task.loss)
    return trainer.task.seen


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(["preview", *map(str, arguments)]) == 0
    found = re.findall(r"'name': (\d+), 'noise': (\d+)", capsys.readouterr().out)
    return sorted((int(name), int(noise)) for name, noise in found)


@pytest.mark.parametrize("kind", ["plain", "drop_last", "weights", "mixture", "stream", "resumable"])
def test_every_step_of_a_run_whose_batch_size_and_seed_have_changed(tmp_path, capsys, kind):
    split = {"validation_split": 2} if kind in ("plain", "mixture") else {}
    seen = train(tmp_path, kind, stop_at_step=5, checkpoint={"keep": 1}, **split)
    seen |= train(tmp_path, kind, batch_size=3, seed=7, checkpoint={"keep": 1}, **split)
    assert list(seen) == list(range(1, 13))
    for step, examples in seen.items():
        assert printed(capsys, tmp_path, "--step", step) == sorted(examples), step


def test_a_config_tells_the_steps_before_the_run(tmp_path, capsys):
    seen = train(tmp_path / "run", "mixture")
    settings = [tmp_path / "run/config.json", "--set", f"output_dir={tmp_path / 'not yet'}"]
    assert printed(capsys, *settings, "--step", 11) == sorted(seen[11])
    assert len(printed(capsys, *settings, "--step", 10**12, "--examples", 1)) == 1


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("plain", "task_args.size=14", "had 13 examples at that step"),
        ("mixture", "task_args.weight=2", "other sources or sampling weights"),
        ("per_rank", "seed=0", "a stream of its own"),
    ],
)
def test_examples_that_cant_be_known_are_not_guessed(tmp_path, capsys, kind, change, words):
    train(tmp_path, kind, steps=2)
    assert main(["preview", str(tmp_path), "--step", "2", "--set", change]) != 0
    assert words in capsys.readouterr().err


def test_a_run_that_has_not_recorded_its_data_position_gets_a_warning(tmp_path, capsys):
    train(tmp_path, "plain", steps=2)
    (tmp_path / "starts.jsonl").write_text('{"step": 0, "backend": "ddp"}\n')
    assert main(["preview", str(tmp_path), "--step", "2"]) == 0
    assert "right only if the run had batch_size 4 and seed 0" in capsys.readouterr().err
