"""A Llama under scaletrain's axes, and under hand-written ones: Ulysses, or torch's parallel styles, on FSDP2."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from llama import SEQUENCE, Batch, Llama, Shape, example_of, loss_of
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from transformers import AttentionInterface

import scaletrain as st
from loops import train_briefly
from scaletrain.distributed.world import World
from work import Text


class LlamaText(Text):
    """Windows of text, for groups of `options.size` ranks."""

    def __init__(self, options: argparse.Namespace, world: World) -> None:
        super().__init__(options, world, ragged=False)
        self.shape = Shape(options.layers, options.width, options.context)
        self.rounds = options.batch * options.size // (options.micro * world.size)

    def collate(self, examples: list[torch.Tensor]) -> Any:
        return torch.utils.data.default_collate([example_of(tokens) for tokens in examples])

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return self.note(loss_of(model, batch), batch["labels"].numel())


class _Task(Llama):
    def __init__(self, work: LlamaText) -> None:
        super().__init__(work.shape)
        self.work = work

    def data(self) -> dict[str, st.Data]:
        return {"train": st.Data(self.work.examples, shuffle=False, collate=self.work.collate, sequence=SEQUENCE)}

    def train_step(self, step: st.Step) -> None:
        self.work.tick()
        step.update("net", lambda batch, ctx: self.work.loss(ctx.models["net"], batch), self.count)


def with_axis(axis: str, work: LlamaText) -> None:
    train_briefly(_Task(work), "fsdp", work, parallel={axis: work.options.size})


class _AllToAll(torch.autograd.Function):
    """Rank `i` gets each rank's `tensor[i]`."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        tensor = tensor.contiguous()
        result = torch.empty_like(tensor)
        dist.all_to_all_single(result, tensor, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


def _ulysses(group: Any, module: nn.Module, *inputs: Any, scaling: float, **unused: Any) -> tuple[torch.Tensor, None]:
    """Queries, keys and values travel in one message."""
    size = group.size()
    by_rank = [states.unflatten(1, (size, -1)) for states in inputs[:3]]  # (rows, ranks, heads, positions, width)
    heads = [states.shape[2] for states in by_rank]
    message = torch.cat([states.permute(1, 3, 0, 2, 4) for states in by_rank], dim=3)
    whole = _AllToAll.apply(message, group).flatten(0, 1).permute(1, 2, 0, 3)
    output = F.scaled_dot_product_attention(*whole.split(heads, dim=1), is_causal=True, scale=scaling, enable_gqa=True)
    own = _AllToAll.apply(output.permute(2, 0, 1, 3).unflatten(0, (size, -1)), group)
    return own.permute(2, 1, 0, 3, 4).flatten(2, 3), None


def raw_context(work: LlamaText) -> None:
    mesh = _mesh(work.device.type, work.options.size)
    AttentionInterface.register("ulysses", partial(_ulysses, mesh.get_group("inner")))
    model = work.shape.build("ulysses")
    _shard(work, model, _mesh(work.device.type, 1)["data"])
    own = mesh.get_local_rank("inner")
    _loop(work, model, mesh, lambda tensor: tensor.chunk(work.options.size, dim=1)[own])


def raw_tensor(work: LlamaText) -> None:
    mesh = _mesh(work.device.type, work.options.size)
    model = work.shape.build().to(work.device)
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh["inner"], plan)
    _shard(work, model, mesh["data"])
    _loop(work, model, mesh, lambda tensor: tensor)


@cache
def _mesh(device: str, size: int) -> DeviceMesh:
    return init_device_mesh(device, (dist.get_world_size() // size, size), mesh_dim_names=("data", "inner"))


def _shard(work: LlamaText, model: Any, mesh: DeviceMesh) -> None:
    half = torch.bfloat16 if work.options.precision == "bf16" else None
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(half, torch.float32))


def _loop(work: LlamaText, model: nn.Module, mesh: DeviceMesh, cut: Callable[[torch.Tensor], torch.Tensor]) -> None:
    by_mesh = defaultdict(list)  # torch's fused kernels take the tensors of one mesh at a time
    for parameter in model.parameters():
        by_mesh[parameter.device_mesh].append(parameter)
    groups = list(by_mesh.values())
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=work.options.lr, fused=True)

    micro = work.options.micro
    starts = range(micro * mesh.get_local_rank("data"), len(work.examples), micro * mesh["data"].size())
    loader = DataLoader(
        work.examples,
        batch_sampler=[range(start, start + micro) for start in starts],
        collate_fn=work.collate,
        num_workers=work.workers,
        pin_memory=work.device.type == "cuda",
    )
    batches = iter(loader)
    for _ in range(work.steps):
        work.tick()
        for _ in range(work.rounds):
            batch: Batch = {key: cut(value.to(work.device, non_blocking=True)) for key, value in next(batches).items()}
            with work.autocast():
                loss = work.loss(model, batch) / work.rounds
            loss.backward()
        norms = [nn.utils.get_total_norm([parameter.grad for parameter in group]).full_tensor() for group in groups]
        norm = torch.stack(norms).norm()
        for group in groups:
            nn.utils.clip_grads_with_norm_(group, 1.0, norm)
        optimizer.step()
        optimizer.zero_grad()
