"""Tests that a plan fits a region: that whatever lies between its split layers treats each slice by itself."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from scaletrain.backends.tensor.axis import TensorAxis
from scaletrain.backends.tensor.hooks import is_an_engines, package_of
from scaletrain.backends.tensor.layers import SplitLayer
from scaletrain.errors import ScaletrainError, UsageError, is_out_of_memory
from scaletrain.seeds import generators_kept
from scaletrain.torch_internals import scratch_tables, tree_leaves, tree_map

# Both runs get the same numbers from every split layer, so only the kernels' order of summing differs.
_TOLERANCE = 2e-3
_TOLERANCE_IN_16_BITS = 2e-2
_ROWS = 256  # of a tensor, which are kept to compare
_TORCHS_ATTRIBUTES = set(vars(nn.Module()))
_ADVICE = (
    "Between a colwise layer and its rowwise partner, the model must treat each feature or head by itself: no softmax "
    "or norm over all features, and a reshape with -1 for the number of heads. Make a fused layer, such as qkv, "
    "'colwise_gather_output' and its partner 'rowwise_split_input', or leave both out of the tensor_plan."
)

_Mode = Literal["eval", "train without dropout", "train"]


class _Sight(NamedTuple):
    """A tensor at a point where the whole run and a slice's run are compared."""

    place: str
    shape: tuple[int, ...]
    rows: torch.Tensor  # some of them, with all their features
    is_slice: bool

    @classmethod
    def of(cls, place: str, values: torch.Tensor, is_slice: bool = False) -> "_Sight":
        rows = torch.atleast_2d(values).flatten(0, -2)
        if len(rows) > _ROWS:
            rows = rows[torch.arange(_ROWS, device=rows.device) * (len(rows) - 1) // (_ROWS - 1)]
        return cls(place, tuple(values.shape), rows.clone(), is_slice)


class Probe:
    """Replays one call of a region, without gradients: once whole, and then once as each rank of the group.

    The split layers give made-up outputs meanwhile. So the test needs no collective, gives every rank the same
    verdict, and is as sharp with weights that start small or at zero.
    """

    def __init__(
        self,
        title: str,
        region: nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        axis: TensorAxis,
        random_state: Callable[[], torch.Tensor],
    ) -> None:
        self._title = title
        self._region = region
        self._forward = forward
        self._arguments = (args, kwargs)
        self._axis = axis
        self._random_state = random_state
        self._has_drawn = False  # random numbers, in the latest run
        self._rank: int | None = None  # whose run this is, or None for the whole one
        self._calls: list[SplitLayer] = []  # in this run
        self._sights: list[_Sight] = []
        self._expected: dict[_Mode, list[_Sight]] = {}
        self._at_layer: Callable[[SplitLayer], None] = lambda layer: None

    def run_whole(self) -> None:
        self._expected = {"eval": self._run(None, "eval")}
        sights = self._run(None, "train without dropout")
        if self._has_drawn:  # slices would get other random numbers
            return
        again = self._run(None, "train without dropout")  # differs if the model has a generator of its own
        if len(again) == len(sights) and all(a.rows.equal(b.rows) for a, b in zip(again, sights, strict=True)):
            self._expected["train without dropout"] = sights

    def compare_slices(self) -> None:
        """Raises unless each rank would see its own slice of what the whole run saw."""
        for (mode, all_expected), rank in product(self._expected.items(), range(self._axis.size)):
            try:
                sights = self._run(rank, mode)
            except Exception as error:
                if isinstance(error, ScaletrainError) or is_out_of_memory(error) or not self._calls:
                    raise
                raise self._misfit(f"it fails after {self._calls[-1].title} ({error})") from error
            if [sight.place for sight in sights] != [sight.place for sight in all_expected]:
                raise self._misfit("it runs other layers")
            for sight, expected in zip(sights, all_expected, strict=True):
                self._compare(sight, expected, rank)

    def draws_on_slices(self) -> bool:
        """Whether, in training mode, random numbers are drawn between a colwise layer and the next rowwise one."""
        states: list[torch.Tensor] = []  # since the last rowwise layer
        found = False

        def look(layer: SplitLayer) -> None:
            nonlocal found
            if layer.style.gives_slice:
                states.append(self._random_state())
            elif layer.style.takes_slice and states:
                found |= not torch.equal(states[-1], self._random_state())
                states.clear()

        # If `look` stayed, it would keep this object and its tensors alive until a garbage collection.
        with patch.object(self, "_at_layer", look):
            self._run(self._axis.rank, "train")
        return found

    def in_place_of(self, layer: SplitLayer, input: torch.Tensor) -> torch.Tensor:
        """Note the layer's input, and make up its output."""
        self._at_layer(layer)
        self._sights.append(_Sight.of(f"the input of {layer.title}", input, layer.style.takes_slice))
        self._calls.append(layer)
        device = input.device
        dtype = input.dtype
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        generator = torch.Generator(device).manual_seed(len(self._calls))
        output = torch.randn(*input.shape[:-1], layer.outputs, generator=generator, dtype=dtype, device=device)
        output *= torch.linspace(0.5, 1.5, layer.outputs, device=device)  # so that slices differ in their norms too
        if self._rank is not None and layer.style.gives_slice:
            return output.chunk(self._axis.size, -1)[self._rank].contiguous()
        return output

    def _run(self, rank: int | None, mode: _Mode) -> list[_Sight]:
        self._rank = rank
        self._calls = []
        self._sights = []
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(generators_kept(self._axis.device))
            for path, module in self._region.named_modules():  # the run must leave no trace on them
                training = mode == "train" or (mode != "eval" and not isinstance(module, nn.Dropout))
                changes = scratch_tables(module, partial(self._hook_in_place_of, f"{self._title}.{path}"))
                stack.enter_context(patch.dict(vars(module), _scratch_containers(module) | changes, training=training))
            args, kwargs = tree_map(_scratch_copy, self._arguments)
            before = self._random_state()
            self._note("its output", self._forward(*args, **kwargs))
            self._has_drawn = not torch.equal(before, self._random_state())
        return self._sights

    def _hook_in_place_of(self, title: str, hook: Any) -> Any:
        """The task's forward hook must not get made-up values, nor slices later on."""
        if is_an_engines(hook):
            return hook
        if package_of(hook).startswith("transformers."):  # it only collects what is asked for
            return lambda *_: None
        return lambda *arguments: self._note(f"what the forward hook of {title} gets", arguments[-1])

    def _note(self, place: str, output: Any) -> None:
        for leaf in tree_leaves(output):
            if isinstance(leaf, torch.Tensor):
                self._sights.append(_Sight.of(place, leaf))

    def _compare(self, sight: _Sight, whole: _Sight, rank: int) -> None:
        expected = whole.rows
        shape = whole.shape
        if sight.is_slice:
            expected = expected.chunk(self._axis.size, -1)[rank]
            shape = (*shape[:-1], expected.shape[-1])
        if sight.shape != shape:
            raise self._misfit(f"{sight.place} has the shape {sight.shape}, and should have {shape}")
        tolerance = _TOLERANCE
        if expected.itemsize < 4 or torch.is_autocast_enabled(expected.device.type):
            tolerance = _TOLERANCE_IN_16_BITS
        found = sight.rows.float().nan_to_num(0, 0, 0)
        expected = expected.float().nan_to_num(0, 0, 0)
        if (found - expected).norm() > tolerance * expected.norm():
            raise self._misfit(f"{sight.place} changes")

    def _misfit(self, finding: str) -> UsageError:
        return UsageError(
            f"parallel.tensor: the plan doesn't fit {self._title}. Once it is split, {finding}. {_ADVICE}"
        )


def _scratch_containers(module: nn.Module) -> dict[str, Any]:
    """A forward may collect values in a list or dict of its module's, for the loss to read."""
    own = {key: value for key, value in vars(module).items() if key not in _TORCHS_ATTRIBUTES}
    return {key: copy.copy(value) for key, value in own.items() if isinstance(value, list | dict | deque)}


def _scratch_copy(value: Any) -> Any:
    """A forward may write to its input, and appends to transformers' cache of keys and values."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if hasattr(value, "get_seq_length"):
        with _CopyingResults():
            return copy.deepcopy(value)
    return value


class _CopyingResults(TorchFunctionMode):
    """Lets `deepcopy` take tensors that are part of a graph."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__:
            return args[0].clone()
        return function(*args, **(kwargs or {}))
