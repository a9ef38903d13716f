"""Every rank, and every start of a run, must mean the same example by an index."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate, random_split

import scaletrain as st
from harness import Augmented
from toy import Toy, config, examples, train


class Over(Toy):
    def __init__(self, dataset, **options):
        super().__init__()
        self.sets = {"train": st.Data(dataset, **options), "val": examples(4)}

    def data(self):
        return self.sets


class Changed:
    def __init__(self, change, source=None):
        self.change, self.source, self.reads = change, source or examples(40), 0

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        self.reads += 1
        return self.change(self.source[index])


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


def flipping(seed, chance=0.5):
    generator = np.random.default_rng(seed)
    return lambda example: example | {"x": -example["x"]} if generator.random() < chance else example


def from_text(lines):
    return default_collate([examples(40)[int(line.rpartition("-")[2])] for line in lines])


def split(source, seed):
    return random_split(source, [30, 10], torch.Generator().manual_seed(seed))[0]


# Each takes what differs between ranks or starts.
WRONG = {
    "a split": lambda seed: Over(split(examples(40), seed)),
    "a split of noisy examples": lambda seed: Over(split(Changed(lambda e: {"x": np.random.default_rng()}), seed)),
    "a shuffle": lambda seed: Over(shuffled(examples(40), seed)),
    "a shuffle behind augmentation": lambda seed: Over(Changed(flipping(seed), shuffled(examples(40), seed))),
    "a shuffle of text": lambda seed: Over(shuffled([f"line no-{n}" for n in range(40)], seed), collate=from_text),
    "drawn examples": lambda seed: Over(examples(40, seed)),
}
RIGHT = {
    "seeded augmentation": lambda seed: Over(Augmented(examples(40))),
    "a generator of its own": lambda seed: Over(Changed(flipping(seed))),
    "one that seldom acts": lambda seed: Over(Changed(flipping(seed, 0.05), examples(5))),
    "local paths": lambda seed: Over([f"/scratch/{seed}/image-{n}" for n in range(40)], collate=from_text),
    "the rank's name": lambda seed: Over(Changed(lambda example: example | {"rank": seed})),
    "other rounding": lambda seed: Over(Changed(lambda example: example | {"x": example["x"] * (1 + 2e-7 * seed)})),
    "a mended example": lambda seed: Over([*examples(1, seed), *examples(20)[1:]]),
    "vouched for": lambda seed: Over(examples(40, seed), per_rank=False),
}


def on_ranks(folder):
    rank = int(os.environ["RANK"])
    for name, make in WRONG.items():
        with pytest.raises(st.UsageError, match=r"'train' has different examples on rank 1 than on rank 0.*a seed"):
            train(folder / name, make(rank))
    for name, make in RIGHT.items():
        train(folder / name, make(rank), steps=1)


def test_ranks_with_different_examples_are_refused_and_no_others(ranks, tmp_path):
    ranks(2).run(on_ranks, tmp_path)
    assert "warning" not in ranks(2).output


@pytest.mark.parametrize("name", [name for name in WRONG if "noisy" not in name])
def test_a_resume_with_different_examples_is_refused(tmp_path, name):
    train(tmp_path, WRONG[name](0), stop_at_step=1)
    with pytest.raises(st.UsageError, match="different examples now than when the checkpoint was saved"):
        train(tmp_path, WRONG[name](1))
    assert st.evaluate(config(tmp_path), WRONG["a split"](1))["step"] == 1
    assert train(tmp_path, WRONG[name](0), stop_at_step=2).steps_trained == 1


@pytest.mark.parametrize("name", RIGHT)
def test_a_resume_with_the_same_examples_goes_on(tmp_path, name, capsys):
    for start in (1, 2):
        assert train(tmp_path, RIGHT[name](start), stop_at_step=start, seed=start).step == start
    assert "warning" not in capsys.readouterr().err


def test_a_new_transform_or_validation_set_gets_a_warning(tmp_path, capsys):
    train(tmp_path, Over(examples(40)), stop_at_step=1)
    task = Over(Changed(lambda example: example | {"x": 2 * example["x"]}))
    task.sets["val"] = examples(4, seed=5)
    train(tmp_path, task, stop_at_step=2)
    said = capsys.readouterr().err
    assert "'train' have other values in example['x'] now" in said and "'val' has different examples" in said


def test_the_comparison_leaves_the_dataset_and_its_open_file_alone(tmp_path):
    (tmp_path / "labels").write_bytes(bytes(range(40)))
    with open(tmp_path / "labels", "rb", buffering=0) as file:
        dataset = Changed(lambda example: example | {"y": file.read(1)[0] % 3})
        train(tmp_path / "run", Over(dataset), steps=2)
        assert dataset.reads == file.tell() == 16
