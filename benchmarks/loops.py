"""scaletrain, and hand-tuned loops on raw DDP, FSDP2 and DeepSpeed: fused AdamW, no needless sync, no host wait."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import scaletrain as st
from scaletrain.backends.zero.startup import import_deepspeed
from work import Gan, Text, Work


def steps_of(work: Work) -> Iterator[list[torch.Tensor]]:
    batches = iter(work.loader())
    for _ in range(work.steps):
        work.tick()
        yield [next(batches).to(work.device, non_blocking=True) for _ in range(work.rounds)]


def _torch_loop(work: Text, model: nn.Module, set_sync: Callable[[bool], None]) -> None:
    optimizer = work.optimizer(model)
    for batches in steps_of(work):
        for turn, batch in enumerate(batches, 1):
            set_sync(turn == work.rounds)
            with work.autocast():
                loss = work.loss(model, batch) / work.rounds
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def raw_ddp(work: Text) -> None:
    model = DistributedDataParallel(work.build().to(work.device), gradient_as_bucket_view=True)
    _torch_loop(work, model, lambda last: setattr(model, "require_backward_grad_sync", last))


def raw_fsdp(work: Text) -> None:
    """It reduces after every micro-batch, as holding whole gradients would undo the sharding."""
    model, half = work.build(), work.options.precision == "bf16"
    mesh = work.world.shared("benchmark", lambda: init_device_mesh(work.device.type, (work.world.size,)))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if half else None, torch.float32))
    _torch_loop(work, model, lambda last: None)


def raw_zero(stage: int, work: Text) -> None:
    model, options = work.build().to(work.device), work.options
    zero = {"stage": stage, "overlap_comm": work.device.type == "cuda"}
    zero["reduce_bucket_size"] = min(2**27, sum(p.numel() for p in model.parameters()) + 1024)
    config = {"train_micro_batch_size_per_gpu": options.micro, "gradient_accumulation_steps": work.rounds}
    config |= {"gradient_clipping": 1.0, "zero_optimization": zero, "bf16": {"enabled": options.precision == "bf16"}}
    engine = import_deepspeed(work.world).initialize(model=model, optimizer=work.optimizer(model), config=config)[0]
    for batch in (batch for batches in steps_of(work) for batch in batches):
        engine.backward(work.loss(engine, batch))
        engine.step()
    engine.destroy()


def raw_gan(work: Gan) -> None:
    g, d = (DistributedDataParallel(net.to(work.device), gradient_as_bucket_view=True) for net in work.build().values())
    optimizers = {net: torch.optim.AdamW(net.parameters(), lr=work.options.lr, fused=True) for net in (g, d)}
    for batches in steps_of(work):
        fakes = []
        for net in (g, d):
            d.requires_grad_(net is d)
            for turn, batch in enumerate(batches):
                net.require_backward_grad_sync = turn == work.rounds - 1
                with work.autocast():
                    if net is g:
                        loss, fake = work.generator_loss(g, d.module, batch)
                        fakes.append(fake)
                    else:
                        loss = work.critic_loss(d, batch, fakes[turn])
                (loss / work.rounds).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizers[net].step()
            optimizers[net].zero_grad()


class _TextTask(st.Task):
    def __init__(self, work: Any, branching: bool) -> None:
        self.work = work
        self.branching = branching

    def models(self) -> dict[str, Any]:
        return {"net": st.Model(self.work.build, branching=self.branching)}

    def data(self) -> dict[str, st.Data]:
        examples = self.work.examples
        length = (lambda index: len(examples[index])) if getattr(self.work, "ragged", False) else None
        return {"train": st.Data(examples, shuffle=False, collate=self.work.collate, length=length)}

    def train_step(self, step: st.Step) -> None:
        self.work.tick()
        step.update(
            "net",
            lambda batch, ctx: self.work.loss(ctx.models["net"], batch),
            self.work.count,
        )


class _GanTask(_TextTask):
    def models(self) -> dict[str, Any]:
        return self.work.build()

    def train_step(self, step: st.Step) -> None:
        self.work.tick()
        step.update("g", self.generator_loss)
        step.update("d", lambda batch, ctx: self.work.critic_loss(ctx.models["d"], batch, ctx.cache["fake"]))

    def generator_loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        loss, ctx.cache["fake"] = self.work.generator_loss(ctx.models["g"], ctx.models["d"], batch)
        return loss


def through_scaletrain(backend: str, work: Work, branching: bool = False, **settings: Any) -> None:
    train_briefly((_GanTask if isinstance(work, Gan) else _TextTask)(work, branching), backend, work, **settings)


def train_briefly(task: st.Task, backend: str, work: Work, **settings: Any) -> None:
    """In a folder that is then removed."""
    options, folder = work.options, work.world.on_main(tempfile.mkdtemp)
    config = {"output_dir": folder, "backend": backend, "precision": options.precision, "steps": work.steps}
    config |= {"batch_size": options.batch, "micro_batch_size": options.micro}
    config |= {"optimizer": {"lr": options.lr, "clip_norm": 1.0}}
    st.train(config | settings, task)
    work.world.on_main(lambda: shutil.rmtree(folder))
