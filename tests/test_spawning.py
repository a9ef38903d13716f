"""The parts of `st.train(nproc=N)`: its argument, what the ranks are sent, and the exceptions that come back."""

import importlib.util
import os
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import scaletrain as st
import toy
from scaletrain.launch.spawn import failures
from scaletrain.launch.spawn.failures import failure_of
from scaletrain.launch.spawn.launcher import spawn
from scaletrain.launch.spawn.pickling import pack
from scaletrain.launch.spawn.settings import ProcessSettings


@pytest.mark.parametrize("nproc", [0, -1, True, False, 2.5, "2", "auto"])
def test_nproc_is_a_count(nproc, tmp_path):
    with pytest.raises(st.UsageError, match=f"whole number of 1 or more, not {nproc!r}"):
        st.train(toy.config(tmp_path / "run"), nproc=nproc)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("nproc", [1, np.int64(1)])
def test_one_rank_is_this_process(nproc, tmp_path):
    processes = set()
    task = toy.variant(callbacks=lambda self: processes.add(os.getpid()) or [])
    assert st.train(toy.config(tmp_path, steps=1), task, nproc=nproc).step == 1
    assert processes == {os.getpid()}


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "4", "RANK": "1", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"},
        {"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"},
    ],
)
def test_a_launched_rank_starts_no_ranks(variables, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(st.UsageError, match=r"already one of 4\. Leave nproc out"):
        st.train(toy.config(tmp_path), nproc=2)


def test_more_ranks_than_gpus_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(st.UsageError, match=r"nproc is 3, .* sees 2\. Use nproc=2"):
        st.train(toy.config(tmp_path), nproc=3)


def holding(**attributes):
    task = toy.Toy()
    vars(task).update(attributes)
    return task


def defined(source):
    """The class Fit of a notebook's cell."""
    exec(source, names := {"__name__": "__main__", "Toy": toy.Toy, "threading": threading})
    return names["Fit"]


def closing_over(stream):
    return holding(examples=lambda: stream)


@pytest.mark.parametrize(
    ("task", "named"),
    [
        (holding(lock=threading.Lock()), r"task\.lock \(lock\)"),
        (holding(sets={"a": [1, (x for x in "ab")]}), r"task\.sets\['a'\]\[1\] \(generator\)"),
        (holding(net=nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))), r"task\.net \(ParametrizedLinear\)"),
        (closing_over(x for x in "ab"), r"variable stream \(generator\)"),
        (defined("class Fit(Toy):\n guard = threading.Lock()"), r"Fit\.guard \(lock\)"),
        (
            defined("guard = threading.Lock()\nclass Fit(Toy):\n def data(self): return [guard for _ in 'a']"),
            r"Fit\.data's global guard \(lock\)",
        ),
    ],
)
def test_what_cant_be_pickled_is_named(task, named, tmp_path):
    with pytest.raises(st.UsageError, match=rf"(?s){named} can't be pickled.*Create it where it is used"):
        st.train(toy.config(tmp_path / "run"), task, nproc=2)
    assert not (tmp_path / "run").exists()


def test_a_file_in_the_config_is_named(tmp_path):
    with open(tmp_path / "log", "w") as log, pytest.raises(st.UsageError, match=r"config\.task_args\['log'\]"):
        st.train(toy.config(tmp_path / "run", task_args={"log": log}), nproc=2)


def test_views_of_a_tensor_send_it_once():
    whole = torch.zeros(500, 1000)
    assert len(pack({"rows": list(whole)}).content) < 1.1 * whole.nbytes


def addresses_listened_on(process):
    return {entry.laddr for entry in process.net_connections() if entry.status == "LISTEN"}


