"""Follows a forward layer by layer, once on whole sequences and once on slices, to find where the two part.

In the second, each layer's output is replaced by the first's. So rounding doesn't add up over a deep model.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from scaletrain.context.exchange import Exchange
from scaletrain.torch_internals import tree_leaves

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCTS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_REMEMBERED = 16  # copies, about as many as a block makes


@dataclass(frozen=True)
class Layer:
    """A module, with its name for messages."""

    module: nn.Module
    path: str
    in_block: bool

    def __str__(self) -> str:
        # Sharding may have given the module a subclass, whose name the user doesn't know.
        kinds = [kind for kind in type(self.module).__mro__ if not kind.__module__.startswith("torch.distributed")]
        return f"{self.path} ({kinds[0].__name__})"


@dataclass(frozen=True)
class Difference:
    """Where a slice first got other values than it has in the whole sequence."""

    order: int  # among the forward's events
    layer: Layer | None  # whose code has computed them. None is the task's own function.
    in_integers: bool


class Trace:
    """Records one forward of `models`, and compares a second with it.

    Attributes:
        running: The layers whose calls are under way, outermost first. After an exception, those that it has left.
        finished_calls: Of whole models.
        pooling: The first layer with a result for each example that depends on the slice. That is replaced by NaN,
            which shows whether the loss uses it.
    """

    def __init__(
        self, models: Mapping[str, nn.Module], blocks: Collection[nn.Module], rows: int, tolerance: float
    ) -> None:
        self.running: list[Layer] = []
        self.finished_calls = 0
        self.difference: Difference | None = None
        self.pooling: Layer | None = None
        self._rows = rows
        self._tolerance = tolerance
        self._recorded: dict[Any, Tensor] = {}
        self._latest: deque[Tensor] = deque(maxlen=_REMEMBERED)
        self._seen: Counter[Any] = Counter()
        self._exchange: Exchange | None = None
        self._explained_draws = 0
        in_blocks = {module for block in blocks for module in block.modules()}
        self._layers: dict[nn.Module, Layer] = {}
        for name, model in models.items():
            for path, module in model.named_modules(prefix=name):
                self._layers.setdefault(module, Layer(module, path, module in in_blocks))

    @contextmanager
    def following(self, exchange: Exchange | None) -> Iterator[None]:
        """Surrounds the forward on whole sequences, and then, with their `exchange`, the one on slices."""
        self._exchange = exchange
        self._seen.clear()
        self.running = []
        with ExitStack() as hooks, _Functions(self):
            for module, layer in self._layers.items():
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, layer), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, layer)))
            yield

    def note_attention(self, states: Any) -> None:
        """Wrong positions change queries and keys a lot, but the output of a new model's attention only a little."""
        for tensor in states:
            self._visit("attention", tensor, replaceable=False)

    def note_product(self, result: Tensor) -> Tensor:
        """A loss may compute the logits itself, and their rounding must not pass for a difference in it."""
        if self.running:
            return result
        replaced: Tensor = self._visit("product", result)
        return replaced

    def _enter(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._exchange and not self.running and self._exchange.own_draws > self._explained_draws:
            # The task has drawn noise for these inputs, so the first forward's take their place.
            self._explained_draws = self._exchange.own_draws
            args = tuple(self._recorded_input((layer.path, place), value) for place, value in enumerate(args))
            kwargs = {name: self._recorded_input((layer.path, name), value) for name, value in kwargs.items()}
        for place, value in (*enumerate(args), *kwargs.items()):
            self._visit((layer.path, place), value, replaceable=False)
        self.running.append(layer)
        if self._exchange and isinstance(module, _CONVOLUTIONS) and args:
            self._check_kernel(layer, args[0])
        return args, kwargs

    def _leave(self, layer: Layer, module: nn.Module, args: Any, output: Any) -> Any:
        if type(output) is tuple:
            output = tuple(self._visit((layer.path, "output", place), part) for place, part in enumerate(output))
        else:
            output = self._visit((layer.path, "output"), output)
        self.running.pop()
        if not self.running:
            self.finished_calls += 1
        return output

    def _visit(self, place: Any, value: Any, replaceable: bool = True) -> Any:
        """Returns what the forward is to go on with."""
        if not isinstance(value, Tensor):
            for number, leaf in enumerate(tree_leaves(value)):
                if isinstance(leaf, Tensor):
                    self._visit((place, number), leaf, replaceable=False)
            return value
        if isinstance(value, nn.Parameter) or hasattr(value, "placements") or value.layout != torch.strided:
            return value
        key = place, self._seen[place]
        self._seen[place] += 1
        if self._exchange is None:
            self._recorded[key] = self._copy_of(value)
            return value
        if key not in self._recorded or self.difference or self._exchange.own_draws > self._explained_draws:
            return value
        return self._compare(self._recorded[key], value, replaceable)

    def _copy_of(self, value: Tensor) -> Tensor:
        """One layer's output is the input of several others. A single copy serves them all."""
        copy = value.detach().to("cpu", copy=True)
        for known in reversed(self._latest):
            if known.dtype == copy.dtype and torch.equal(known, copy):
                return known
        self._latest.append(copy)
        return copy

    def _compare(self, whole: Tensor, own: Tensor, replaceable: bool) -> Tensor:
        if whole.shape == own.shape:
            return self._compare_pooled(whole, own, replaceable)
        expected, is_certain = self._slice_of(whole, own)
        if expected is None:
            return own
        # A router may choose another expert where two are nearly tied.
        is_choice = replaceable and not own.is_floating_point() and bool(self.running) and self.running[-1].in_block
        if is_choice or is_close(own, expected, self._tolerance):
            return torch.empty_like(own).copy_(expected)
        if is_certain:
            self._note_difference(in_integers=not own.is_floating_point())
        return own

    def _compare_pooled(self, whole: Tensor, own: Tensor, replaceable: bool) -> Tensor:
        """Inside a block, an expert may happen to get as many tokens as there are examples."""
        if not (replaceable and own.is_floating_point() and own.ndim and len(own) == self._rows):
            return own
        if is_close(own, whole, self._tolerance):
            return torch.empty_like(own).copy_(whole)
        if not self.running or self.running[-1].in_block:
            return own
        self.pooling = self.pooling or self.running[-1]
        return torch.full_like(own, torch.nan)

    def _slice_of(self, whole: Tensor, own: Tensor) -> tuple[Tensor | None, bool]:
        """What `own` should be, and whether that is certain: a list of tokens may be in an expert's order."""
        assert self._exchange is not None
        slices = self._exchange.slices
        dim = _differing_dim(whole, own)
        if dim is None:
            return None, False
        sizes = whole.shape[dim], own.shape[dim]
        if sizes == (slices.length, slices.size):
            return slices.own(whole, dim), (dim, own.ndim) != (0, 2)
        if dim == 0 and sizes == (self._rows * slices.length, self._rows * slices.size):
            return slices.own(whole.unflatten(0, (self._rows, -1))).flatten(0, 1), False
        return None, False

    def _recorded_input(self, place: Any, value: Any) -> Any:
        whole = self._recorded.get((place, self._seen[place]))
        return self.as_in_whole(whole, value)

    def as_in_whole(self, whole: Any, value: Any) -> Any:
        """What `whole` has in the place of `value`, if that is a slice of its shape. Otherwise `value`."""
        if not (isinstance(whole, Tensor) and isinstance(value, Tensor)):
            return value
        expected, _ = self._slice_of(whole, value)
        if expected is None:
            return value
        return torch.empty_like(value).copy_(expected)

    def _check_kernel(self, layer: Layer, inputs: Tensor) -> None:
        """A convolution that starts at zero would pass the comparison."""
        place = layer.path, 0
        whole = self._recorded.get((place, self._seen[place] - 1))
        if whole is None or self.difference:
            return
        kernel: Any = layer.module.kernel_size
        dim = _differing_dim(whole, inputs)
        first = inputs.ndim - len(kernel)
        if dim is not None and dim >= first and kernel[dim - first] > 1:
            self._note_difference(in_integers=False)

    def _note_difference(self, in_integers: bool) -> None:
        layer = None
        if self.running:
            layer = self.running[-1]
        self.difference = Difference(self._seen.total(), layer, in_integers)


class _Functions(TorchFunctionMode):
    """Shows the trace what is computed by no module of its own."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            self._trace.note_attention(args[:2])
        result = func(*args, **(kwargs or {}))
        if func in _PRODUCTS:
            return self._trace.note_product(result)
        return result


def _differing_dim(whole: Tensor, own: Tensor) -> int | None:
    """None unless there is just one."""
    if whole.ndim != own.ndim:
        return None
    dims = [dim for dim in range(own.ndim) if whole.shape[dim] != own.shape[dim]]
    if len(dims) != 1:
        return None
    return dims[0]


def is_close(own: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether their distance is within a share of the expected norm. `expected` is on the CPU."""
    own = own.detach().cpu()
    if own.shape != expected.shape or not (own.is_floating_point() or own.is_complex()):
        return torch.equal(own, expected)
    wide = torch.promote_types(own.dtype, torch.float64)
    own = own.nan_to_num().to(wide)
    expected = expected.nan_to_num().to(wide)
    return bool((own - expected).norm() <= tolerance * expected.norm())
