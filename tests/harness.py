"""Runs a job from jobs.py through scaletrain, and reads back what it stored."""

import json
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import scaletrain as st
from jobs import BATCH, STEPS, named_weights

ROOT = Path(__file__).parent.parent


class Augmented:
    """Draws on all three generators at every access."""

    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        example, noise = self.examples[index], random.random() + np.random.rand() + torch.rand(()).item()
        if isinstance(example, dict):
            return example | {"x": example["x"] + 0.1 * noise}
        return (example + int(10 * noise)) % 13


class JobTask(st.Task):
    """With `noisy`, the data is shuffled and augmented, and each loss is scaled at random."""

    def __init__(self, job, noisy=False):
        self.job, self.noisy = job, noisy

    def models(self):
        job = self.job
        return {
            name: st.Model(
                module,
                frozen=name in job.frozen,
                shard=name not in job.unsharded,
                parts=job.parts,
                branching=job.branching,
            )
            for name, module in job.build().items()
        }

    def data(self):
        examples = Augmented(self.job.examples()) if self.noisy else self.job.examples()
        return {"train": st.Data(examples, shuffle=self.noisy, collate=self.job.collate)}

    def train_step(self, step):
        for names, loss in self.job.updates(step.index):
            step.update(names, partial(self.apply, loss), count=self.job.count)
        if bound := self.job.bound:
            step.constrain("net", lambda name, values: values.clamp_(-bound, bound))

    def apply(self, loss, batch, ctx):
        jitter = 1 + 0.1 * (torch.rand((), device=ctx.device) + random.random()) if self.noisy else 1
        return loss(ctx.models, batch, ctx.cache) * jitter


def config_for(job, folder, backend="ddp", **changes):
    return {
        "output_dir": str(folder),
        "backend": backend,
        "steps": STEPS,
        "batch_size": BATCH,
        "micro_batch_size": 2,
        "optimizer": job.settings(),
        "log": {"every_steps": 1},
        "loader": {"workers": 0},
    } | changes


def train_job(job, folder, backend="ddp", noisy=False, task=JobTask, **changes):
    return st.train(config_for(job, folder, backend, **changes), task(job, noisy))


def checkpoints(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def newest(folder):
    return max(Path(folder, "checkpoints").glob("step-*"))


def examples_in(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def stored(checkpoint):
    """The manifest and every tensor, by the reader in the format's specification, which shares no code with ours."""
    exec(examples_in("docs/checkpoint-format.md", "python"), names := {})
    return names["read_checkpoint"](checkpoint)


def weights(folder):
    manifest, tensors = stored(newest(folder))
    return {
        f"{m}/{name}": tensors[key] for m, spec in manifest["models"].items() for name, key in spec["tensors"].items()
    }


def rows(folder):
    """Without what describes the machine, which differs from run to run."""
    return [
        {k: v for k, v in row.items() if not k.startswith(("speed/", "time/", "memory/"))} for row in whole_rows(folder)
    ]


def whole_rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def distance(ours, theirs):
    """The largest difference of any element. NaN if either has one."""
    assert ours.keys() == theirs.keys()
    assert all(ours[key].shape == theirs[key].shape for key in ours)
    return torch.cat([(ours[key].double() - theirs[key].double()).flatten() for key in ours]).abs().max().item()


def initial(job):
    return named_weights(job, job.build())


def command(*arguments, launcher=(sys.executable, "-m"), **options):
    words = [*launcher, "scaletrain", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=400, **options)
