"""A region is a module that takes and gives whole activations, and has slices only inside. Mostly it is a block."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from scaletrain.backends.graph import is_in_backward
from scaletrain.backends.tensor.axis import TensorAxis
from scaletrain.backends.tensor.layers import SplitLayer
from scaletrain.backends.tensor.linearity import refuse_old_hooks
from scaletrain.backends.tensor.noise import SliceNoise
from scaletrain.backends.tensor.probe import Probe
from scaletrain.errors import UsageError

PASSES_CALLS_ON = True  # so `called_by_task` looks at whoever called this module

Forward = Callable[..., Any]


class Region:
    """Its layers run split during its own call, which is tested first. Called from elsewhere, they run whole."""

    def __init__(self, title: str, module: nn.Module, layers: Sequence[SplitLayer], axis: TensorAxis) -> None:
        self.title = title
        self.module = module
        self.layers = layers
        self._axis = axis
        self._noise = SliceNoise(axis)
        self._probe: Probe | None = None
        self._running = False
        self._ran_whole = False  # whether the latest call of a layer came from elsewhere
        self._has_dropout_on_slices = False
        self._tested = layers[0].module is module  # a single layer has no slices around it
        layers[0].stands_alone = self._tested

    @property
    def runs_split(self) -> bool:
        """In a callback, say, the ranks may differ. Only a block that is stored in slices needs all of them anyway."""
        if self.layers[0].joined is not None:
            return False
        return self._axis.in_step or any(layer.slices for layer in self.layers)

    def wrap_layers(self) -> None:
        by_module: dict[Any, SplitLayer] = {layer.module: layer for layer in self.layers}
        for module, layer in by_module.items():
            module.forward = self._forward_of(layer)
        for module in self.module.modules():
            base = by_module.get(getattr(module, "base_layer", None))
            for dropout in getattr(module, "lora_dropout", nn.Module()).children():
                if base and isinstance(dropout, nn.Dropout):
                    dropout.forward = self._lora_dropout(dropout, base.style.takes_slice)  # type: ignore[method-assign]

    def _lora_dropout(self, dropout: nn.Dropout, on_slice: bool) -> Forward:
        """peft drops out a layer's input after the base has run, when the generator has already changed sides."""
        plain = dropout.forward

        def forward(input: torch.Tensor) -> torch.Tensor:
            if not dropout.training or self._probe or not (on_slice or self._has_dropout_on_slices):
                return plain(input)
            if self._running or (is_in_backward() and not self._ran_whole):
                return self._noise.call(plain, input, on_slice)
            return plain(input)

        return forward

    def _forward_of(self, layer: SplitLayer) -> Forward:
        """What replaces the layer's `forward`."""

        def forward(input: torch.Tensor) -> torch.Tensor:
            if layer.joined is not None:
                return layer.plain(input)
            if self._probe:
                return self._probe.in_place_of(layer, input)
            if self._running:
                return self._split(layer, input)
            if is_in_backward() and not self._ran_whole:  # the model recomputes a part of the region by itself
                with self._entered():
                    return self._split(layer, input)
            self._ran_whole = True
            return layer.plain(input)

        return forward

    def _split(self, layer: SplitLayer, input: torch.Tensor) -> torch.Tensor:
        if self._has_dropout_on_slices and layer.style.gives_slice:
            self._noise.enter_slice()
        if self._has_dropout_on_slices and layer.style.takes_slice:
            self._noise.leave_slice()
        return layer.split(input)

    def around(self, forward: Forward, testing: Callable[[], AbstractContextManager[Any]]) -> Forward:
        """What replaces the region's `forward`. `testing` surrounds the test."""

        @wraps(forward, updated=())
        def split(*args: Any, **kwargs: Any) -> Any:
            if not self.runs_split:
                return forward(*args, **kwargs)
            if not self._tested:
                with testing():
                    self._test(forward, args, kwargs)
            self._ran_whole = False
            with self._entered():
                output = forward(*args, **kwargs)
            if self._has_dropout_on_slices:
                self._noise.leave_slice()
            return output

        return split

    @contextmanager
    def _entered(self) -> Iterator[None]:
        """Meanwhile the slices are plain parameters, and don't stand in for whole ones."""
        classes = [(tensor, type(tensor)) for layer in self.layers for tensor in layer.slices]
        for tensor, _ in classes:
            tensor.__class__ = nn.Parameter
        was_running = self._running
        self._running = True
        try:
            yield
        finally:
            self._running = was_running
            for tensor, own_class in classes:
                tensor.__class__ = own_class

    @torch.compiler.disable
    def _test(self, forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        refuse_old_hooks(self.module, self.title)
        probe = Probe(self.title, self.module, forward, args, kwargs, self._axis, self._noise.state)
        self._probe = probe
        try:
            probe.run_whole()
            with self._entered():
                probe.compare_slices()
                self._has_dropout_on_slices = probe.draws_on_slices()
        finally:
            self._probe = None
        self._tested = True


def find_regions(
    name: str, model: nn.Module, blocks: Sequence[nn.Module], layers: Mapping[str, SplitLayer], axis: TensorAxis
) -> list[Region]:
    """For each of the `layers`, which are by path: its block, or the smallest module that has its partner too."""
    modules = dict(model.named_modules())
    block_paths = {path for path, module in modules.items() if module in blocks}
    members: dict[str, list[SplitLayer]] = {}  # by the path of any module
    for path, layer in layers.items():
        for outer in _outwards(path):
            members.setdefault(outer, []).append(layer)

    chosen = set()
    for path, layer in layers.items():
        candidates = _outwards(path)
        for block in block_paths.intersection(candidates):
            candidates = _outwards(block)
        closed = [outer for outer in candidates if _is_closed(modules[outer], members[outer])]
        if not closed:
            raise _without_partner(layer)
        chosen.add(closed[0])
    outermost = [path for path in modules if path in chosen and chosen.isdisjoint(_outwards(path)[1:])]
    return [Region(f"{name}/{path}".rstrip("/"), modules[path], members[path], axis) for path in outermost]


def _outwards(path: str) -> list[str]:
    """`path`, and those of the modules around it, up to the model's own."""
    names = path.split(".") if path else []
    return [".".join(names[:depth]) for depth in range(len(names), -1, -1)]


def _is_closed(module: nn.Module, layers: Sequence[SplitLayer]) -> bool:
    is_callable = type(module).forward is not nn.Module.forward
    gives_slices = any(layer.style.gives_slice for layer in layers)
    takes_slices = any(layer.style.takes_slice for layer in layers)
    return is_callable and gives_slices == takes_slices


def _without_partner(layer: SplitLayer) -> UsageError:
    partner, alone = [("rowwise", "colwise_gather_output"), ("colwise", "rowwise_split_input")][layer.style.dim]
    return UsageError(
        f"parallel.tensor: {layer.title} needs a {partner} layer as its partner, within one module's forward. Add that "
        f"to the tensor_plan, or give this one the style {alone!r}."
    )
