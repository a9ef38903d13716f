"""`st.train(nproc=2)` from real notebooks and scripts. test_spawning.py has the parts that need no training."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat
import psutil
import pytest
import torch
from nbclient import NotebookClient

import scaletrain as st
import toy
from harness import JobTask, checkpoints, config_for, distance, examples_in, newest, rows, stored, weights
from jobs import LanguageModel, plain_loop
from ranks import BACKENDS

pytestmark = pytest.mark.slow

DATA = """
import os, sys
from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(24, 4)
first = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
first(inputs).sum().backward()  # torch's threads and autograd are in use
first.zero_grad()
Pair = namedtuple("Pair", "x y")
"""
TASK = """
import scaletrain as st

class Pairs(torch.utils.data.Dataset):
    def __len__(self):
        return len(inputs)

    def __getitem__(self, index):
        return Pair(inputs[index], inputs[index].sum(0, keepdim=True))

class Base(st.Task):
    def loss(self, batch, ctx):
        return (ctx.models["net"](batch.x) - batch.y).square().mean()

@dataclass
class Fit(Base):
    scale: float = 0.5

    def models(self):
        os.write(1, f"native from rank {os.environ.get('RANK')}\\n".encode())
        print(f"größe from rank {os.environ.get('RANK')}", file=sys.stderr)
        return {"net": st.Model(first)}

    def data(self):
        return {"train": st.Data(Pairs(), shuffle=False)}

    def loss(self, batch, ctx):
        return self.scale * super().loss(batch, ctx)

config = {
    "output_dir": "run",
    "steps": 6,
    "batch_size": 8,
    "optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9},
    "log": {"every_steps": 1},
    "loader": {"workers": 1},
}
"""
# It trains for ever, or with "stuck" sits in its fourth step.
ENDLESS = """
import time
from pathlib import Path

class Watch(st.Callback):
    def after_step(self, trainer):
        if trainer.step == 3:
            Path(f"rank-{os.getpid()}").touch()
            while "stuck" in sys.argv:
                time.sleep(0.1)

    def after_save(self, trainer, path):
        if trainer.is_main:
            with open("saves", "a") as saves:
                print(trainer.step, file=saves)

config |= {"steps": 10**7, "callbacks": ["__main__:Watch"], "log": {"every_steps": 1000}}
"""
REPORT = """
try:
    print("returned", st.train(config, Fit, nproc=2).interrupted)
except KeyboardInterrupt:
    print("raised KeyboardInterrupt")
