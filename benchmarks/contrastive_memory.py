"""Peak memory of a contrastive loss over a large batch, beside that of one plain micro-batch, under fp32 AdamW.

A text encoder embeds both halves of each example. Every run has fresh processes, and the figures are the worst rank's,
above the bare process.
"""

import argparse
import json
import logging
import resource
import subprocess
import sys
import tempfile

import psutil
import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from common import start_ranks
from scaletrain.distributed.world import World
from scaletrain.recipes.gpt import Block

MIB = 2**20


class Encoder(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(Block(width, heads=4, dropout=0.1) for _ in range(layers)))
        self.projection = nn.Linear(width, 128)
        self.logit_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.projection(self.blocks(self.tokens(tokens))[:, -1]), dim=1)


class Pairs(st.Task):
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def models(self) -> dict[str, st.Model]:
        return {"encoder": st.Model(lambda: Encoder(self.options.layers, self.options.width), blocks=[Block])}

    def data(self) -> dict[str, torch.Tensor]:
        return {"train": torch.randint(256, (self.options.batch, 2, self.options.context), dtype=torch.uint8)}

    def train_step(self, step: st.Step) -> None:
        if self.options.kind == "plain":
            step.update("encoder", lambda batch, ctx: self.info_nce(self.embed(batch, ctx), ctx))
        else:
            step.update("encoder", self.embed, batch_loss=self.info_nce)

    def embed(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        return ctx.models["encoder"](batch.long().flatten(0, 1)).unflatten(0, (-1, 2))

    def info_nce(self, embeddings: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        logits = embeddings[:, 0] @ embeddings[:, 1].T * ctx.models["encoder"].logit_scale.exp()
        partners = torch.arange(len(logits), device=ctx.device)
        return (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2


def train(options: argparse.Namespace) -> None:
    start_ranks(options.ranks)
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    world = World()
    import torch._dynamo  # the libraries' own memory is part of the bare process
    import torch.distributed.fsdp

    if "zero" in options.backend:
        from scaletrain.backends.zero.startup import import_deepspeed

        import_deepspeed(world)
    bare = psutil.Process().memory_info().rss
    batch_size = options.batch
    if options.kind == "plain":
        batch_size = options.micro * world.size
    config = {"output_dir": options.folder, "backend": options.backend, "steps": 2, "loader": {"workers": 0}}
    st.train(config | {"batch_size": batch_size, "micro_batch_size": options.micro}, Pairs(options))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - bare
    if world.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    worst = max(world.all_gather(peak))
    if world.is_main:
        print(json.dumps(worst / MIB))


def measure(kind: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, __file__, *sys.argv[1:], f"--kind={kind}", f"--folder={folder}"]
        return json.loads(subprocess.check_output(words, text=True).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"ranks": 1, "batch": 1024, "micro": 16, "layers": 4, "width": 256, "context": 64}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--backend", default="ddp")
    for hidden in ("kind", "folder"):
        parser.add_argument(f"--{hidden}", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.kind:
        return train(options)
    plain = measure("plain")
    whole = measure("batch_loss")
    print(f"{options.backend} on {options.ranks} rank(s)")
    print(f"one plain micro-batch of {options.micro}: {plain:,.0f} MiB")
    print(f"a batch_loss over {options.batch:,}: {whole:,.0f} MiB, {whole / plain:.2f} times as much")


if __name__ == "__main__":
    main()
