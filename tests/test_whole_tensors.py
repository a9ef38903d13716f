"""Any optimizer, on any backend, ends where a plain single-process PyTorch loop does."""

from dataclasses import dataclass
from unittest.mock import patch

import optimizers
import pytest
import torch
from optimizers import plain_loop
from thinning import diagonal, thinned

import jobs
from harness import distance, initial, train_job, weights
from ranks import BACKENDS
from scaletrain.backends.optimizers import owners

JOB = jobs.LanguageModel()
ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}


@dataclass(frozen=True)
class Choice:
    """A config's `optimizer` section, and the same in plain torch. `matrices` is the class and rate of the 2-D ones."""

    kind: type
    arguments: tuple
    matrices: tuple = ()

    def section(self, job):
        section = {"type": path(self.kind), **dict(self.arguments), "clip_norm": job.clip}
        section["schedule"] = {"type": "constant", "warmup_steps": 2}
        if self.matrices:
            section["groups"] = [{"ndim": 2, "type": path(self.matrices[0]), "lr": self.matrices[1]}]
        return section

    def __call__(self, named):
        if not self.matrices:
            return [self.kind(named.values(), **dict(self.arguments))]
        kind, rate = self.matrices
        rest = self.kind([p for p in named.values() if p.ndim != 2], **dict(self.arguments))
        return [rest, kind([p for p in named.values() if p.ndim == 2], lr=rate)]


def choice(kind, matrices=(), **arguments):
    return Choice(kind, tuple(arguments.items()), matrices)


def path(kind):
    if getattr(torch.optim, kind.__name__, None) is kind:
        return kind.__name__
    return f"{kind.__module__}:{kind.__name__}"


CHOICES = {
    "adafactor": choice(torch.optim.Adafactor, lr=0.05),
    "muon": choice(torch.optim.AdamW, (optimizers.ExactMuon, 0.05), **ADAMW),
    "late": choice(optimizers.LateTrust, lr=0.05, weight_decay=0.01),
    "subclass": choice(optimizers.LateSubclass, lr=0.05, momentum=0.9),
    "factored": choice(optimizers.Factored, lr=0.3),
    "counting": choice(optimizers.Counting, lr=0.1),
    "elementwise": choice(torch.optim.AdamW, (torch.optim.SGD, 0.1), lr=0.01, weight_decay=0.0, eps=1e-4),
}
STEPS = 8  # past the step at which the late ones change


def train(chosen, folder, backend, job=JOB, bucket=200, **changes):
    """In buckets so small that a step takes several."""
    with patch.object(owners, "BUCKET", bucket):
        return train_job(job, folder, backend, **{"optimizer": chosen.section(job), "steps": STEPS} | changes)


def assert_plain(chosen, folder, job=JOB):
    expected, _ = plain_loop(job, chosen, STEPS)
    assert distance(expected, initial(job)) > 0.01
    assert distance(weights(folder), expected) < 1e-5


LAYOUTS = [(size, backend, name) for size in (1, 2, 3) for backend in BACKENDS for name in CHOICES]
USUAL_LAYOUTS = [*diagonal([2, 3, 2, 1], BACKENDS, list(CHOICES)), (2, "fsdp", "late"), (2, "zero2", "late")]


@pytest.mark.parametrize(("size", "backend", "name"), thinned(LAYOUTS, USUAL_LAYOUTS))
def test_same_weights(ranks, tmp_path, size, backend, name):
    ranks(size).run(train, CHOICES[name], tmp_path, backend)
    assert_plain(CHOICES[name], tmp_path)


@pytest.mark.parametrize("name", thinned(CHOICES, ["muon", "factored"]))
def test_the_state_moves_between_backends_and_world_sizes(ranks, tmp_path, name):
    layouts = [(2, "zero3", 1), (4, "hsdp", 2), (1, "ddp", 3), (3, "zero2", 5), (2, "ddp-zero1", 7), (3, "fsdp", 8)]
    for size, backend, stop in layouts:
        ranks(size).run(train, CHOICES[name], tmp_path, backend, stop_at_step=stop)
    assert_plain(CHOICES[name], tmp_path)