"""


def plain_weights():
    """Six steps of `Fit`."""
    with torch.random.fork_rng():
        exec(DATA, names := {})
    net, inputs = names["first"], names["inputs"]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for x in 2 * inputs.split(8):
        optimizer.zero_grad()
        (0.5 * (net(x) - x.sum(1, keepdim=True)).square().mean()).backward()
        optimizer.step()
    return {f"net/{name}": value for name, value in net.state_dict().items()}


def executed(folder, monkeypatch, *cells, **options):
    """What each cell shows, with the name of its error if it has one."""
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(folder / ".jupyter"))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(
        notebook, timeout=400, startup_timeout=400, resources={"metadata": {"path": folder}}, **options
    ).execute()
    return [
        "".join(output.get("text") or "\n".join([output.ename, *output.traceback]) for output in cell.outputs)
        for cell in notebook.cells
    ]


def python(folder, *arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=400, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def wait_until(condition):
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def endless(folder, *arguments, changes="", until="training"):
    """The caller, which leads a process group. At the end, it and all that it has started must have gone."""
    (folder / "train.py").write_text(DATA + TASK + ENDLESS + changes + REPORT)
    with open(folder / "output", "w") as output:
        words = [sys.executable, "train.py", *arguments]
        caller = psutil.Popen(words, cwd=folder, stdout=output, stderr=output, start_new_session=True)
    started = [caller]
    try:
        if until == "training":
            wait_until(lambda: len(list(folder.glob("rank-*"))) == 2 or caller.poll() is not None)
        else:
            wait_until(lambda: sum("-c" in child.cmdline() for child in caller.children()) == 2)
        started += caller.children(recursive=True)
        yield caller
        caller.wait(400)
        wait_until(lambda: not any(map(is_alive, started)))
    finally:
        for process in filter(is_alive, started):
            process.kill()
        print((folder / "output").read_text())


def assert_saved_once(folder):
    (step,) = map(int, (folder / "saves").read_text().split())
    assert step >= 3 and checkpoints(folder / "run") == [f"step-{step:08d}"]


def test_a_notebook_trains_on_two_ranks_twice(tmp_path, monkeypatch):
    shown = executed(
        tmp_path,
        monkeypatch,
        DATA,
        TASK,
        "before = first[0].weight.clone()\nresult = st.train(config | {'stop_at_step': 3}, Fit, nproc=2)",
        TASK,
        "result = st.train(config | {'backend': 'fsdp'}, Fit(), nproc=2)",
        "print(type(result) is st.Result, result.step, result.steps_trained, torch.equal(before, first[0].weight))",
        "st.load_weights(first, result.checkpoint)\ntorch.save(first.state_dict(), 'loaded.pt')",
    )
    assert "ddp on 2 rank(s)" in shown[2] and "step 3/6" in shown[2] and "step 4/6" not in shown[2]
    assert "fsdp on 2 rank(s)" in shown[4] and "step 6/6" in shown[4] and "warning" not in shown[4]
    for rank in (0, 1):
        for cell in (2, 4):
            assert f"native from rank {rank}\n" in shown[cell] and f"größe from rank {rank}\n" in shown[cell]
    assert shown[5] == "True 6 3 True\n"
    loaded = {f"net/{name}": value for name, value in torch.load(tmp_path / "loaded.pt").items()}
    assert distance(loaded, plain_weights()) < 1e-6


@pytest.mark.full
def test_a_notebook_is_interrupted_and_then_shows_a_ranks_exception(tmp_path, monkeypatch):
    interrupt = """
class Interrupt(st.Callback):
    def after_step(self, trainer):
        if trainer.step == 3 and trainer.is_main:
            os.killpg(os.getpgid(os.getppid()), 2)  # as Jupyter does

st.train(config | {"callbacks": ["__main__:Watch", "__main__:Interrupt"]}, Fit, nproc=2)
"""
    fail = """
class Diverged(ArithmeticError):
    pass

class Failing(Fit):
    def loss(self, batch, ctx):
        if os.environ["RANK"] == "1":
            raise Diverged("too far")  # the line
        return super().loss(batch, ctx)

st.train(config, Failing, nproc=2)
"""
    shown = executed(tmp_path, monkeypatch, DATA + TASK + ENDLESS, interrupt, fail, "print(1)", allow_errors=True)
    assert "Stopping after this step" in shown[1] and "KeyboardInterrupt" in shown[1]
    assert_saved_once(tmp_path)
    error = shown[2][shown[2].index("Diverged\n") :]
    assert "on rank 1" in error and 'raise Diverged("too far")  # the line' in error
    assert shown[3] == "1\n"


def test_standard_input_after_training_alone_gets_a_ranks_exception_and_keeps_its_state(tmp_path):
    program = """
import pickle, random, signal, numpy, psutil

class Diverged(ArithmeticError):
    def __init__(self, step, rank):
        super().__init__(f"step {step} on {rank}")
        self.step = step

class Fail(st.Callback):
    def after_step(self, trainer):
        if trainer.step == 4 and not trainer.is_main:
            raise Diverged(trainer.step, os.environ["RANK"])

def state():
    generators = pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()))
    return generators, dict(os.environ), [signal.getsignal(number) for number in range(1, 32)]

st.train(config | {"backend": "fsdp", "stop_at_step": 2}, Fit)
assert torch.distributed.is_initialized()
first = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
before = state()
try:
    st.train(config | {"callbacks": ["__main__:Fail"]}, Fit, nproc=2)
except Diverged as error:
    print("caught", type(error) is Diverged, error, error.step)
