"""A job for real launchers. At chosen steps it waits for the test, or misbehaves."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch.distributed as dist

import jobs
from harness import JobTask, config_for, distance, rows, weights

JOB = jobs.LanguageModel()
BIN = Path(sys.executable).parent
ENVIRONMENT = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))


class Scripted(JobTask):
    """`events` holds [step, rank, action]. Each happens once, however often the run starts."""

    def __init__(self, folder, events=(), note=""):
        super().__init__(JOB)
        self.folder, self.events = Path(folder), events

    def apply(self, loss, batch, ctx):
        rank = dist.get_rank() if dist.is_initialized() else 0
        for step, who, action in self.events:
            if (step, who) == (ctx.step, rank) and not (mark := self.folder / f"at-{step}-{rank}").exists():
                mark.write_text(str(os.getpid()))
                self.act(action, step)
        return super().apply(loss, batch, ctx)

    def act(self, action, step):
        if action == "wait":
            until((self.folder / f"go-{step}").exists)
        elif action == "raise":
            raise ValueError("a bad example")
        elif action == "hang":
            time.sleep(1000)
        elif action == "barrier":
            dist.barrier()
        elif action == "stop file":
            (self.folder / "run/STOP").touch()
            time.sleep(1.1)
        elif isinstance(action, float):
            time.sleep(action)
        elif action == "group":  # as a launcher does it, so loader workers get it too
            os.killpg(0, signal.SIGTERM)
        else:
            os.kill(os.getpid(), getattr(signal, action))


def settings(folder, backend="ddp", events=(), **changes):
    task = {"task": "scripted:Scripted", "task_args": {"folder": str(folder), "events": events}}
    return config_for(JOB, folder / "run", backend, **task) | changes


def config_file(folder, backend="ddp", events=(), **changes):
    (path := folder / "job.json").write_text(json.dumps(settings(folder, backend, events, **changes)))
    return path


def assert_finished(folder, run="run"):
    assert distance(weights(folder / run), jobs.plain_loop(JOB)[0]) < 1e-5
    assert [row["step"] for row in rows(folder / run)] == list(range(1, jobs.STEPS + 1))


def assert_saved_at(run, step):
    assert distance(weights(run), jobs.plain_loop(JOB, steps=step)[0]) < 1e-5


def until(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.1)
    return result


def start(words, **environment):
    """A process whose two streams are read together."""
    return subprocess.Popen(
        list(map(str, words)),
        env=ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, seconds=150):
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    print(output)
    return process.returncode, output
