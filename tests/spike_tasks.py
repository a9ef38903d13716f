"""The job of spike_jobs.py as a task."""

import json
from pathlib import Path

import spike_jobs as job

import scaletrain as st
from harness import distance, weights

ROLLBACK = {"rollback": True}
POISON = {50: 300}


class Poisoned(st.Task):
    def __init__(self, poison=None):
        self.poison = {int(step): float(factor) for step, factor in (poison or {}).items()}

    def models(self):
        return {"net": job.network()}

    def data(self):
        return {"train": st.Data(job.examples(poison=self.poison), shuffle=False), "val": job.held_out()}

    def loss(self, batch, ctx):
        return job.loss(ctx.models["net"], batch)


def config(folder, backend="ddp", optimizer=job.SGD, **changes):
    return {
        "output_dir": str(folder),
        "backend": backend,
        "steps": job.STEPS,
        "batch_size": job.BATCH,
        "optimizer": optimizer | {"schedule": {"type": "linear", "min_factor": 0.0}},
        "eval": {"batch_size": 200},
        "checkpoint": {"every_steps": 13},
        "loader": {"workers": 0},
    } | changes


def train(folder, poison=None, backend="ddp", task=Poisoned, **changes):
    return st.train(config(folder, backend, **changes), task(poison))


def assert_as_without(folder, *steps):
    assert distance(weights(folder), job.plain_loop(without=steps)[0]) < 1e-5


def record(folder):
    return json.loads(Path(folder, "spikes.json").read_text())


def skipped(folder):
    return [skip["step"] for skip in record(folder)["skips"]]


def passed_over(folder):
    return [rollback["passed_over"] for rollback in record(folder)["rollbacks"]]
