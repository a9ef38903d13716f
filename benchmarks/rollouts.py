"""The time of a step that generates rollouts and trains on them, on sharded backends beside ddp.

Each backend generates in `step.infer`, and then inside the loss, where it gathers every layer for every token.
The runs take turns, and each ratio is to ddp's `step.infer` in the same turn.
"""

import argparse
import logging
import statistics
import tempfile
import time

import torch
import torch.nn.functional as F

import scaletrain as st
from common import hardware, spread, start_ranks
from scaletrain.distributed.world import World
from scaletrain.recipes.gpt import Block, Transformer

PROMPT = 8  # tokens
WARM_UP = 2  # steps


class SelfTraining(st.Task):
    def __init__(self, options: argparse.Namespace, inferring: bool) -> None:
        self.options = options
        self.inferring = inferring
        self.seconds: list[float] = []

    def models(self) -> dict[str, st.Model]:
        options = self.options
        context = PROMPT + options.tokens
        return {"gpt": st.Model(lambda: Transformer(options.layers, 4, options.width, context), blocks=[Block])}

    def data(self) -> dict[str, torch.Tensor]:
        return {"train": torch.randint(256, (1024, PROMPT), generator=torch.Generator().manual_seed(0))}

    def train_step(self, step: st.Step) -> None:
        start = time.perf_counter()
        if self.inferring:
            step.infer(self.generate)
        step.update("gpt", self.loss)  # it waits for the device
        self.seconds.append(time.perf_counter() - start)

    @torch.no_grad()
    def generate(self, tokens: torch.Tensor, ctx: st.Context) -> None:
        for _ in range(self.options.tokens):
            logits = ctx.models["gpt"](tokens)[:, -1]
            tokens = torch.cat([tokens, torch.multinomial(logits.softmax(-1), 1)], 1)
        ctx.cache["tokens"] = tokens

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        if not self.inferring:
            self.generate(batch, ctx)
        tokens = ctx.cache["tokens"]
        return F.cross_entropy(ctx.models["gpt"](tokens[:, :-1]).mT, tokens[:, 1:])


def step_seconds(options: argparse.Namespace, world: World, backend: str, inferring: bool) -> float:
    task = SelfTraining(options, inferring)
    with tempfile.TemporaryDirectory() as scratch:
        config = {
            "output_dir": world.on_main(lambda: scratch),
            "backend": backend,
            "steps": WARM_UP + options.steps,
            "batch_size": options.micro * world.size,
            "loader": {"workers": 0},
        }
        st.train(config, task)
        world.wait_for_all()
    return statistics.median(task.seconds[WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"ranks": 2, "turns": 3, "steps": 3, "micro": 4, "tokens": 32, "layers": 6, "width": 384}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    start_ranks(options.ranks)
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    world = World()
    runs = [("ddp", True), ("fsdp", True), ("zero3", True), ("fsdp", False), ("zero3", False)]
    turns = [[step_seconds(options, world, *run) for run in runs] for _ in range(options.turns)]
    if not world.is_main:
        return
    print(f"{hardware(world.device, world.size)}; {options.tokens} tokens for each of {options.micro} prompts a rank")
    for place, (backend, inferring) in enumerate(runs):
        where = {True: "in step.infer", False: "in the loss"}[inferring]
        milliseconds = spread([1000 * turn[place] for turn in turns], 0)
        print(f"{backend} {where}: {milliseconds} ms, {spread([turn[place] / turn[0] for turn in turns])} of ddp's")


if __name__ == "__main__":
    main()
