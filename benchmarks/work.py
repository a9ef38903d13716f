"""The work that every loop gets: the same model, batches and optimizer, with a clock."""

import argparse
import re
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from greenlet import getcurrent
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from scaletrain.distributed.device import DTYPES, default_workers, synchronize
from scaletrain.distributed.world import World
from scaletrain.recipes.gpt import Transformer

WARM_UP = 3  # steps that are not timed
LONGEST = 256  # bytes of a paragraph


class Work:
    examples: list[torch.Tensor]

    def __init__(self, options: argparse.Namespace, world: World) -> None:
        self.options, self.world, self.device = options, world, world.device
        self.steps = WARM_UP + options.turns * options.steps + 1
        self.rounds = options.batch // (options.micro * world.size)
        self.workers = default_workers(world.device, world.cores)

    def run(self, loop: Callable[[Any], None]) -> None:
        """In a greenlet, which gives way to its parent before and after each turn."""
        self.step, self.noted = -1, torch.zeros(2, device=self.device)
        self.milliseconds: list[float] = []  # for a step, in each turn
        torch.manual_seed(0)
        loop(self)

    def tick(self) -> None:
        """At the start of each step."""
        self.step += 1
        if self.step < WARM_UP or (self.step - WARM_UP) % self.options.steps:
            return
        synchronize(self.device)
        self.world.sum([0])  # a turn ends with its slowest rank
        if self.step > WARM_UP:
            self.milliseconds.append(1000 * (time.perf_counter() - self._began) / self.options.steps)
        getcurrent().parent.switch()
        self._began = time.perf_counter()

    @property
    def noting(self) -> bool:
        """Losses are compared after one turn, before rounding has had time to grow."""
        return self.step == WARM_UP + self.options.steps

    def note(self, loss: torch.Tensor, count: torch.Tensor | int) -> torch.Tensor:
        if self.noting:
            self.noted[0] += loss.detach() * count
            self.noted[1] += count
        return loss

    def noted_loss(self) -> float:
        total, count = self.world.sum(self.noted.tolist())
        return total / count

    def autocast(self) -> torch.autocast:
        precision = self.options.precision
        return torch.autocast(self.device.type, DTYPES["bf16"], enabled=precision == "bf16")

    def collate(self, examples: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(examples)

    def loader(self) -> DataLoader:
        """This rank's micro-batches."""
        micro, world = self.options.micro, self.world
        own = [
            range(start, start + micro) for start in range(world.rank * micro, len(self.examples), world.size * micro)
        ]
        pinned = self.device.type == "cuda"
        return DataLoader(
            self.examples, batch_sampler=own, collate_fn=self.collate, num_workers=self.workers, pin_memory=pinned
        )


class Text(Work):
    """Windows of one length, or if `ragged`, paragraphs of their own."""

    def __init__(self, options: argparse.Namespace, world: World, ragged: bool) -> None:
        super().__init__(options, world)
        self.ragged, self.context = ragged, LONGEST if ragged else options.context
        text = Path(options.text).read_bytes() if options.text else "\n".join(topics.values()).encode()
        if ragged:
            pool = [part[: LONGEST + 1] for part in re.split(rb"\n\s*\n", text) if len(part) > 1]
        else:
            pool = [text[at : at + self.context + 1] for at in range(0, len(text) - self.context, 61)]
        chosen = torch.randint(len(pool), (self.steps * options.batch,), generator=torch.Generator().manual_seed(0))
        self.examples = [torch.tensor(list(pool[index])) for index in chosen.tolist()]

    def build(self) -> nn.Module:
        options = self.options
        model = Transformer(options.layers, options.heads, options.width, self.context)
        if options.vocabulary != 256:  # only so that the model has the size of one with a tokenizer
            model.tokens, model.head = (
                nn.Embedding(options.vocabulary, options.width),
                nn.Linear(options.width, options.vocabulary, False),
            )
            model.head.weight = nn.init.normal_(model.tokens.weight, std=0.02)
        return model

    def collate(self, examples: list[torch.Tensor]) -> torch.Tensor:
        return pad_sequence(examples, True, -100) if self.ragged else torch.stack(examples)

    def count(self, batch: torch.Tensor) -> torch.Tensor:
        return (batch[:, 1:] >= 0).sum()

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(model(batch[:, :-1].clamp(min=0)).flatten(0, 1).float(), batch[:, 1:].flatten())
        return self.note(loss, self.count(batch)) if self.noting else loss

    def optimizer(self, model: nn.Module, fused: bool | None = True) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=self.options.lr, fused=fused)


class Gan(Work):
    """A small DCGAN on 32x32 images. The noise comes with the examples, so that all loops see the same."""

    def __init__(self, options: argparse.Namespace, world: World) -> None:
        super().__init__(options, world)
        seeded = torch.Generator().manual_seed(0)
        self.examples = list(torch.randn(self.steps * options.batch, 4, 32, 32, generator=seeded).tanh())

    def build(self) -> dict[str, nn.Module]:
        up = [nn.ConvTranspose2d(64, 128, 4), nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.ConvTranspose2d(64, 32, 4, 2, 1)]
        down = [nn.Conv2d(3, 32, 4, 2, 1), nn.Conv2d(32, 64, 4, 2, 1), nn.Conv2d(64, 128, 4, 2, 1)]
        return {
            "g": nn.Sequential(
                *(m for layer in up for m in (layer, nn.ReLU())), nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()
            ),
            "d": nn.Sequential(*(m for layer in down for m in (layer, nn.LeakyReLU(0.2))), nn.Conv2d(128, 1, 4)),
        }

    def generator_loss(self, g: nn.Module, d: nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fake = g(batch[:, 3, :2].reshape(-1, 64, 1, 1))
        return F.softplus(-d(fake).float()).mean(), fake.detach()

    def critic_loss(self, d: nn.Module, batch: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
        on_real, on_fake = d(torch.cat([batch[:, :3], fake])).float().chunk(2)
        return self.note(F.softplus(-on_real).mean() + F.softplus(on_fake).mean(), 1)
