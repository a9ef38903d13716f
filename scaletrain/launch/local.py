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
from scaletrain.launch.signals import death_message
from scaletrain.launch.variables import host_defaults


def launch(ranks: int, command: list[str], restarts: int, environment: dict[str, str]) -> int:
    """Run `scaletrain <command>` on `ranks` ranks, and return the exit code of the one that failed first."""
    for name, value in host_defaults(ranks).items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")  # the launcher would kill a save after 30 s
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
            print(f"error: {death_message(rank, code)}", file=sys.stderr)
    return max(1, *codes.values())
