"""ZeRO stages 1 to 3, with and without CPU offload, on DeepSpeed."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import patch_environment
from torch import nn

from scaletrain.backends.engine import (
    Engine,
    OptimizerPlan,
    Part,
    Setting,
    Shell,
    keep_recurrent_weights_in_place,
    match_norm_inputs,
    smallest,
    step_scaled,
)
from scaletrain.backends.footprint import MIN_BUCKET, zero_bucket
from scaletrain.backends.graph import gradient_event
from scaletrain.backends.hints import repeated_backward
from scaletrain.backends.optimizers.settings import Settings, read_settings, write_settings
from scaletrain.backends.optimizers.step_hooks import groups_narrowed_to, has_step_hooks
from scaletrain.backends.zero.internals import Partitions, allow_fp16, forget_dead_groups, skip_shared_memory_build
from scaletrain.config.adoption.deepspeed_keys import tuning
from scaletrain.distributed.device import pins_memory
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError
from scaletrain.pieces import VALUE, Piece
from scaletrain.torch_internals import tree_map_only

log = logging.getLogger("scaletrain")


def import_deepspeed(world: World) -> Any:
    try:
        with patch_environment(DS_ACCELERATOR=world.device.type):
            import deepspeed
    except Exception as error:
        raise UsageError(
            f"The ZeRO backends need DeepSpeed, which can't be imported: {type(error).__name__}: {error}. "
            "On Linux, run pip install 'deepspeed>=0.20.3,<0.21'. The backend fsdp shards without it."
        ) from error
    skip_shared_memory_build(deepspeed)
    if world.device.type == "cpu":
        allow_fp16(deepspeed)
    # It warns of an untested optimizer and of skipped steps. The first is our relay; we report the second.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed calls collectives that newer torch releases rename, and each call would print a warning.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    return deepspeed


class _Relay(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees. It passes each flat partition on, to be stepped parameter by parameter."""

    def __init__(self, parameters: list[torch.Tensor], step_partition: Callable[[torch.Tensor], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._step_partition = step_partition

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for flat in group["params"]:
                self._step_partition(flat)


class ZeroEngine(Engine):
    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting, stage: int, offload: bool) -> None:
        super().__init__(part, plan, setting)
        world = self.world
        world.require_process_group()
        deepspeed = import_deepspeed(world)
        self._stage, self.offloaded = stage, offload
        self.title = f"DeepSpeed ZeRO-{stage}" + (" with offload" if offload else "")
        # With 16-bit weights, stage 1 would also add up its micro-batches' gradients in 16 bits.
        exact_sums = stage > 1 or not setting.accumulates
        self.half_weights = self._wants_half_weights() and (exact_sums or bool(setting.config.half_weights))
        self.needs_leaves = world.size > 1
        self._shell = Shell(part)
        self._used: set[str] = set()
        self._arrived: set[str] | None = None  # the gradients so far, during a backward of ours
        self._factor: float | None = None
        self._clip_value: float | None = None
        self._settings: Settings | None = None  # the optimizer's, from before this step's first partition
        self._norms: Any = None
        self._in_loss = False
        self._updates = 0
        self._install_hooks()
        keep_recurrent_weights_in_place(part)

        for parameter in self.parameters.values():
            parameter.data = parameter.data.contiguous()
        originals = {name: p.data for name, p in self.parameters.items()} if self.half_weights else {}
        relay = _Relay([self.parameters[name] for name in self.trainable], self._step_partition)
        if "LOCAL_RANK" not in os.environ or world.device.type == "cuda":  # DeepSpeed takes it for the device's number
            setting.cleanup.enter_context(patch_environment(LOCAL_RANK=world.device.index or 0))
        world.shared("deepspeed", partial(forget_dead_groups, deepspeed))
        config = self._config()
        # Gathering a small parameter is all latency, so the smallest stay gathered for a whole update.
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()} if stage == 3 else {}
        room = min(MIN_BUCKET, config["zero_optimization"]["reduce_bucket_size"])
        kept = sizes if setting.gather_once else smallest(sizes, room)
        self._kept = [self.parameters[name] for name in kept]
        self._first_update = True
        # Stage 3 replaces this function for good, with one that turns a missing gradient into zeros.
        setting.cleanup.callback(setattr, F, "linear", F.linear)
        if stage == 3 and part.meta:
            self._partition_first(deepspeed, config)
        elif self.half_weights:
            self._cast_on_device()
        self._engine, zero, _, _ = deepspeed.initialize(model=self._shell, optimizer=relay, config=config)
        setting.cleanup.callback(self._engine.destroy)
        self._partitions = Partitions(zero, stage, world.rank, deepspeed.__version__)
        self._find_pieces(originals)
        self._watch_modules()
        self.written_copies()  # notes the versions

        self.optimizer = self._optimizer_over_shards()
        self._hooked_in_parts = len(self._ranges) > 1 and has_step_hooks(self.optimizer)
        if self._hooked_in_parts:
            log.warning(
                "ZeRO-3 steps %s in %d parts, and calls its step hooks for each, with that part's tensors. If a hook "
                "counts steps or steps a scheduler, do that in train_step.",
                *(part.name, len(self._ranges)),
            )
        if offload and setting.config.cpu_adam:
            from scaletrain.backends.zero.cpu_adam import with_cpu_adam

            self.optimizer = with_cpu_adam(self.optimizer, world)
            self.title += ", CPU Adam" * isinstance(self.optimizer, deepspeed.ops.adam.DeepSpeedCPUAdam)

    def _config(self) -> dict[str, Any]:
        # DeepSpeed's own sizes suit a billion parameters, and would keep a smaller model gathered whole.
        total = sum(map(math.prod, self.shapes.values()))
        block = max((sum(p.numel() for p in block.parameters()) for block in self.part.blocks), default=total)
        bucket = zero_bucket(total, block)
        if self.setting.config.bucket_mb:
            bucket = int(self.setting.config.bucket_mb * 2**20 / 4)
        bucket = -(-(bucket + 1) // 1024) * 1024
        zero: dict[str, Any] = {
            "stage": self._stage,
            "reduce_bucket_size": bucket,
            "overlap_comm": self.world.device.type == "cuda" and self._stage > 1,
        }
        if self._stage < 3:
            zero["parameter_alignment"] = True  # fast kernels want every weight at a multiple of 16 bytes
        else:
            zero |= {
                "stage3_prefetch_bucket_size": bucket,
                "stage3_max_live_parameters": 2 * max(block, bucket),
                "stage3_max_reuse_distance": 2 * bucket,
                "stage3_param_persistence_threshold": min(100_000, total // 1000),
                "sub_group_size": 4 * bucket,
            }
        if self.offloaded:
            parameters_too = self._stage == 3 and self.setting.config.offload_parameters
            host = {"device": "cpu", "pin_memory": pins_memory(self.world.device)}
            zero |= {"offload_optimizer": host} | ({"offload_param": dict(host)} if parameters_too else {})
        # Batch sizes, clipping and loss scaling are ours, so DeepSpeed's are set to do nothing.
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "timers": {"throughput": {"enabled": False}},  # they wait for the device at every forward
        }
        if self.half_weights:
            bf16 = self.setting.dtype == torch.bfloat16
            config |= {"bf16": {"enabled": True}} if bf16 else {"fp16": {"enabled": True, "loss_scale": 1.0}}
            config |= {"communication_data_type": "fp32"}
            if self._stage > 1:
                config |= {"data_types": {"grad_accum_dtype": "fp32"}}
        given = self.setting.config.deepspeed_config
        for key, value in (tuning(given) if isinstance(given, dict) else {}).items():
            *path, name = key.split(".")
            # Nothing is pinned without a GPU, and a section that this engine lacks stays away.
            if name != "pin_memory" or pins_memory(self.world.device):
                reduce(lambda section, inner: section.get(inner, {}), path, config)[name] = value
        return config

    def _cast_on_device(self) -> None:
        """One parameter at a time. DeepSpeed would first make a 16-bit copy of the whole model on the host."""
        for parameter in self.parameters.values():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(self.world.device).to(self.setting.dtype)

    def _partition_first(self, deepspeed: Any, config: dict[str, Any]) -> None:
        """One parameter at a time. `initialize` would move and broadcast the whole model before it partitions any."""
        dtype = self.setting.dtype if self.half_weights else torch.float32
        for parameter in self.parameters.values() if self.half_weights else ():
            parameter.data = torch.empty_like(parameter, dtype=dtype)
        offloaded = "offload_param" in config["zero_optimization"]
        deepspeed.init_distributed()
        deepspeed.zero.Init(
            module=self._shell,
            config_dict_or_path=config,
            dtype=dtype,
            remote_device="cpu" if offloaded else None,
            pin_memory=offloaded and pins_memory(self.world.device),
        )

    def _install_hooks(self) -> None:
        """Before DeepSpeed installs its own, so that ours run first."""
        for name in self.trainable:
            hook = partial(self._note_gradient, name, f"finishes the gradient of {name}")
            self._after_gradient(self.parameters[name], hook)

    def _watch_modules(self) -> None:
        if self.half_weights:
            match_norm_inputs(self._shell, self.world.device)
        if self._stage < 3:
            return
        self._partitions.on_backward(self._refuse_inner_backward)
        for module, title in self.part.titles.items():
            module.register_forward_pre_hook(partial(self._announce, f"runs {title}"), prepend=True)
            module.register_forward_pre_hook(self._carry_on)

    def _find_pieces(self, originals: dict[str, torch.Tensor]) -> None:
        """`originals` are the weights from before DeepSpeed rounded them to 16 bits, if it did."""
        self.values = {}
        self._ranges: dict[int, list[tuple[str, slice]]] = {}
        self._rounded: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name, parameter in self.parameters.items():
            if parameter.requires_grad:
                flat, held, start = self._partitions.master(parameter)
                view = torch.empty(0) if flat is None else flat.detach()[held]
                view = nn.Parameter(view, requires_grad=False)  # so that a write through its `.data` is noticed
                if view.numel():
                    self._ranges.setdefault(id(flat), []).append((name, held))
                if originals:
                    view.copy_(originals[name].view(-1)[start : start + len(view)])
            elif self._stage == 3:
                view, start = self._partitions.working_shard(parameter)
                if originals and view.dtype != originals[name].dtype:
                    # A frozen weight has no master copy, and checkpoints must not round it.
                    working, view = view, originals[name].view(-1)[start : start + len(view)].to("cpu", copy=True)
                    self._rounded.append((working, view))
            else:
                if originals:
                    parameter.data = originals[name].to(self.world.device)
                self.values[name] = self._whole_piece(name)
                continue
            self.values[name] = Piece(name, VALUE, start, view, self.shapes[name])

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        self._in_loss = True
        try:
            return self._engine(call) if updating else self._shell(call) if self._stage == 3 else call()
        finally:
            self._in_loss = False

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(last)
        if not self._first_update:  # which keeps none, so that a small trial fails where a large model would
            self._partitions.keep(self._kept)
        yield

    def before_backward(self, leaves: set[int]) -> None:
        self._partitions.expect_backward()
        self._arrived = set()
        if self.world.size > 1:
            unreached = [name for name in self.trainable if id(self.parameters[name]) not in leaves]
            self.setting.lockstep.reach(gradient_event(self.part.name, unreached))

    def before_pass(self, keep: bool) -> None:
        if keep and not self._first_update:
            self._partitions.keep(self._kept)

    def after_pass(self, updating: bool, keep: bool) -> None:
        self._arrived = None
        if self._stage == 3 and not updating and not keep:
            self._partitions.release()

    def gathered_bytes(self) -> int:
        return sum(map(math.prod, self.shapes.values())) * (2 if self.half_weights else 4) * (self._stage == 3)

    @contextmanager
    def whole(self) -> Iterator[None]:
        if self._stage == 3:
            self._partitions.hold(list(self.parameters.values()))
        yield

    def working_copies(self) -> dict[str, torch.Tensor]:
        return self.parameters if self._stage == 3 else {name: self.parameters[name] for name in self.trainable}

    def check_unwritten(self) -> None:
        super().check_unwritten()
        self._updates += 1
        # A view that the task has kept since before the run shows in no version, so now and then values are compared.
        for name in self.trainable if self._stage < 3 and self._updates.bit_count() == 1 else ():
            if not self.matches(name, self.parameters[name]):
                raise self.lost_write(name)

    def optimizer_tensors(self) -> Sequence[torch.Tensor]:
        return [self.values[name].view for name in self.trainable]

    def follow_pieces(self, written: Sequence[int], announce: Callable[[str], None]) -> None:
        announce(f"changes the tensors of the optimizer {self.part.name}")
        self.refresh()

    def stand_ins(self) -> Iterable[tuple[str, torch.Tensor]]:
        return self.parameters.items() if self._stage == 3 else ()

    def live_parameter(self, name: str, needs_gradient: bool) -> torch.Tensor | None:
        parameter = self.parameters[name]
        return parameter if self._partitions.is_gathered(parameter) else None

    def overwrite(self, name: str, whole: torch.Tensor) -> None:
        super().overwrite(name, whole)
        if self._stage == 3:
            parameter = self.parameters[name]
            self._partitions.working_shard(parameter)[0].copy_(self.own_range(name, whole))
            if self._partitions.is_gathered(parameter):
                parameter.data.copy_(whole)
            self._finish_writing()

    def measure_gradient(self) -> torch.Tensor:
        self._norms = self._partitions.norms()
        norms = self._norms if isinstance(self._norms, list) else [self._norms]
        return torch.stack([norm.reshape(()) for norm in norms])

    def grad_norm(self, measured: list[float]) -> float | None:
        if not self._used:
            return None
        return math.hypot(*measured) if all(0 <= value < math.inf for value in measured) else math.inf

    def gradient_piece(self, name: str) -> torch.Tensor | None:
        return self._partitions.gradient(self.parameters[name], self.offloaded) if name in self._used else None

    def gradient_changed(self) -> None:
        # DeepSpeed would skip its step for a NaN that a hook has since removed.
        self._norms = tree_map_only(torch.Tensor, torch.zeros_like, self._norms)

    def step(self, factor: float, clip_value: float | None) -> None:
        self._factor, self._clip_value = factor, clip_value
        self.discard()

    def discard(self) -> None:
        # Only DeepSpeed's step clears its gradients. Without a factor, the relay leaves the weights alone.
        with self._partitions.reusing(self._norms):
            self._engine.step()
        self._factor = self._norms = self._settings = None
        self._used.clear()
        self._first_update = False
        self._finish_writing()

    def refresh(self) -> None:
        self._partitions.publish()
        for working, exact in self._rounded:
            working.copy_(exact)
        self._finish_writing()

    def _finish_writing(self) -> None:
        if len(self.trainable) == 1:  # DeepSpeed's flat buffer is then a view of it, and counts in its version
            self.written_copies()
        # On a GPU, stage 3 gathers on a stream that doesn't wait for the one that wrote the new weights.
        if self._stage == 3 and self.world.device.type == "cuda":
            self._partitions.gather_stream().wait_stream(torch.cuda.current_stream())

    def _step_partition(self, flat: torch.Tensor) -> None:
        if self._factor is None:
            return
        assert flat.grad is not None
        # DeepSpeed gives an unused parameter zeros, which would decay it. torch gives it no gradient at all.
        ranges = self._ranges.get(id(flat), [])
        stepped = [(self.values[name].view, held) for name, held in ranges if name in self._used]
        for view, held in stepped:
            view.grad = flat.grad[held]
        # One step takes a call for each partition, and an optimizer that counts its calls must count them as one.
        if self._settings is not None:
            write_settings(self.optimizer, self._settings)
        elif self._stage == 3:
            self._settings = read_settings(self.optimizer)
        members = (self.values[name].view for name, _ in ranges)
        with groups_narrowed_to(self.optimizer, members) if self._hooked_in_parts else nullcontext():
            step_scaled(self.optimizer, [view for view, _ in stepped], self._factor, self._clip_value)
        for view, _ in stepped:
            view.grad = None

    def _note_gradient(self, name: str, event: str, parameter: torch.Tensor) -> None:
        if self._arrived is None and not parameter.requires_grad:
            raise UsageError(
                f"A loss thaws {name} and computes with it, but this update is another optimizer's. "
                "Leave requires_grad alone there: step.update freezes and thaws the others."
            )
        if self._arrived is None:
            raise self.inner_backward(name)
        if name in self._arrived and self._stage > 1:
            raise repeated_backward(name, self.setting.config.name)
        self._arrived.add(name)
        if parameter.grad is not None:
            self._used.add(name)
        # Buckets fill in the order in which gradients arrive, so that order must be the same everywhere.
        self.setting.lockstep.reach(event)

    @torch.compiler.disable
    def _announce(self, event: str, *_: Any) -> None:
        self.before_gather()
        self.world.stopwatch.pause()
        self.setting.lockstep.reach(event)

    @torch.compiler.disable
    def _carry_on(self, *_: Any) -> None:
        self.world.stopwatch.resume()

    def _refuse_inner_backward(self) -> None:
        if self._in_loss:
            raise UsageError(
                f"The loss calls autograd.grad through {self.part.name}, as a gradient penalty does, and ZeRO-3 can't "
                "do that with sharded parameters. Declare that model as st.Model(..., shard=False)."
            )
