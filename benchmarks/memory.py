"""Peak memory for each rank above the bare process, building included, under fp32 AdamW.

By default, for 102M parameters in 8 blocks. With --large, about 500M are loaded from a file, trained, saved, resumed
and exported.
"""

import argparse
import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

import scaletrain as st
from common import start_ranks
from scaletrain.cli import main as command
from scaletrain.distributed.world import World
from scaletrain.recipes.gpt import GPT, Block, Transformer

MIB = 2**20


def shape(large: bool) -> dict[str, int]:
    return {"layers": 18 if large else 8, "heads": 8, "width": 1536 if large else 1024, "context": 64}


class Measured(GPT):
    def __init__(self, weights: Path | None) -> None:
        super().__init__(**shape(weights is not None))
        self.weights = weights

    def models(self) -> dict[str, st.Model]:
        return {"gpt": st.Model(self.build, blocks=[Block], meta=self.weights is not None, weights=self.weights)}

    def data(self) -> dict[str, st.Data]:
        self.loaded = 0
        return {"train": super().data()["train"]}

    def train_step(self, step: st.Step) -> None:
        self.loaded = self.loaded or peak()
        super().train_step(step)


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def train(options: argparse.Namespace) -> None:
    start_ranks(options.ranks)
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    world = World()
    import torch._dynamo  # the libraries' own memory is part of the bare process
    import torch.distributed.fsdp

    if "zero" in options.backend:
        from scaletrain.backends.zero.startup import import_deepspeed

        import_deepspeed(world)
    bare, task = (
        psutil.Process().memory_info().rss,
        Measured(options.folder / "start.safetensors" if options.large else None),
    )
    config = {"output_dir": options.folder / options.backend, "backend": options.backend, "steps": options.steps}
    st.train(config | {"batch_size": world.size, "checkpoint": {"keep": 1}}, task)
    on_device = torch.cuda.max_memory_allocated() if world.device.type == "cuda" else 0
    figures = [max(world.all_gather(size)) / MIB for size in (peak() - bare, task.loaded - bare, on_device)]
    if world.is_main:
        print(json.dumps(figures))


def export(options: argparse.Namespace) -> None:
    import scaletrain.checkpoint.weights.export  # noqa: F401

    bare = psutil.Process().memory_info().rss
    assert command(["export", str(options.folder / options.backend), str(options.folder / "export")]) == 0
    print(json.dumps([(peak() - bare) / MIB]))


def write(options: argparse.Namespace) -> None:
    model = Transformer(**shape(True))
    save_file(dict(model.named_parameters()), options.folder / "start.safetensors")
    print("[]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--backends", help="separated by commas")
    for hidden, kind in {"phase": str, "backend": str, "folder": Path, "steps": int}.items():
        parser.add_argument(f"--{hidden}", type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.phase:
        return {"train": train, "export": export, "write": write}[options.phase](options)

    def measure(phase: str, backend: str = "", steps: int = 0) -> list[float]:  # each in fresh processes
        words = [f"--phase={phase}", f"--backend={backend}", f"--steps={steps}", f"--folder={scratch}"]
        output = subprocess.check_output([sys.executable, __file__, *sys.argv[1:], *words], text=True, env=os.environ)
        return json.loads(output.splitlines()[-1])

    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in Transformer(**shape(options.large)).parameters())
    print(f"{size / 1e6:.0f}M parameters, {4 * size / MIB:,.0f} MiB of weights; worst of {options.ranks} ranks")
    with tempfile.TemporaryDirectory() as scratch:
        if options.large:
            measure("write")
        for backend in (options.backends or ("fsdp,zero3" if options.large else "ddp,fsdp,zero3")).split(","):
            for title, steps in {"loaded": 2, "resumed": 3}.items() if options.large else [("built", 3)]:
                most, loaded, on_device = measure("train", backend, steps)
                share = f"{most * MIB / size:.1f} bytes a parameter"
                gpu = f"; {on_device:,.0f} on the GPU" * bool(on_device)
                print(
                    f"{backend}: {loaded:,.0f} once {title}, {most:,.0f} at most, {share}{gpu}",
                    flush=True,
                )
            if options.large:
                print(f"{backend}: {measure('export', backend)[0]:,.0f} to export", flush=True)


if __name__ == "__main__":
    main()
