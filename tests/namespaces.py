"""Hosts and a real SLURM, in namespaces of their own that reach nothing else."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from scripted import ENVIRONMENT, until


def require(*programs, root=True):
    """CI sets SCALETRAIN_TEST_CLUSTER, so that nothing is skipped there."""
    missing = [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    reason = f"needs {', '.join(missing)}" if missing else None
    if root and not reason and subprocess.run(["unshare", "--net", "--mount", "--uts", "true"]).returncode:
        reason = "needs root, to make namespaces"
    if reason:
        (pytest.fail if os.environ.get("SCALETRAIN_TEST_CLUSTER") else pytest.skip)(reason)


class Host:
    def __init__(self, name, hosts, folder):
        (file := folder / f"hosts-{name}").write_text(f"127.0.0.1 localhost\n{hosts}\n")
        # getaddrinfo finds nothing while 127.0.0.1 is the only address.
        script = (
            'ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname "$0" && mount --bind "$1" /etc/hosts'
        )
        words = ["unshare", "--net", "--mount", "--uts", "sh", "-c", f"{script} && echo ready && exec cat", name, file]
        self.holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == b"ready\n"
        self.enter = ["nsenter", "--target", str(self.holder.pid), "--net", "--mount", "--uts", f"--wd={folder}"]

    def run(self, *words, env=ENVIRONMENT, check=True):
        result = subprocess.run([*self.enter, *map(str, words)], capture_output=True, text=True, env=env, timeout=200)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout

    def close(self):
        self.holder.communicate()


def two_hosts(folder):
    """Each maps its own name to loopback, as Debian does."""
    one, two = Host("one", "127.0.1.1 one\n10.77.0.2 two", folder), Host("two", "127.0.1.1 two\n10.77.0.1 one", folder)
    one.run("ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", two.holder.pid)
    for number, host in enumerate((one, two), 1):
        host.run("ip", "address", "add", f"10.77.0.{number}/24", "dev", "cable")
        host.run("ip", "link", "set", "cable", "up")
    return one, two


SLURM_CONF = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=5
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
SlurmctldLogFile={0}/slurmctld.log
SlurmdLogFile={0}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname=n1 NodeAddr=127.0.0.11 Port=6821 CPUs=16 Gres=gpu:4
NodeName=n2 NodeHostname=n2 NodeAddr=127.0.0.12 Port=6822 CPUs=16 Gres=gpu:4
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    """Two nodes. Their GPUs exist for the scheduler alone, so jobs ask for them as usual and run on the CPU."""

    def __init__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.host = Host("head", "127.0.0.1 head\n127.0.0.11 n1\n127.0.0.12 n2", folder)
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
        version = "v1" if Path("/sys/fs/cgroup/freezer").exists() else "v2\nIgnoreSystemd=yes"
        (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/{version}\n")
        for number in range(4):
            os.mkfifo(folder / f"gpu{number}")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (key := folder / "munge.key").write_bytes(os.urandom(128))
        key.chmod(0o600)
        self.environment = ENVIRONMENT | {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        self.environment["PATH"] += ":/usr/sbin"
        self.daemons = []
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        self.daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists, 20)
        self.daemon("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            self.daemon("unshare", "--uts", "sh", "-c", 'hostname "$0" && exec slurmd -D -N "$0"', node)
        until(lambda: self.run("sinfo", "-h", "-p", "usual", "-o", "%D %T", check=False) == "2 idle\n", 60)

    def daemon(self, *words):
        with (self.folder / "daemons.log").open("a") as log:
            self.daemons.append(
                subprocess.Popen([*self.host.enter, *words], env=self.environment, stdout=log, stderr=log)
            )

    def run(self, *words, check=True):
        return self.host.run(*words, env=self.environment, check=check)

    def job(self, number):
        words = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def ended(self, number):
        until(lambda: self.job(number)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), 200)
        return self.job(number)

    def cancel_all(self):
        self.run("scancel", "--user", "root")
        until(lambda: not self.run("squeue", "--noheader"), 90)

    def close(self):
        for daemon in reversed(self.daemons):
            daemon.terminate()
            daemon.wait()
        self.host.close()
        shutil.rmtree(self.folder)
