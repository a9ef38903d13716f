"""Jobs on a real two-node SLURM."""

import json
import re
import subprocess
import time

import pytest
from thinning import thinned

import scaletrain as st
from harness import ROOT, checkpoints, distance, weights
from namespaces import Slurm, require
from scaletrain.cli import main
from scaletrain.cluster.port import free_port
from scaletrain.config.environment import first_host
from scaletrain.config.units import parse_duration
from scripted import assert_finished, assert_saved_at, config_file, settings, until

slow = pytest.mark.slow
pytestmark = pytest.mark.xdist_group("slurm")  # two clusters would share their cgroups


@pytest.fixture(scope="module")
def cluster():
    require("slurmctld", "slurmd", "munged", "sbatch", "ip", "nsenter")
    yield (started := Slurm())
    started.close()


@pytest.fixture
def slurm(cluster, tmp_path):
    yield cluster
    cluster.cancel_all()
    print(logs(tmp_path))


def logs(folder):
    return "".join(path.read_text() for path in folder.rglob("*.log"))


def submit(slurm, file, *options, nodes=2, gpus=2):
    output = slurm.run("scaletrain", "submit", file, "--nodes", nodes, "--gpus-per-node", gpus, "--time", 30, *options)
    return re.search(r"job (\d+)", output)[1]


def template(slurm, name, file, *options):
    where = [f"--chdir={file.parent}", f"--output={file.parent}/job.log"]
    return slurm.run("sbatch", "--parsable", *where, *options, ROOT / f"launch/{name}.sbatch", file).strip()


def at_step(slurm, folder, step, *command):
    until((folder / f"at-{step}-0").exists)
    slurm.run(*command)
    time.sleep(2)  # for the signal to pass the daemons and the launchers
    (folder / f"go-{step}").touch()


@slow
@pytest.mark.parametrize("backend", thinned(["ddp", "fsdp", "zero3"], ["ddp"]))
def test_a_job_is_pre_empted_twice_and_ends_at_the_right_weights(slurm, tmp_path, backend):
    """Once by the warning of its time limit, and once by a more urgent job. Each backend takes another script."""
    file = config_file(tmp_path, backend, [[1, 0, "wait"], [3, 0, "wait"]], loader={"workers": 1})
    if backend == "ddp":
        job = submit(slurm, file)
        file.write_text("the frozen copy is what runs")
    else:
        job = template(slurm, "launcher-per-node" if backend == "fsdp" else "task-per-rank", file)
    at_step(slurm, tmp_path, 1, "scancel", "--signal=TERM", job)
    urgent = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"]
    at_step(slurm, tmp_path, 3, "sbatch", *urgent)
    ended = slurm.ended(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "2")
    # Flags are read a step late, but at once in the first step of a start, which the second signal falls in.
    assert checkpoints(tmp_path / "run") == ["step-00000003", "step-00000004", "step-00000006"]
    assert logs(tmp_path).count(f"backend        {backend} on 4 rank(s)") == 3
    assert_finished(tmp_path)


@slow
def test_scancel_saves_and_stays_cancelled_and_odd_text_stays_text(slurm, tmp_path):
    odd = "a b'c\"$(touch made)`touch made`%j#\n#SBATCH --hold"
    file = config_file(tmp_path, events=[[1, 0, "wait"]])
    sets = [f"--set=output_dir={tmp_path / odd}", f"--set=task_args.note={odd}"]
    job = submit(slurm, file, *sets, "--launcher=srun", '--job-name=my "job" #1 $HOME', gpus=1)
    assert slurm.run("squeue", "-h", "-j", job, "-o", "%j") == 'my "job" #1 $HOME\n'
    at_step(slurm, tmp_path, 1, "scancel", job)
    ended = slurm.ended(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0")
    assert checkpoints(tmp_path / odd) == ["step-00000003"] and "Stopped by SIGTERM" in logs(tmp_path / odd)
    assert_saved_at(tmp_path / odd, 3)
    assert json.loads((tmp_path / odd / "config.json").read_text())["task_args"]["note"] == odd
    assert not [*tmp_path.rglob("made"), *slurm.folder.rglob("made")]


@slow
@pytest.mark.full
def test_two_jobs_share_a_node_and_neither_a_hang_nor_a_start_without_progress_requeues(slurm, tmp_path):
    (stuck := tmp_path / "stuck").mkdir()
    (idle := tmp_path / "idle").mkdir()
    files = [config_file(stuck, events=[[2, 1, "hang"]], watchdog={"seconds": 4}), config_file(idle, max_minutes=1e-6)]
    numbers = [submit(slurm, file, "--launcher=srun", "--sbatch=--nodelist=n1", nodes=1) for file in files]
    assert [(job["JobState"], job["Restarts"]) for job in map(slurm.ended, numbers)] == [("FAILED", "0")] * 2
    assert "rank 1 on n1: is stuck in act()" in logs(stuck) and "made no progress" in logs(idle)


@slow
@pytest.mark.full
def test_bare_srun_stops_before_the_end_of_its_job(slurm, tmp_path):
    """Nothing sends a signal here. Steps of 8 s would overrun the minute."""
    file = config_file(tmp_path, events=[[step, 0, 8.0] for step in range(9)], steps=9)
    output = slurm.run("srun", "--nodes=2", "--ntasks=2", "--time=1", "scaletrain", "train", file)
    assert "ddp on 2 rank(s)" in output and "Stopped by SLURM time limit" in output
    (saved,) = checkpoints(tmp_path / "run")
    steps_left = 9 - int(saved.removeprefix("step-"))
    assert st.train(settings(tmp_path, steps=9)).steps_trained == steps_left > 0
    st.train(settings(tmp_path / "whole", steps=9))
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "whole/run")) < 1e-5


