"""Reads DeepSpeed's checkpoints, in which each rank has a flat partition of the fp32 weights and of their moments."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scaletrain.checkpoint.imported.source import Entry, Shape, Source, Stored, StoredOptimizer, unwrapped
from scaletrain.checkpoint.imported.trees import optimizers_in, weights_in, with_stored
from scaletrain.checkpoint.imported.unpickling import load_torch
from scaletrain.errors import UsageError

_MODEL_FILE = "mp_rank_00_model_states.pt"
_STAGE_3_MASTERS = "fp32_flat_groups"
_STAGE_2_MASTERS = "single_partition_of_fp32_groups"


def is_tag(folder: Path) -> bool:
    """Whether `folder` is one of DeepSpeed's checkpoints, which it calls tags."""
    return any(folder.glob("*mp_rank_*_states.pt"))


def add_tag(source: Source, folder: Path, root: str = "") -> dict[str, Any]:
    """Give `source` the tag's weights, under the prefix `root`, and its optimizer. Returns the engine's own state."""
    _refuse_model_parallelism(folder)
    is_stage_3 = any(folder.glob(f"zero_pp_rank_*_{_MODEL_FILE}"))
    model_file = folder / _MODEL_FILE
    if is_stage_3:
        model_file = _rank_model_file(folder, 0)
    engine = load_torch(model_file)
    weights = weights_in(with_stored(engine["module"]))
    source.omits_frozen = True
    source.ordered = not root
    if is_stage_3:
        weights |= _frozen_parameters(folder, engine)
    if engine.get("param_shapes"):
        masters, entries = _partitioned(folder, engine)
        weights |= masters
        source.optimizers.append(StoredOptimizer(f"the optimizer in {folder.name}", [entries], root))
    else:
        source.optimizers += _unpartitioned(model_file, engine)
    for alias, name in (engine.get("shared_params") or {}).items():
        if unwrapped(name) in weights:
            weights[unwrapped(alias)] = weights[unwrapped(name)]
    source.weights |= {root + name: value for name, value in weights.items()}
    if engine.get("lr_scheduler"):
        source.left_behind.append("the scheduler")
    if (engine.get("ds_config") or {}).get("fp16", {}).get("enabled"):
        source.left_behind.append("the loss scale")
    return engine


def _refuse_model_parallelism(folder: Path) -> None:
    for file in sorted(folder.iterdir()):
        if re.match(r".*mp_rank_(?!00)\d+|layer_\d+|expp_rank_", file.name):
            raise UsageError(
                f"{file} is from tensor, pipeline or expert parallelism, and only ZeRO's partitions can be joined. "
                "Merge the weights with DeepSpeed's tools, and start from them with `weights`."
            )


def _rank_model_file(folder: Path, rank: int) -> Path:
    return folder / f"zero_pp_rank_{rank}_{_MODEL_FILE}"


def _unpartitioned(model_file: Path, engine: Mapping[str, Any]) -> list[StoredOptimizer]:
    """Without ZeRO the optimizer is torch's own, unless DeepSpeed has flattened it for 16-bit training."""
    optimizer = engine.get("optimizer")
    if optimizer and "param_groups" not in optimizer:
        raise UsageError(
            f"{model_file} is from 16-bit training without ZeRO, and doesn't name its optimizer's tensors. "
            'Start from its weights with "weights": {"<model>": {"path": ..., "prefix": "module"}}.'
        )
    return optimizers_in(with_stored(optimizer), model_file.name)


def _frozen_parameters(folder: Path, engine: Mapping[str, Any]) -> dict[str, Stored]:
    """Stage 3 keeps each rank's part of them in that rank's model file."""
    shapes = engine.get("frozen_param_shapes") or {}
    ranks = [load_torch(_rank_model_file(folder, rank)) for rank in range(engine["dp_world_size"])]
    frozen = {}
    for name, shape in shapes.items():
        parts = [rank["frozen_param_fragments"][name].reshape(-1) for rank in ranks]
        frozen[unwrapped(name)] = _joined(folder, parts, 0, tuple(shape))
    return frozen


