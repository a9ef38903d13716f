"""Every use of DeepSpeed's private attributes. pyproject.toml bounds the version that they hold for."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from scaletrain.errors import UsageError

_NEEDED = {
    2: (
        "single_partition_of_fp32_groups",
        "update_lp_params",
        "_update_model_bit16_weights",
        "scaled_global_norm",
        "setup_buckets",
        "averaged_gradients",
        "_wait_for_offload_copies",
        "partition_size",
        "round_robin_bit16_groups",
        "round_robin_bit16_offsets",
    ),
    3: (
        "fp32_partitioned_groups_flat",
        "grad_position",
        "averaged_gradients",
        "get_param_id",
        "parameter_offload",
        "_get_norm_groups",
        "_partition_all_parameters",
        "_reassign_or_swap_out_partitioned_parameters",
    ),
}


def skip_shared_memory_build(deepspeed: Any) -> None:
    """On a CPU, DeepSpeed would first spend minutes compiling collectives that gloo already has."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def allow_fp16(deepspeed: Any) -> None:
    """torch computes in fp16 on any CPU, but DeepSpeed asks for instructions that only the newest have."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def forget_dead_groups(deepspeed: Any) -> None:
    """DeepSpeed keeps its groups for good, even when the process group that they came from has been replaced."""
    deepspeed.utils.groups._WORLD_GROUP = None


class Partitions:
    """Where one ZeRO optimizer keeps its fp32 master weights."""

    def __init__(self, zero: Any, stage: int, rank: int, version: str) -> None:
        self._zero = zero
        self._rank = rank
        self._version = version
        self._stage3 = stage == 3
        self._gradient_ends: dict[tuple[int, int], list[int]] = {}  # of a group's gradient tensors, the same each step
        self._require(zero, *_NEEDED[max(stage, 2)])  # stages 1 and 2 share a class
        if not self._stage3:  # DeepSpeed is given one group of parameters
            parameters = zero.round_robin_bit16_groups[0]
            offsets = zero.round_robin_bit16_offsets[0]
            self._offsets = {id(parameter): offset for parameter, offset in zip(parameters, offsets, strict=True)}

    def master(self, parameter: Any) -> tuple[torch.Tensor | None, slice, int]:
        """The flat partition with this rank's range of `parameter`, the range in it, and its start in the parameter."""
        zero = self._zero
        if self._stage3:
            group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            start, length = self._range(parameter)
            return zero.fp32_partitioned_groups_flat[group], slice(offset, offset + length), start
        # DeepSpeed's own map of this, `_hp_mapping`, is wrong under round_robin_gradients.
        size = int(zero.partition_size[0])
        partition_start = self._rank * size
        offset = self._offsets[id(parameter)]
        first = max(offset, partition_start)
        last = min(offset + parameter.numel(), partition_start + size)
        if first >= last:
            return None, slice(0, 0), 0
        held = slice(first - partition_start, last - partition_start)
        return zero.single_partition_of_fp32_groups[0], held, first - offset

    def working_shard(self, parameter: Any) -> tuple[torch.Tensor, int]:
        """Stage 3: this rank's range of the copy that the forward uses, and its start in the parameter."""
        start, length = self._range(parameter)
        return parameter.ds_tensor.detach()[:length], start

    def gradient(self, parameter: Any, offloaded: bool) -> torch.Tensor:
        """Between the last backward and the step: the live gradient of this rank's range of `parameter`."""
        flat, held, _ = self.master(parameter)
        if flat is None or held.start == held.stop:
            return torch.empty(0)
        if offloaded:
            if not self._stage3:
                self._zero._wait_for_offload_copies()
            assert flat.grad is not None
            return flat.grad[held]
        # These tensors lie end to end as the flat partition does, and no parameter's range spans two of them.
        group = 0
        if self._stage3:
            group, _, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
        tensors = self._zero.averaged_gradients[group]
        layout = (group, len(tensors))
        if layout not in self._gradient_ends:
            self._gradient_ends[layout] = list(accumulate(tensor.numel() for tensor in tensors))
        place = bisect_left(self._gradient_ends[layout], held.stop)
        start = self._gradient_ends[layout][place] - tensors[place].numel()
        return tensors[place].detach().view(-1)[held.start - start : held.stop - start]

    def is_gathered(self, parameter: Any) -> bool:
        return not self._stage3 or parameter.ds_status.name == "AVAILABLE"

    def publish(self) -> None:
        """Copy the master weights to the parameters."""
        if self._stage3:
            self.release()
            for group in range(len(self._zero.fp32_partitioned_groups_flat)):
                self._zero._reassign_or_swap_out_partitioned_parameters(group)
        else:
            self._zero.update_lp_params()
            # That fills the flat buffers, which a parameter has left if the task has assigned to its `.data`.
            for group in range(len(self._zero.round_robin_bit16_groups)):
                self._zero._update_model_bit16_weights(group)

    def expect_backward(self) -> None:
        """Stages 1 and 2 make their buckets at the first gradient, and then fail after a backward that has none."""
        if not self._stage3:
            self._zero.setup_buckets()

    def hold(self, parameters: list[Any]) -> None:
        """Stage 3: gather `parameters` until `release`, and record no order of modules, which ranks would compare."""
        coordinator = self._zero.parameter_offload.get_param_coordinator()
        self._require(coordinator, "_invalidate_trace")
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        for parameter in parameters:
            parameter.all_gather()
        self.keep(parameters)

    def gather_now(self, parameter: Any) -> None:
        """Stage 3: gather one parameter, which a prefetch may have on its way. The recorded order of modules stays."""
        name = "_DeepSpeedZeRoOffload__inflight_param_registry"
        self._require(self._zero.parameter_offload, name)
        in_flight = getattr(self._zero.parameter_offload, name)
        if parameter in in_flight:
            in_flight.pop(parameter).wait()
        else:
            parameter.all_gather()

    @contextmanager
    def without_module_hooks(self) -> Iterator[None]:
        """Stage 3, after `hold`: the hooks have nothing to gather, and would cost more than a small layer's forward."""
        offload = self._zero.parameter_offload
        self._require(offload, "forward_hooks", "backward_hooks")
        replaced = []
        for handle in (*offload.forward_hooks, *offload.backward_hooks):
            table = handle.hooks_dict_ref()
            if table and handle.id in table:
                replaced.append((table, handle.id, table[handle.id]))
                table[handle.id] = _no_hook  # in its place, which keeps the order of the hooks
        try:
            yield
        finally:
            for table, number, hook in replaced:
                table[number] = hook

    def keep(self, parameters: list[Any]) -> None:
        """Stage 3: once gathered, `parameters` stay so until `release` or the step."""
        for parameter in parameters:
            parameter.ds_active_sub_modules.add(-1)  # a user that is no module, and so never finishes

    def gather_stream(self) -> Any:
        """Stage 3 on a GPU: the stream that gathers parameters."""
        name = "_DeepSpeedZeRoOffload__allgather_stream"
        self._require(self._zero.parameter_offload, name)
        return getattr(self._zero.parameter_offload, name)

    def release(self) -> None:
        """Stage 3: free every gathered parameter."""
        self._zero._partition_all_parameters()

    def norms(self) -> Any:
        """The gradient's L2 norm, or one per group. DeepSpeed marks NaN and infinity with -1."""
        if self._stage3:
            return self._zero._get_norm_groups()
        return self._zero.scaled_global_norm()

    @contextmanager
    def reusing(self, norms: Any) -> Iterator[None]:
        """Spare DeepSpeed's step from computing `norms` a second time."""
        method = "scaled_global_norm"
        if self._stage3:
            method = "_get_norm_groups"
        setattr(self._zero, method, lambda *_, **__: norms)
        try:
            yield
        finally:
            delattr(self._zero, method)

    def around_backward(self, allowed: Callable[[], bool]) -> None:
        """Stage 3: whenever a backward is about to gather or release a module, it does so only if `allowed()`."""
        offload = self._zero.parameter_offload
        for name in ("pre_sub_module_backward_function", "post_sub_module_backward_function"):
            self._require(offload, name)
            setattr(offload, name, partial(_call_if, allowed, getattr(offload, name)))

    def start_gather(self, parameters: list[Any]) -> Any:
        """Stage 3: all-gather released `parameters`. They are there after `wait()` on the result."""
        return parameters[0].all_gather_coalesced(parameters)

    def free(self, parameter: Any) -> None:
        """Stage 3: release one gathered parameter."""
        parameter.partition()

    def remove_hooks(self) -> None:
        """From now on DeepSpeed gathers and reduces only what it is told to."""
        zero = self._zero
        self._require(zero, "_grad_acc_hooks")
        for hook in zero._grad_acc_hooks:
            hook.remove()
        if self._stage3:
            self._require(zero, "persistent_parameters", "_leaf_module_hooks")
            for hook in zero._leaf_module_hooks:  # on the mixtures of experts that DeepSpeed knows
                hook.remove()
            self._require(zero.parameter_offload, "_remove_module_hooks")
            zero.parameter_offload._remove_module_hooks()
            zero.persistent_parameters = []  # which each step would gather

    def start_backward(self, engine: Any) -> None:
        """Without hooks: precedes the calls of `reduce` for one micro-batch."""
        self._require(engine, "_backward_prologue", "_backward_epilogue")
        self._zero.clear_backward_seen_flag()
        engine._backward_prologue()

    def reduce(self, parameter: Any) -> None:
        """Without hooks: put a gradient into its bucket, which is reduced when it is full."""
        if self._stage3:
            self._zero.reduce_ready_partitions_and_remove_grads(parameter)
        else:
            self._zero.process_gradients(parameter, 0)

    def finish_backward(self, engine: Any) -> None:
        """Without hooks: reduce the last bucket."""
        engine._backward_epilogue()

    def _range(self, parameter: Any) -> tuple[int, int]:
        """Stage 3: the start and the length of this rank's range of `parameter`, without the padding."""
        self._require(parameter, "ds_tensor", "ds_numel")
        padded = parameter.ds_tensor.ds_numel
        start = min(self._rank * padded, parameter.ds_numel)
        return start, min(padded, parameter.ds_numel - start)

    def _require(self, owner: Any, *attributes: str) -> None:
        for attribute in attributes:
            if not hasattr(owner, attribute):
                raise UsageError(
                    f"DeepSpeed {self._version} has no {attribute!r}, which scaletrain needs to find its partitions. "
                    "Install a supported release: pip install 'deepspeed>=0.20.3,<0.21'"
                )


def _no_hook(*_: Any) -> None:
    return None


def _call_if(allowed: Callable[[], bool], function: Callable[[Any], None], module: Any) -> None:
    if allowed():
        function(module)
