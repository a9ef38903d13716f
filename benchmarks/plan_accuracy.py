"""The planner's peak beside the measured one, and the cost of planning 70B parameters on 512 ranks.

On a CPU the measure is the peak above the bare process, with freed memory returned as a GPU would reuse it.
"""

import argparse
import math
import re
import resource
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from feature_tasks import FEATURES
from llama import Llama, Shape
from torch import nn

import scaletrain as st
from scaletrain.config.loading import load_config
from scaletrain.distributed.device import peak_memory, return_freed_memory
from scaletrain.distributed.world import World
from scaletrain.launch.subprocesses import run_in_subprocesses
from scaletrain.recipes.gpt import GPT
from scaletrain.trainer.assembly import assemble


class Stage(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU())


class Convolutional(st.Task):
    def __init__(self, width: int) -> None:
        self.width = width

    def models(self) -> dict[str, st.Model]:
        widths = [3, 8, 8, 16, 16, 32, 32, 64, 64, *[self.width] * 9]
        strides = [1, *[1, 2] * 4, 2, *[1] * 7]
        return {"net": st.Model(lambda: nn.Sequential(*map(Stage, widths, widths[1:], strides)), blocks=[Stage])}

    def data(self) -> dict[str, st.Data]:
        return {"train": st.Data(torch.randn(1, 3, 128, 128).expand(1000, -1, -1, -1))}

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        return F.softplus(ctx.models["net"](batch)).mean()


def transformer(task: type[GPT], settings: dict[str, Any]) -> tuple[Any, ...]:
    return 2, partial(task, None, 8, 8, 512, 128), partial(task, None, 2, 8, 64, 128), settings


# The micro-batch, the task, a tiny one that loads the same library code first, and the config's keys.
WORK = {
    "transformer": transformer(GPT, {}),
    "convolutional": (16, partial(Convolutional, 512), partial(Convolutional, 16), {}),
    **{name: transformer(*feature) for name, feature in FEATURES.items()},
}

# For context and tensor parallelism: the micro-batch, the model, and the config's keys.
LLAMAS = {
    "long": (1, Shape(layers=4, width=256, length=4096), {}),
    "wide": (2, Shape(layers=4, width=1024, length=256), {}),
    "few-keys": (6, Shape(layers=4, width=256, length=512, key_value_heads=2, vocabulary=4000), {}),
    "checkpointed": (64, Shape(layers=3, width=128, length=256), {"activation_checkpointing": True}),
}
LAYOUTS = [{"context": 2}, {"context": 4}, {"tensor": 2}, {"context": 2, "tensor": 2}]
CONFIG = {"output_dir": "unused", "steps": 2, "loader": {"workers": 0}}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(config: dict[str, Any], tasks: list[st.Task], note: Any) -> int:
    world = World()
    loaded = load_config(config)
    world.divide(loaded.parallel.context, loaded.parallel.tensor)
    for task in tasks:
        return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        bare = resident("VmRSS")
        with ExitStack() as cleanup:
            built = assemble(loaded, task, world, None, cleanup)
            for batch in built.batches():
                built.steps.train_on(batch)
    return max(world.all_gather(peak_memory(world.device) or resident("VmHWM") - bare))


def measured_peak(config: dict[str, Any], tasks: list[st.Task], ranks: int) -> int:
    """That of the fullest rank, in the last of `tasks`."""
    return run_in_subprocesses(partial(measure, config, tasks), ranks).result()


def show(title: str, planned: int, measured: int) -> None:
    sizes = f"planned {planned / 2**20:.0f} MiB, measured {measured / 2**20:.0f}"
    print(f"{title}: {sizes} ({planned / measured - 1:+.0%})", flush=True)


def compare_layouts(name: str, ranks: int) -> None:
    """On fsdp, for each layout that `ranks` can have."""
    micro, shape, settings = LLAMAS[name]
    variant = "with_checkpointing" if settings.get("activation_checkpointing") else "without_checkpointing"
    for parallel in LAYOUTS:
        groups, left_over = divmod(ranks, math.prod(parallel.values()))
        if left_over:
            continue
        sizes = {"backend": "fsdp", "parallel": parallel, "batch_size": micro * groups, "micro_batch_size": micro}
        config = CONFIG | settings | sizes
        planned = st.plan(config, Llama(shape), ranks=ranks)["fsdp"][variant]["peak_bytes"]
        measured = measured_peak(config, [Llama(shape.tiny()), Llama(shape)], ranks)
        layout = " and ".join(f"{axis} {size}" for axis, size in parallel.items())
        show(f"{name}, {layout} on {ranks}", planned, measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", default="2,4", help="default: %(default)s")
    parser.add_argument("--backends", default="ddp,fsdp,zero2,zero3", help="default: %(default)s")
    parser.add_argument("--work", default=",".join(WORK), help="default: %(default)s")
    options = parser.parse_args()

    start, large = time.perf_counter(), GPT(layers=87, heads=64, width=8192, context=4096)
    choice = st.plan(CONFIG | {"batch_size": 2048, "precision": "bf16"}, large, ranks=512, memory="80GB")["recommended"]
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10
    print(f"70B parameters on 512 ranks: planned in {seconds:.0f} s and {peak:.0f} MiB: {choice}", flush=True)

    if not torch.cuda.device_count():
        with suppress(ImportError):
            import deepspeed  # noqa: F401  once, instead of in every forked rank
    for name in options.work.split(","):
        micro, task, tiny, settings = WORK[name]
        for ranks in map(int, options.ranks.split(",")):
            sized = CONFIG | settings | {"batch_size": 2 * micro * ranks, "micro_batch_size": micro}
            report = st.plan(sized, task(), ranks=ranks)
            for backend in options.backends.split(","):
                planned = report[backend]["without_checkpointing"]["peak_bytes"]
                measured = measured_peak(sized | {"backend": backend}, [tiny(), task()], ranks)
                show(f"{name}, {backend} on {ranks}", planned, measured)


if __name__ == "__main__":
    main()
