"""ZeRO stages 1 to 3, with and without CPU offload, on DeepSpeed."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import patch_environment

from scaletrain.backends.engine import Engine, smallest
from scaletrain.backends.footprint import MIN_BUCKET
from scaletrain.backends.gradients import sharded_norm
from scaletrain.backends.graph import gradient_event
from scaletrain.backends.hints import repeated_backward
from scaletrain.backends.optimizers.settings import Settings, read_settings, write_settings
from scaletrain.backends.optimizers.step_hooks import groups_narrowed_to, has_step_hooks
from scaletrain.backends.parts import OptimizerPlan, Part, Setting
from scaletrain.backends.shell import Shell, keep_recurrent_weights_in_place, match_norm_inputs
from scaletrain.backends.zero.config import deepspeed_config
from scaletrain.backends.zero.internals import Partitions, forget_dead_groups
from scaletrain.backends.zero.pieces import ZeroPieces
from scaletrain.backends.zero.relay import Relay
from scaletrain.backends.zero.startup import cast_on_device, import_deepspeed, partition_first
from scaletrain.errors import UsageError
from scaletrain.torch_internals import tree_map_only

log = logging.getLogger("scaletrain")


class ZeroEngine(Engine):
    """DeepSpeed reduces and partitions the gradients. The task's optimizer steps its master weights through a relay."""

    def __init__(self, part: Part, plan: OptimizerPlan, setting: Setting, stage: int, offload: bool) -> None:
        super().__init__(part, plan, setting)
        self.world.require_process_group()
        deepspeed = import_deepspeed(self.world)
        self._stage = stage
        self.offloaded = offload
        self.title = f"DeepSpeed ZeRO-{stage}"
        if offload:
            self.title += " with offload"
        # With 16-bit weights, stage 1 would also add up its micro-batches' gradients in 16 bits.
        exact_sums = stage > 1 or not setting.accumulates
        self.half_weights = self._wants_half_weights() and (exact_sums or bool(setting.config.half_weights))
        self.needs_leaves = self.world.size > 1
        self._shell = Shell(part)

        self._used: set[str] = set()  # the parameters that have had a gradient in this update
        self._arrived: set[str] | None = None  # the gradients so far, during a backward of ours
        self._factor: float | None = None
        self._clip_value: float | None = None
        self._settings: Settings | None = None  # the optimizer's, from before this step's first partition
        self._norms: Any = None
        self._in_loss = False
        self._pinned = False  # whether all parameters stay gathered for this pass
        self._updates = 0
        self._first_update = True

        self._vocabulary: set[str] = set()
        if stage == 3:
            self._vocabulary = _layers_outside_blocks(part)

        self._install_hooks()
        keep_recurrent_weights_in_place(part)
        for parameter in self.parameters.values():
            parameter.data = parameter.data.contiguous()
        originals = {}
        if self.half_weights:
            originals = {name: parameter.data for name, parameter in self.parameters.items()}
        self._start_deepspeed(deepspeed)
        self._pieces = ZeroPieces(self.parameters, self.shapes, originals, self._partitions, stage, self.world)
        self.values = self._pieces.values
        self._watch_modules()
        self.written_copies()  # notes the versions
        self._create_optimizer()

    def _start_deepspeed(self, deepspeed: Any) -> None:
        world = self.world
        cleanup = self.setting.cleanup
        relay = Relay([self.parameters[name] for name in self.trainable], self._step_partition)
        if "LOCAL_RANK" not in os.environ or world.device.type == "cuda":  # DeepSpeed takes it for the device's number
            cleanup.enter_context(patch_environment(LOCAL_RANK=world.device.index or 0))
        world.shared("deepspeed", partial(forget_dead_groups, deepspeed))
        config = deepspeed_config(self.part, self.setting, self._stage, self.offloaded, self.half_weights)
        self._kept = self._kept_gathered(config["zero_optimization"]["reduce_bucket_size"])
        # Stage 3 replaces this function for good, with one that turns a missing gradient into zeros.
        cleanup.callback(setattr, F, "linear", F.linear)
        if self._stage == 3 and self.part.meta:
            dtype = torch.float32
            if self.half_weights:
                dtype = self.setting.dtype
                for parameter in self.parameters.values():
                    parameter.data = torch.empty_like(parameter, dtype=dtype)
            partition_first(deepspeed, self._shell, config, world.device, dtype)
        elif self.half_weights:
            cast_on_device(self.parameters.values(), world.device, self.setting.dtype)
        self._engine, zero, _, _ = deepspeed.initialize(model=self._shell, optimizer=relay, config=config)
        cleanup.callback(self._engine.destroy)
        self._partitions = Partitions(zero, self._stage, world.rank, deepspeed.__version__)

    def _kept_gathered(self, bucket: int) -> list[torch.Tensor]:
        """Gathering a small parameter is all latency, so the smallest stay gathered for a whole update."""
        if self._stage < 3:
            return []
        if self.setting.gather_once:
            return list(self.parameters.values())
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        return [self.parameters[name] for name in smallest(sizes, min(MIN_BUCKET, bucket))]

    def _create_optimizer(self) -> None:
        self.optimizer = self._optimizer_over_shards()
        partitions = len(self._pieces.ranges)
        self._hooked_in_parts = partitions > 1 and has_step_hooks(self.optimizer) and not self._on_owners
        if self._hooked_in_parts:
            log.warning(
                "ZeRO-3 steps %s in %d parts, and calls its step hooks for each, with that part's tensors. If a hook "
                "counts steps or steps a scheduler, do that in train_step.",
                self.part.name,
                partitions,
            )
        if self.offloaded and self.setting.config.cpu_adam:
            from scaletrain.backends.zero.cpu_adam import uses_cpu_adam, with_cpu_adam

            self.optimizer = with_cpu_adam(self.optimizer, self.world)
            if uses_cpu_adam(self.optimizer):
                self.title += ", CPU Adam"

    def _install_hooks(self) -> None:
        """Before DeepSpeed installs its own, so that ours run first."""
        for name in self.trainable:
            hook = partial(self._note_gradient, name, f"finishes the gradient of {name}")
            self._after_gradient(self.parameters[name], hook)

    def _watch_modules(self) -> None:
        if self.half_weights:
            match_norm_inputs(self._shell, self.world.device)
        if self._stage == 3:
            self._watch_gathers()

    def _watch_gathers(self) -> None:
        self._partitions.around_backward(self._hooks_run_in_backward)
        for module, title in self.part.titles.items():
            module.register_forward_pre_hook(partial(self._announce, f"runs {title}"), prepend=True)
            module.register_forward_pre_hook(self._carry_on)

    def forward(self, call: Callable[[], Any], updating: bool) -> Any:
        self._in_loss = True
        try:
            if updating:
                return self._engine(call)
            if self._stage == 3:
                return self._shell(call)
            return call()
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
        if self._stage == 3 and not keep and (self._pinned or not updating):
            self._partitions.release()
        self._pinned = False

    def gathered_bytes(self) -> int:
        if self._stage < 3:
            return 0
        return self._total_elements() * self._bytes_per_working_element()

    @contextmanager
    def whole(self) -> Iterator[None]:
        if self._stage < 3:
            yield
            return
        self._partitions.hold(list(self.parameters.values()))
        with self._partitions.without_module_hooks():
            yield

    def working_copies(self) -> dict[str, torch.Tensor]:
        if self._stage == 3:
            return self.parameters
        return {name: self.parameters[name] for name in self.trainable}

    def check_unwritten(self) -> None:
        super().check_unwritten()
        self._updates += 1
        # A view that the task has kept since before the run shows in no version, so now and then values are compared.
        is_power_of_two = self._updates.bit_count() == 1
        if self._stage < 3 and is_power_of_two:
            for name in self.trainable:
                if not self.matches(name, self.parameters[name]):
                    raise self.lost_write(name)

    def optimizer_tensors(self) -> Sequence[torch.Tensor]:
        return [self.values[name].view for name in self.trainable]

    def follow_pieces(self, written: Sequence[int], announce: Callable[[str], None]) -> None:
        announce(f"changes the tensors of the optimizer {self.part.name}")
        self.refresh()

    def stand_ins(self) -> Iterable[tuple[str, torch.Tensor]]:
        if self._stage == 3:
            return self.parameters.items()
        return ()

    def live_parameter(self, name: str, needs_gradient: bool) -> torch.Tensor | None:
        parameter = self.parameters[name]
        if needs_gradient and name in self._vocabulary and not self._pinned:
            self._keep_alone(name)
        if needs_gradient and not self._partitions.is_gathered(parameter):  # as in a penalty over parameters()
            self._pin(f"uses {name} outside its module's call")
        if self._partitions.is_gathered(parameter):
            return parameter
        return None

    def overwrite(self, name: str, whole: torch.Tensor) -> None:
        super().overwrite(name, whole)
        if self._stage == 3:
            parameter = self.parameters[name]
            shard, _ = self._partitions.working_shard(parameter)
            shard.copy_(self.own_range(name, whole))
            if self._partitions.is_gathered(parameter):
                parameter.data.copy_(whole)
            self._finish_writing()

    def measure_gradient(self) -> torch.Tensor:
        """The ranks must agree on `_used` by now."""
        if self.plan.norm_type == 2 and len(self._used) == len(self.trainable):
            self._norms = self._partitions.norms()
        else:
            self._norms = self._norm_of_used()
        norms = self._norms
        if not isinstance(norms, list):
            norms = [norms]
        return torch.stack([norm.reshape(()) for norm in norms])

    def _norm_of_used(self) -> Any:
        """In the form of DeepSpeed's own, which is always the 2-norm and counts what unused parameters still hold."""
        pieces = [self.gradient_piece(name) for name in self.trainable]
        norm = sharded_norm([piece for piece in pieces if piece is not None], self.plan.norm_type, self.world)
        norm = norm.reshape(()).nan_to_num(nan=-1, posinf=-1)
        if self._stage == 3:
            return [norm]
        return norm

    def grad_norm(self, measured: list[float]) -> float | None:
        if not self._used:
            return None
        if all(0 <= value < math.inf for value in measured):
            return math.hypot(*measured)
        return math.inf

    def gradient_piece(self, name: str) -> torch.Tensor | None:
        if name not in self._used:
            return None
        return self._partitions.gradient(self.parameters[name], self.offloaded)

    def gradient_changed(self) -> None:
        # DeepSpeed would skip its step for a NaN that a hook has since removed.
        self._norms = tree_map_only(torch.Tensor, torch.zeros_like, self._norms)

    def step(self, factor: float, clip_value: float | None) -> None:
        self._step_on_owners(factor, clip_value)  # DeepSpeed's step then publishes these master weights too
        self._factor = factor
        self._clip_value = clip_value
        self.discard()

    def discard(self) -> None:
        # Only DeepSpeed's step clears its gradients. Without a factor, the relay leaves the weights alone.
        with self._partitions.reusing(self._norms):
            self._engine.step()
        self._factor = None
        self._norms = None
        self._settings = None
        self._used.clear()
        self._first_update = False
        self._finish_writing()

    def refresh(self) -> None:
        self._pieces.publish()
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
        ranges = self._pieces.ranges.get(id(flat), [])
        stepped = [(self.values[name].view, held) for name, held in ranges if name in self._used]
        for view, held in stepped:
            view.grad = flat.grad[held]
        # One step takes a call for each partition, and an optimizer that counts its calls must count them as one.
        if self._settings is not None:
            write_settings(self.optimizer, self._settings)
        elif self._stage == 3:
            self._settings = read_settings(self.optimizer)
        narrowed: AbstractContextManager[Any] = nullcontext()
        if self._hooked_in_parts:
            narrowed = groups_narrowed_to(self.optimizer, [self.values[name].view for name, _ in ranges])
        with narrowed:
            self._step_pieces([view for view, _ in stepped], self._factor, self._clip_value)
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
        self._on_gradient(name, event)

    def _on_gradient(self, name: str, event: str) -> None:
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

    def _hooks_run_in_backward(self) -> bool:
        # A backward inside the loss is a gradient penalty. Its graph uses the weights outside DeepSpeed's hooks.
        if self._in_loss:
            self._pin(f"calls autograd.grad through {self.part.name}")
        return not self._pinned

    def _keep_alone(self, name: str) -> None:
        """A fused loss reads the head's weight, which is no reason to gather the blocks. It stays until the step."""
        parameter = self.parameters[name]
        if not self._partitions.is_gathered(parameter):
            self.before_gather()
            self.setting.lockstep.reach(f"uses {name} outside its module's call")
            self._partitions.gather_now(parameter)
        self._partitions.keep([parameter])

    def _pin(self, event: str) -> None:
        """Keep all parameters gathered for the rest of the pass."""
        if not self._pinned:
            self.before_gather()
            self.setting.lockstep.reach(event)
            self._pinned = True
            self._partitions.hold(list(self.parameters.values()))


def _layers_outside_blocks(part: Part) -> set[str]:
    """The names of the parameters of embeddings and linear layers outside the blocks, such as a head's."""
    in_blocks = {module for block in part.blocks for module in block.modules()}
    names = set()
    for name, (module, _) in part.homes.items():
        if isinstance(module, torch.nn.Embedding | torch.nn.Linear) and module not in in_blocks:
            names.add(name)
    return names
