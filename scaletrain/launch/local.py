"""Starts ranks on this machine through `accelerate launch`."""

import json
import logging
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.utils import patch_environment
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from scaletrain.cluster.port import free_local_port
from scaletrain.distributed.device import usable_cores


def launch(ranks: int, command: list[str], restarts: int, environment: dict[str, str]) -> int:
    """Run `scaletrain <command>` on `ranks` ranks, and return the exit code of the one that failed first."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")  # the launcher would kill a save after 30 s
    if "lo" in psutil.net_if_addrs():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # The failing rank has said what is wrong. The launcher's own report would bury that.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="scaletrain-") as scratch, patch_environment(**environment):
        # An explicit file keeps the user's default Accelerate config from choosing another backend or machine count.
        settings = Path(scratch, "accelerate.json")
        settings.write_text(json.dumps({"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU"}))
        # --multi_gpu is what starts several ranks, on CPUs too.
        flags = ["--config_file", str(settings), "--multi_gpu"]
        flags += ["--num_processes", str(ranks), "--num_machines", "1"]
        flags += ["--main_process_port", str(free_local_port())]
        flags += ["--log_dir", scratch, "--max_restarts", str(restarts)]
        flags += ["--module", "scaletrain"]
        try:
            launch_command(launch_command_parser().parse_args([*flags, *command]))
        except ChildFailedError as error:
            return _exit_code(error)
        except SignalException as error:
            return 128 + error.sigval
        finally:
            _kill_remaining_ranks()
    return 0


def _kill_remaining_ranks() -> None:
    """The launcher leaves them behind after a third Ctrl-C, say."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "LOCAL_RANK" in child.environ():
                child.kill()


def _exit_code(error: ChildFailedError) -> int:
    codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
    for rank, code in codes.items():
        if code < 0 and code != -signal.SIGTERM:  # SIGTERM is the launcher ending the others
            message = f"error: rank {rank} was ended by {signal.Signals(-code).name}."
            if code == -signal.SIGKILL:
                message += " It may have run out of memory."
            print(message, file=sys.stderr)
    return max(1, *codes.values())
