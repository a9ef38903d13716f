"""What the task's own code may do to parameters, and when.

Between updates, parameters are ordinary tensors on every backend. A loss runs once for each micro-batch, and often on
working copies, so a write there is kept only where it has plain torch's effect. Any other is refused.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from scaletrain.backends.access.conversions import guard_conversions
from scaletrain.backends.access.data_writes import DataWrites
from scaletrain.backends.access.gradient_reads import warning_of_gradient_reads
from scaletrain.backends.access.lending import Lender, MayWrite, require_same_change
from scaletrain.backends.engine import Engine
from scaletrain.checksums import checksum
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError
from scaletrain.torch_internals import version_of

Announce = Callable[[str], None]  # precedes a collective, and raises unless all ranks are about to make it

_SAMPLE = 2**16  # elements of a tensor
_ROUNDING = 1e-6  # normalising a weight a second time moves it by no more
_FIRST_STEPS = 2  # of a start, in which reads of `.grad` are looked for


class Access:
    """Surrounds the task's code, and carries its writes to parameters over to the pieces or refuses them."""

    def __init__(
        self, engines: Sequence[Engine], models: Mapping[str, nn.Module], world: World, cleanup: ExitStack
    ) -> None:
        self._engines = engines
        self._world = world
        self._lender = Lender(engines, world)
        cleanup.callback(self._lender.close)
        self._data = DataWrites(cleanup)
        self._whole = _whole_parameters(engines, models)
        self._samples: dict[str, torch.Tensor] = {}  # of those that this update's micro-batches have written to
        self._optimizer_tensors = [engine.optimizer_tensors() for engine in engines]
        self._piece_versions: list[list[int]] = []
        self._steps = 0
        self._first_steps = cleanup.enter_context(ExitStack())
        self._first_steps.enter_context(warning_of_gradient_reads(lambda: self._data.watching))
        for engine in engines:
            engine.before_gather = self._lender.settle_written
            cleanup.callback(setattr, engine, "before_gather", lambda: None)
            if engine.shards_gradients:
                guard_conversions(engine)

    def end_step(self) -> None:
        """Raises if the step has replaced a parameter."""
        for engine in self._engines:
            engine.check_in_place()
        self._steps += 1
        if self._steps == _FIRST_STEPS:
            self._first_steps.close()

    def leave_update(self, announce: Announce) -> None:
        """Hand the parameters to `train_step`."""
        self._piece_versions = [_versions(tensors) for tensors in self._optimizer_tensors]
        self._data.watching = True
        self._lender.open(announce, lambda engine, name, values: None, in_loss=False)

    def stop_watching(self) -> None:
        self._data.watching = False
        self._lender.close()

    def enter_update(self, announce: Announce) -> None:
        """Carry what `train_step` has written over to the pieces."""
        self.stop_watching()
        through_data = self._data.take()
        self._follow_optimizer_tensors(through_data, announce)
        self._lender.settle()
        self._keep_writes_to_copies(through_data, announce)

    def _follow_optimizer_tensors(self, through_data: set[int], announce: Announce) -> None:
        for engine, tensors, versions in zip(self._engines, self._optimizer_tensors, self._piece_versions, strict=True):
            pairs = enumerate(zip(tensors, versions, strict=True))
            written = [
                i for i, (tensor, version) in pairs if version_of(tensor) != version or id(tensor) in through_data
            ]
            if written:
                engine.follow_pieces(written, announce)

    def _keep_writes_to_copies(self, through_data: set[int], announce: Announce) -> None:
        for engine in self._engines:
            for name, copy in engine.written_copies(through_data).items():
                if engine.half_weights or not copy.numel():
                    raise engine.lost_write(
                        name, "Use step.constrain in train_step, or set backend.half_weights to false."
                    )
                if tuple(copy.shape) != engine.shapes[name]:
                    raise engine.replaced(name)
                announce(f"changes {name}")
                require_same_change(name, checksum(copy), self._world)
                engine.overwrite(name, copy)

    @contextmanager
    def loss(self, announce: Announce, first: bool, last: bool) -> Iterator[None]:
        """Surrounds the forward of a micro-batch, the `first` or `last` of its update or neither."""

        def may_write(engine: Engine, name: str, values: torch.Tensor) -> None:
            if not engine.takes_write_in_loss(name):
                raise engine.lost_write(name)
            if not first and not engine.matches(name, values, _ROUNDING):
                raise _repeated_write(name)

        several = not (first and last)
        versions = []
        if several:
            versions = _versions(self._whole.values())
        if first:
            self._samples = {}
        with self._watching(announce, may_write):
            yield
        through_data = self._data.take()
        self._check_copies(through_data)
        if several:
            self._check_repeated_writes(versions, through_data)

    def _check_repeated_writes(self, versions: list[int], through_data: set[int]) -> None:
        """Every micro-batch that writes to a whole parameter must leave it as the first of them did."""
        for (name, tensor), version in zip(self._whole.items(), versions, strict=True):
            if version_of(tensor) != version or id(tensor) in through_data:
                stride = 1 + tensor.numel() // _SAMPLE
                sample = tensor.detach().reshape(-1)[::stride].clone()
                first_sample = self._samples.setdefault(name, sample)
                if not torch.allclose(first_sample, sample, rtol=_ROUNDING, atol=0, equal_nan=True):
                    raise _repeated_write(name)

    @contextmanager
    def backward(self) -> Iterator[None]:
        """What activation checkpointing runs again must find the parameters as the forward did."""
        if not self._lender.needed_in_backward:  # lending would only slow the engines down
            yield
            return
        self._lender.reopen()
        try:
            yield
        finally:
            self._lender.close()
        self._lender.settle()

    @contextmanager
    def evaluation(self, announce: Announce) -> Iterator[None]:
        """Surrounds a forward without gradients, in which no sharded parameter may change."""

        def may_write(engine: Engine, name: str, values: torch.Tensor) -> None:
            raise engine.lost_write(name)

        with self._watching(announce, may_write):
            yield
        self._check_copies(self._data.take())

    @contextmanager
    def _watching(self, announce: Announce, may_write: MayWrite) -> Iterator[None]:
        self._data.watching = True
        self._lender.open(announce, may_write, in_loss=True)
        try:
            yield
        finally:
            self.stop_watching()
        self._lender.settle()

    def _check_copies(self, through_data: set[int]) -> None:
        """A write that was undone again, or that changed nothing, does no harm."""
        if not through_data:
            return
        for engine in self._engines:
            for name, copy in engine.working_copies().items():
                if id(copy) in through_data and not engine.matches(name, copy):
                    raise engine.lost_write(name)


def _versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in tensors]


def _whole_parameters(engines: Sequence[Engine], models: Mapping[str, nn.Module]) -> dict[str, torch.Tensor]:
    """Those that the forward uses directly, so that a write to them lasts."""
    left_out = set()
    for engine in engines:
        for name, parameter in engine.parameters.items():
            if engine.values[name].view is not parameter:
                left_out.add(id(parameter))
    # `max_norm` shortens the rows that a micro-batch reads, which comes to the same however the batch is cut.
    for model in models.values():
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                left_out.update(id(parameter) for parameter in module.parameters())
    whole: dict[str, torch.Tensor] = {}
    for model_name, model in models.items():
        for key, parameter in model.named_parameters():
            if id(parameter) not in left_out:
                whole[f"{model_name}/{key}"] = parameter
    return whole


def _repeated_write(name: str) -> UsageError:
    return UsageError(
        f"The loss changes {name} in each micro-batch, so the training would depend on how the batch is cut. "
        "Change it in train_step, before or after step.update, or make it a buffer."
    )