assert state() == before
assert not psutil.Process().children()
"""
    output = python(tmp_path, "-", input=DATA + TASK + program)
    assert "caught True step 4 on 1 4\n" in output and "was trained by the task" not in output
    assert newest(tmp_path / "run").name == "step-00000004"


@pytest.mark.full
@pytest.mark.parametrize("how", ["script", "command", "imported", "beside", "in a function"])
def test_the_callers_code_runs_once_and_its_task_keeps_its_name(how, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    calls = """
print("the script runs")
st.train(config | {"stop_at_step": 2}, Fit, nproc=2)
st.train(config | {"loader": {"workers": 0}}, Fit)  # a forked worker would wait for an import in progress
"""
    program = DATA + TASK + calls
    if how == "beside":
        (project / "fitting.py").write_text(DATA + TASK)
        program = "from fitting import *\n" + calls
    if how == "in a function":
        program = "def main():\n" + "".join(f"    {line}\n" for line in program.splitlines()) + "main()"
        program = program.replace('"workers": 1', '"workers": 0')  # a worker can't send a local class's instances
    (project / "train.py").write_text(program)
    arguments = {"command": ["-c", program], "imported": ["-c", "import project.train"]}.get(how, ["project/train.py"])
    output = python(tmp_path, *arguments)
    assert output.count("the script runs") == 1 and "warning" not in output
    assert distance(weights(tmp_path / "run"), plain_weights()) < 1e-6


@pytest.mark.full
@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
def test_every_backend_gives_the_plain_loops_weights(backend, tmp_path):
    job = LanguageModel()
    config = config_for(job, tmp_path, backend)
    if backend == "auto":
        config["micro_batch_size"] = "auto"
    result = st.train(config, JobTask(job), nproc=2)
    assert result.checkpoint == newest(tmp_path) and stored(result.checkpoint)[0]["layout"]["ranks"] == 2
    assert distance(weights(tmp_path), plain_loop(job)[0]) < 1e-6


@pytest.mark.full
def test_the_configs_task_and_functions_reach_the_ranks(tmp_path):
    optimizer = {"lr": 0.5, "schedule": lambda step, total: 1 / (1 + step)}
    st.train(toy.config(tmp_path, steps=3, optimizer=optimizer), nproc=2)
    assert [row["net/lr"] for row in rows(tmp_path)] == pytest.approx([0.5, 0.25, 0.5 / 3])


@pytest.mark.full
def test_task_args_are_checked_against_annotations_that_are_text(tmp_path):
    cell = "class Sized(Toy):\n def __init__(self, width: 'int | None', home: 'Path' = None): pass"
    exec(cell, names := {"__name__": "__main__", "Toy": toy.Toy, "Path": type(tmp_path)})
    with pytest.raises(st.UsageError, match=r"task_args\.width: should be a valid integer"):
        st.train(toy.config(tmp_path, task_args={"width": "wide"}), names["Sized"], nproc=2)


@pytest.mark.full
def test_the_manuals_example_runs(tmp_path):
    python(tmp_path, "-c", examples_in("docs/notebooks.md", "python"))
    assert newest(tmp_path / "runs/first").name == "step-00000200"


@pytest.mark.full
@pytest.mark.parametrize("where", ["callback", "loss", "example", "models", "auto: search", "auto: training"])
def test_a_ranks_exception_keeps_its_class(where, tmp_path):
    import optuna

    class Pruned(optuna.TrialPruned):
        pass

    def fail(place):
        if place == where and os.environ["RANK"] == "1":
            raise Pruned(f"in {place}")

    class Examples(list):
        def __getitem__(self, index):
            fail("example")
            return super().__getitem__(index)

    class Prune(st.Callback):
        def after_step(self, trainer):
            fail("callback")
            fail("auto: training")

    class Failing(toy.Toy):
        def models(self):
            fail("models")
            return super().models()

        def data(self):
            return {"train": st.Data(Examples(toy.examples(20)))}

        def callbacks(self):
            return [Prune()]

        def loss(self, batch, ctx):
            fail("loss")
            fail("auto: search")
            return super().loss(batch, ctx)

    config = toy.config(tmp_path, micro_batch_size="auto" if "auto" in where else 2)
    with pytest.raises(Pruned, match=f"in {where}") as raised:
        st.train(config, Failing, nproc=2)
    assert 'raise Pruned(f"in {place}")' in str(raised.value.__cause__)


@pytest.mark.full
@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was ended by SIGKILL"),
        (lambda: sys.exit(0), r"rank 1 called sys.exit\(0\)"),
        (lambda: os._exit(0), "rank 1 exited with the code 0"),
        (lambda: time.sleep(1000), "No progress"),
    ],
    ids=["killed", "sys.exit", "os._exit", "hangs"],
)
def test_a_rank_that_ends_in_a_step_is_named(end, message, tmp_path):
    class Ending(toy.Toy):
        def loss(self, batch, ctx):
            if ctx.step == 2 and os.environ["RANK"] == "1":
                end()
            return super().loss(batch, ctx)

    with pytest.raises(st.ScaletrainError, match=message):
        st.train(toy.config(tmp_path, watchdog={"seconds": 20}), Ending, nproc=2)


@pytest.mark.parametrize(
    ("send", "number", "changes", "said"),
    [
        (os.killpg, signal.SIGINT, {}, "raised KeyboardInterrupt"),
        pytest.param(os.kill, signal.SIGINT, {}, "raised KeyboardInterrupt", marks=pytest.mark.full),
        pytest.param(os.killpg, signal.SIGINT, {"micro_batch_size": "auto"}, "raised Key", marks=pytest.mark.full),
        pytest.param(os.kill, signal.SIGTERM, {}, "returned SIGTERM", marks=pytest.mark.full),
        pytest.param(os.killpg, signal.SIGUSR1, {}, "returned SIGUSR1", marks=pytest.mark.full),
    ],
)
def test_a_signal_to_the_caller_saves_once(send, number, changes, said, tmp_path):
    with endless(tmp_path, changes=f"config |= {changes}") as caller:
        send(caller.pid, number)
    output = (tmp_path / "output").read_text()
    assert said in output and "Traceback" not in output
    assert_saved_once(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(("number", "said"), [(signal.SIGINT, "raised Key"), (signal.SIGTERM, "returned SIGTERM")])
def test_a_signal_while_the_ranks_start_is_not_lost(number, said, tmp_path):
    with endless(tmp_path, until="started") as caller:
        os.killpg(caller.pid, number)
    output = (tmp_path / "output").read_text()
    assert said in output and "Traceback" not in output


@pytest.mark.full
def test_a_second_interrupt_ends_ranks_that_are_stuck(tmp_path):
    with endless(tmp_path, "stuck") as caller:
        os.killpg(caller.pid, signal.SIGINT)
        wait_until(lambda: "Stopping after this step" in (tmp_path / "output").read_text())
        time.sleep(0.2)  # or it would count as the first one's echo
        os.killpg(caller.pid, signal.SIGINT)
    assert "raised KeyboardInterrupt" in (tmp_path / "output").read_text()
    assert not (tmp_path / "saves").exists()


@pytest.mark.full
@pytest.mark.parametrize("until", ["started", "training"])
def test_no_rank_or_worker_outlives_a_killed_caller(until, tmp_path):
    with endless(tmp_path, "stuck", until=until) as caller:
        caller.kill()
    assert caller.returncode == -signal.SIGKILL


@pytest.mark.full
def test_a_terminal_shows_the_progress_bar(tmp_path):
    sized = "import termios, fcntl, struct; fcntl.ioctl(2, termios.TIOCSWINSZ, struct.pack('4H', 24, 120, 0, 0))"
    (tmp_path / "train.py").write_text(sized + DATA + TASK + "st.train(config, Fit, nproc=2)")
    output = python(tmp_path, "-c", "import pty, sys; pty.spawn([sys.executable, 'train.py'])", input="")
    assert "100%" in output and "step 6/6" not in output


@pytest.mark.full
def test_one_task_of_a_slurm_job_starts_its_own_ranks(tmp_path, monkeypatch):
    job = {"JOB_ID": "7", "NTASKS": "4", "PROCID": "0", "LOCALID": "0", "STEP_NUM_TASKS": "1", "STEP_ID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    squeue = tmp_path / "squeue"
    squeue.write_text("#!/bin/sh\necho 0:00\n")
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    result = st.train(toy.config(tmp_path / "run"), nproc=2)
    assert result.interrupted == "SLURM time limit"
    assert json.loads((result.checkpoint / "manifest.json").read_text())["layout"]["ranks"] == 2
