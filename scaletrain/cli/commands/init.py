"""Start a project: a small working task, its config, the schema for editors and a SLURM batch script."""

import argparse
import io
import json
import os
import shlex
import sys
from pathlib import Path

from scaletrain.config.reference.json_schema import schema_text
from scaletrain.config.schema import SCHEMA_KEY
from scaletrain.errors import UsageError, explained
from scaletrain.launch.slurm import Job

_TASK = """import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st


class Classify(st.Task):
    def __init__(self, width: int = 64):  # receives "task_args"
        self.width = width

    def models(self):
        return {"net": st.Model(lambda: nn.Sequential(nn.Linear(16, self.width), nn.ReLU(), nn.Linear(self.width, 4)))}

    def data(self):  # any torch dataset; every rank returns all of it
        return {"train": st.Data([{"x": x, "y": x[:4].argmax()} for x in torch.randn(4000, 16)])}

    def loss(self, batch, ctx):  # the mean over this micro-batch
        logits = ctx.models["net"](batch["x"])
        ctx.log(accuracy=(logits.argmax(1) == batch["y"]).float().mean())
        return F.cross_entropy(logits, batch["y"])
"""
_CONFIG = {
    "task": "task.py:Classify",
    "task_args": {"width": 64},
    "output_dir": "runs/first",
    "backend": "ddp",
    "precision": "auto",
    "steps": 300,
    "batch_size": 64,
    "micro_batch_size": 16,
    "validation_split": 0.1,
    "optimizer": {"type": "AdamW", "lr": 0.01, "schedule": {"type": "cosine", "warmup_steps": 20}},
    "checkpoint": {"every_steps": 100},
    "eval": {"every_steps": 100},
    "log": {"every_steps": 50},
}
_SCHEMA_FILE = "scaletrain.schema.json"
_SBATCH_OPTIONS = [
    "--nodes=1",
    "--ntasks-per-node=2",
    "--gpus-per-node=2",
    "--cpus-per-task=4",
    "--time=12:00:00",
    "--signal=TERM@120",
    "--requeue",
    "--open-mode=append",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--format", choices=["json", "yaml"], default="json", help="of the config; default: json")


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.folder
    config_name = f"config.{arguments.format}"
    job = Job(
        options=_SBATCH_OPTIONS,
        setup=[],
        python=sys.executable,
        working_folder=folder.absolute(),
        folder=folder.absolute(),
        ranks_per_node=2,
        max_restarts=0,
        through_accelerate=False,
        config_name=config_name,
    )
    files = {
        "task.py": _TASK,
        config_name: _config_text(arguments.format),
        _SCHEMA_FILE: schema_text(),
        "train.sbatch": job.script(),
    }
    for name in files:
        if os.path.lexists(folder / name):
            raise UsageError(f"{folder / name} exists, and nothing is overwritten. Name another folder.")
    with explained(f"write to {folder}", UsageError):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_bytes(os.fsencode(text))
    print(f"Wrote {', '.join(files)}. Next:")
    print(f"  cd {shlex.quote(str(folder))}")
    print(f"  scaletrain train {config_name}")
    print(f"  scaletrain train {config_name} --nproc 2 --set backend=fsdp --set steps=600")
    print("  sbatch train.sbatch")
    return 0


def _config_text(file_format: str) -> str:
    """The config, with the line that leads an editor to the schema."""
    if file_format == "json":
        return json.dumps({SCHEMA_KEY: f"./{_SCHEMA_FILE}"} | _CONFIG, indent=2) + "\n"

    from ruamel.yaml import YAML

    text = io.StringIO()
    YAML().dump(_CONFIG, text)
    return f"# yaml-language-server: $schema=./{_SCHEMA_FILE}\n{text.getvalue()}"