@pytest.mark.slow
def test_ranks_get_torchruns_variables_and_the_callers_definitions(tmp_path, monkeypatch, capsys):
    (tmp_path / "off_path.py").write_text(
        "import functools, torch\n"
        "@functools.cache\n"
        "def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)\n"
        "class Holder:\n"
        "    @functools.cached_property\n"
        "    def value(self): return fibonacci(10), torch.backends.cudnn.benchmark, torch.ones(1).dtype\n"
    )
    spec = importlib.util.spec_from_file_location("off_path", tmp_path / "off_path.py")
    monkeypatch.setitem(sys.modules, "off_path", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["off_path"])
    for name, value in {"WORLD_SIZE": "1", "RANK": "0", "MASTER_PORT": "1", "OMP_NUM_THREADS": "3"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_default_dtype(torch.float64)
    try:
        settings = ProcessSettings()
    finally:
        torch.set_default_dtype(torch.float32)

    def work(holder):
        settings.apply()
        torch.distributed.init_process_group("gloo")
        print(f"hello from {torch.distributed.get_rank()}")
        gathered = [None, None]
        torch.distributed.all_gather_object(gathered, (dict(os.environ), holder))  # with plain pickle
        listening = addresses_listened_on(psutil.Process().parent())
        torch.distributed.destroy_process_group()
        return [variables for variables, _ in gathered], gathered[1][1].value, sys.argv, listening

    earlier = addresses_listened_on(psutil.Process())  # a run of an earlier test may have left its process group
    environments, value, arguments, listening = spawn(work, 2, holder=sys.modules["off_path"].Holder())
    assert value == (55, True, torch.float64) and arguments == sys.argv
    assert sorted(capsys.readouterr().out.splitlines()) == ["hello from 0", "hello from 1"]
    for rank, variables in enumerate(environments):
        expected = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
        expected |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "2")
        expected |= {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "3"}
        assert expected.items() <= variables.items() and variables["TORCHELASTIC_RUN_ID"]
        assert ("127.0.0.1", int(variables["MASTER_PORT"])) in listening - earlier
    assert not (listening - earlier) & addresses_listened_on(psutil.Process())


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(
    ("end", "kind", "message"),
    [(lambda: 1 / 0, ZeroDivisionError, "division"), (lambda: os._exit(1), st.ScaletrainError, "rank 1 exited")],
)
def test_a_failure_before_the_rendezvous_leaves_no_rank_waiting(end, kind, message):
    def work():
        if os.environ["RANK"] == "1":
            end()
        torch.distributed.init_process_group("gloo")

    with pytest.raises(kind, match=message):
        spawn(work, 2)


@pytest.mark.slow
@pytest.mark.full
def test_what_a_rank_cant_unpickle_is_a_usage_error_in_any_thread():
    class Odd:
        def __reduce__(self):
            return int, ("x",)

    raised = []

    def call():
        with pytest.raises(st.UsageError, match="can't unpickle the task and the config: ValueError") as error:
            spawn(print, 2, end=Odd())
        raised.append(error)

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    assert raised


class TwoArguments(Exception):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at {step}")
        self.step = step


class Prefixing(Exception):
    def __init__(self, step):
        super().__init__(f"at step {step}")


class Locked(KeyError):
    def __init__(self):
        super().__init__("key")
        self.lock, self.step = threading.Lock(), 3


def carried(error, classes=()):
    try:
        raise error
    except BaseException:
        return failure_of(error).exception(1, classes)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("plain"),
        KeyError("key"),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        RuntimeError(threading.Lock()),
        st.UsageError("ours"),
        TwoArguments(3, 0.5),
        Prefixing(3),
        Locked(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_arrives_with_its_class_message_and_attributes(error):
    arrived = carried(error)
    assert type(arrived) is type(error) and str(arrived) == str(error)
    for name in ("step", "errno", "filename"):
        assert getattr(arrived, name, None) == getattr(error, name, None)
    assert "on rank 1" in str(arrived.__cause__) and "raise error" in str(arrived.__cause__)


def test_a_class_that_only_the_rank_has_arrives_as_a_namesake():
    class Missing(KeyError):
        pass

    arrived = carried(Missing("key"))
    assert isinstance(arrived, KeyError) and type(arrived).__name__ == "Missing" and str(arrived) == "'key'"


def test_the_callers_own_class_comes_back_and_not_a_later_one_of_its_name(monkeypatch):
    earlier, later, in_rank = (type("Diverged", (Exception,), {"__module__": "__main__"}) for _ in range(3))
    monkeypatch.setattr(sys.modules["__main__"], "Diverged", later, raising=False)
    monkeypatch.setattr(failures, "received_classes", [in_rank])
    assert type(carried(in_rank("far"), [earlier])) is earlier
