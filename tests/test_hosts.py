"""Two network namespaces as two hosts, under `accelerate launch --num_machines 2`."""

import time

import pytest

from harness import ROOT
from namespaces import require, two_hosts
from scripted import assert_finished, config_file, finish, start, until

pytestmark = pytest.mark.slow
LIMIT = 4


@pytest.fixture
def hosts(tmp_path):
    require("ip", "nsenter")
    yield (pair := two_hosts(tmp_path))
    for host in pair:
        host.close()


def launch(hosts, file, **environment):
    script = ["env", "-u", "GLOO_SOCKET_IFNAME", ROOT / "launch/multi-node.sh", "one", 2]
    return [start([*host.enter, *script, node, 1, file], **environment) for node, host in enumerate(hosts)]


@pytest.mark.full  # test_slurm.py also trains on two hosts
def test_each_fault_ends_the_job_with_its_cause_and_the_next_start_resumes(hosts, tmp_path):
    events = [[1, 1, "wait"], [2, 1, "SIGKILL"], [3, 1, "SIGSTOP"], [4, 1, "SIGKILL"]]
    saving = {"every_steps": 1, "background": False}
    file = config_file(tmp_path, "fsdp", events, watchdog={"seconds": LIMIT, "save_seconds": LIMIT}, checkpoint=saving)
    on_the_second_host = {1: "rank 0 on one: no answer", 2: "SIGKILL", 3: "rank 1 on two is frozen"}
    for step, cause in on_the_second_host.items():
        launchers = launch(hosts, file)
        until((tmp_path / f"at-{step}-1").exists)
        began = time.monotonic()
        if step == 1:
            hosts[1].run("ip", "link", "set", "cable", "down")
            (tmp_path / "go-1").touch()
        (first_code, first), (second_code, second) = (finish(launcher, LIMIT + 60) for launcher in launchers)
        print(f"ended after {time.monotonic() - began:.0f} s")
        assert first_code and second_code and time.monotonic() - began < LIMIT + 60
        assert "rank 1 on two: no answer" in first and cause in second
        assert step == 1 or f"at step {step - 1}," in first
        hosts[1].run("ip", "link", "set", "cable", "up")
    assert len(list(tmp_path.glob("run/failures/*-rank0.txt"))) == 3

    (first_code, first), (second_code, _) = map(finish, launch(hosts, file, MAX_RESTARTS="1"))
    assert (first_code, second_code) == (0, 0) and "at step 3," in first and "at step 4," in first
    assert_finished(tmp_path)