def test_a_run_stops_before_the_end_that_slurm_gives(tmp_path, monkeypatch):
    """The only squeue here is a script. Where that fails, the job's environment says when it ends."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time())))
    squeue = tmp_path / "squeue"
    squeue.touch(0o755)
    for answer, reason in [("exit 1", "SLURM time limit"), ("echo 0:00", "SLURM time limit"), ("echo 1:00:00", None)]:
        squeue.write_text(f"#!/bin/sh\n{answer}\n")
        assert st.train(settings(tmp_path)).interrupted == reason
    assert_finished(tmp_path)


def dry_run(capsys, file, *options):
    code = main(["submit", str(file), "--nodes=2", "--gpus-per-node=h100:4", "--time=2:00:00", "--dry-run", *options])
    return code, "".join(capsys.readouterr())


def test_a_dry_run_prints_the_script_and_writes_nothing(tmp_path, capsys):
    code, script = dry_run(capsys, config_file(tmp_path), "--partition=big", "--account=lab", "--sbatch=--exclusive")
    wanted = [
        "--nodes=2",
        "--gpus-per-node=h100:4",
        "--time=2:00:00",
        "--partition=big",
        "--account=lab",
        "--exclusive",
    ]
    assert code == 0 and all(f"\n#SBATCH {option}\n" in script for option in wanted)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=stepz=1", "Did you mean 'steps'"),
        ("--set=optimizer.momentun=1", "Did you mean 'momentum'"),
        ("--set=task=nowhere.py:Task", "no file"),
        ("--time=2h", "--time should look like"),
        ("--nodes=0", "--nodes should be 1 or more"),
        ("--ranks-per-node=5", "each rank needs one"),
        ("--warn-seconds=7200", "leaves no time"),
        ("--sbatch=--no-requeue", "which the job depends on"),
    ],
)
def test_mistakes_are_found_before_queueing(tmp_path, capsys, option, message):
    code, output = dry_run(capsys, config_file(tmp_path), option)
    assert code == 2 and message in output


def test_all_scripts_pass_shellcheck(tmp_path, capsys):
    require("shellcheck", root=False)
    for launcher in ("accelerate", "srun"):
        script = dry_run(capsys, config_file(tmp_path), f"--launcher={launcher}", "--set=output_dir=a b\nc")[1]
        (tmp_path / f"{launcher}.sh").write_text(script)
    scripts = [*tmp_path.glob("*.sh"), *ROOT.glob("launch/*.sh"), *ROOT.glob("launch/*.sbatch"), ROOT / ".ci/run"]
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_slurms_notations():
    times = {"90": 5400, "1:30": 90, "1:02:03": 3723, "2-3": 183600, "2-3:04": 183840, "1-00:00:01": 86401, "1h": None}
    assert {text: parse_duration(text) for text in times} == times
    hosts = {"n1": "n1", "a,b": "a", "gpu[03-05,9],cpu1": "gpu03", "r[1-2]n[07,9]": "r1n07", "x7,y[1,2]": "x7"}
    assert {text: first_host(text) for text in hosts} == hosts
    assert free_port(7) != free_port(8)