def _rank_states(folder: Path, engine: Mapping[str, Any]) -> list[dict[str, Any]]:
    precision = ""
    if any(folder.glob("bf16_zero_pp_rank_*")):
        precision = "bf16_"

    def load(rank: int) -> dict[str, Any]:
        return load_torch(folder / f"{precision}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")["optimizer_state_dict"]

    first = load(0)
    counts = first.get("partition_count", engine["dp_world_size"])
    if isinstance(counts, list):  # one for each group
        counts = max(counts)
    return [first, *map(load, range(1, counts))]


def _partitioned(folder: Path, engine: Mapping[str, Any]) -> tuple[dict[str, Stored], list[Entry]]:
    """The fp32 master weights by name, and their optimizer state."""
    ranks = _rank_states(folder, engine)
    is_stage_3 = _STAGE_3_MASTERS in ranks[0]
    masters_key = _STAGE_3_MASTERS if is_stage_3 else _STAGE_2_MASTERS
    optimizers = [list(_flat_states(rank)) for rank in ranks]
    paddings = ranks[0].get("param_alignment_paddings")
    masters = {}
    entries = []
    for number, shapes in enumerate(engine["param_shapes"]):
        flat_masters = [rank[masters_key][number] for rank in ranks]
        states = [optimizer[number][0] for optimizer in optimizers]
        settings = optimizers[0][number][1]
        _require_one_step(folder, states)
        offset = 0
        for place, (name, shape) in enumerate(shapes.items()):
            length = math.prod(shape)
            if is_stage_3:  # every rank has an equal part of each parameter
                length = math.ceil(length / len(ranks))
            cut = partial(_cut, folder, is_stage_3, offset, length, tuple(shape))
            masters[unwrapped(name)] = cut(flat_masters)
            state = {}
            for slot, value in states[0].items():
                if torch.is_tensor(value) and slot != "step" and value.ndim:
                    state[slot] = cut([rank_state[slot] for rank_state in states])
                elif value is not None:
                    state[slot] = with_stored(value)
            entries.append(Entry(unwrapped(name), state, settings))
            offset += length
            if paddings:
                offset += paddings[number][place]
    return masters, entries


def _flat_states(rank: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The state and the settings of each flat partition. Stage 3 may cut a group into several."""
    optimizer = rank.get("base_optimizer_state", rank.get("optimizer_state_dict"))
    if isinstance(optimizer, list):  # elastic_checkpoint
        yield from ((state, {"step": rank.get("base_optimizer_state_step")}) for state in optimizer)
        return
    for group in optimizer["param_groups"]:
        for key in group["params"]:
            yield optimizer["state"].get(key, {}), group


def _require_one_step(folder: Path, states: Sequence[Mapping[str, Any]]) -> None:
    """A save that was killed while it overwrote a tag leaves files of two steps."""
    steps = sorted({int(state["step"]) for state in states if "step" in state})
    if len(steps) > 1:
        raise UsageError(f"The ranks' files in {folder} are from different steps: {steps}. Name another checkpoint.")


def _cut(folder: Path, is_stage_3: bool, offset: int, length: int, shape: Shape, flats: list[torch.Tensor]) -> Stored:
    """One parameter's values, out of every rank's flat partition."""
    if is_stage_3:
        return _joined(folder, [flat[offset : offset + length] for flat in flats], 0, shape)
    return _joined(folder, flats, offset, shape)


def _joined(folder: Path, parts: Sequence[torch.Tensor], offset: int, shape: Shape) -> Stored:
    """The tensor that begins at `offset` when `parts` are laid end to end."""
    if offset + math.prod(shape) > sum(map(len, parts)):
        raise UsageError(
            f"The partitions in {folder} are smaller than its parameters. "
            "They may be from different saves, or have been offloaded to NVMe."
        )

    def read_range(start: int, stop: int) -> torch.Tensor:
        found = []
        begin = -offset
        for part in parts:
            found.append(part.detach()[max(0, start - begin) : max(0, stop - begin)])
            begin += len(part)
        return torch.cat(found)

    return Stored(shape, read_range)
