"""What a user writes, a Task with its Models and Data, and what the task's methods are given."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from scaletrain.callback import Callback
from scaletrain.errors import UsageError


@dataclass(frozen=True)
class Model:
    """A module and how to train it. It gets one optimizer under its own name, unless it has `parts` or is `frozen`.

    Args:
        build: Returns the module. A module itself also works.
        blocks: Classes whose instances are the units of sharding, activation checkpointing and compiling.
        parts: Optimizer names, each with the submodules or parameters that it trains.
        frozen: No optimizer, and eval mode. Only what the task changes is saved. Gradients still flow to its inputs.
        shard: False keeps the parameters whole on every backend.
        weights: A file, folder or earlier run to start from, or a dict with the arguments of `load_weights`.
            With `meta`, also a function from a name in the state dict to its tensor, or to None.
        meta: Build the parameters without memory, and fill each rank's pieces from `weights` or `init` afterwards.
        init: Called with each submodule, children first, to fill what `weights` leaves out. It implies `meta`.
        files: Files by name, such as a tokenizer's, that checkpoints keep and an export puts beside the weights.
        branching: Micro-batches and ranks may take different paths through the blocks. The default is True for
            transformers' mixture-of-experts and multimodal models, and False for all others.
        follows: Makes this a momentum teacher or target network: the name of the model whose weights it follows.
        momentum: With `follows`, the weight of its own values at each step, or a function `(step, total_steps)` that
            gives it. 0 is a copy.
        quantize: "nf4" (or "4bit") or "8bit": keep the blocks' frozen linear layers quantized. It implies `meta`.
        tensor_plan: For `parallel.tensor`: patterns of layers' names, each with "colwise" or "rowwise". The default is
            a transformers model's own plan.
    """

    build: Callable[[], nn.Module] | nn.Module
    _: KW_ONLY
    blocks: Sequence[type[nn.Module]] | None = None
    parts: Mapping[str, Sequence[str]] | None = None
    frozen: bool = False
    shard: bool = True
    weights: str | os.PathLike[str] | Mapping[str, Any] | Callable[[str], torch.Tensor | None] | None = None
    meta: bool = False
    init: Callable[[nn.Module], object] | None = None
    files: Mapping[str, bytes] | None = None
    branching: bool | None = None
    follows: str | None = None
    momentum: float | Callable[[int, int], float] | None = None
    quantize: str | None = None
    tensor_plan: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Data:
    """A dataset and how to batch it.

    Args:
        dataset: Anything with `len()` and indexing, or a stream: anything that can be iterated again and again.
            `st.Mixture` makes one of several.
        shuffle: By default only the set named "train" is shuffled.
        collate: Turns a list of examples into a micro-batch. The default is torch's.
        length: An example's size from its index. Examples of like size then share a micro-batch.
        drop_last: Leave out the short last batch of each training epoch.
        per_rank: Whether a stream is this rank's own part. By default, the ranks compare their first examples.
            False also vouches that an indexed set is the same everywhere.
        pack: Says that `collate` joins examples end to end, without padding. With `length`, each global batch is then
            cut into micro-batches of equal numbers of tokens.
        weights: One sampling weight for each training example, as a list, array or tensor. An epoch is then
            `len(dataset)` draws, and an example of weight zero is never drawn.
        sequence: For `parallel.context`: the keys of a micro-batch that are cut along dimension 1. `count` and `loss`
            then see this rank's slice.
        before_cut: Only under `parallel.context`: turns what `collate` gives into the dict that has those keys.
    """

    dataset: Any
    _: KW_ONLY
    shuffle: bool | None = None
    collate: Callable[[list[Any]], Any] | None = None
    length: Callable[[int], float] | None = None
    drop_last: bool = False
    per_rank: bool | None = None
    pack: bool = False
    weights: Any = None
    sequence: Sequence[str] | None = None
    before_cut: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Context:
    """What a loss function gets beside its micro-batch."""

    models: Mapping[str, Any]  # the user's own modules
    step: int  # completed steps
    device: torch.device
    cache: MutableMapping[str, Any]  # detached values, kept with this micro-batch for the step's later updates
    _logged: dict[str, Any] = field(default_factory=dict, repr=False)
    _: KW_ONLY
    epoch: int = 0  # completed epochs
    total_steps: int | None = None  # None for a stream's epochs, whose length shows only at their end
    filler: bool = False  # the micro-batch repeats another with no weight, to keep this rank in the collectives

    def log(self, **values: float | torch.Tensor) -> None:
        """Record means over this micro-batch. They are weighted like the loss."""
        self._logged.update(numbers(values, "ctx.log"))


Loss = torch.Tensor | Mapping[str, torch.Tensor]  # one mean, or several terms by name
Counted = float | Mapping[str, float] | None  # what a loss is a mean over, or what some of its terms are
LossFunction = Callable[[Any, Context], Loss]
CountFunction = Callable[[Any], Counted] | Callable[[Any, Context], Counted]


class Update:
    """What `step.update` did. It is the same on every rank.

    Attributes:
        grad_norm: The gradient's norm before clipping. For several optimizers, it is the 2-norm of their norms.
        stepped: False if the update was skipped: for a gradient that is not finite, or for a count of zero.
    """

    def __init__(self, read_loss: Callable[[], float], grad_norm: float, stepped: bool) -> None:
        self.grad_norm = grad_norm
        self.stepped = stepped
        self._read_loss = read_loss

    @cached_property
    def loss(self) -> float:
        """The count-weighted mean over the global batch. It is computed when it is read."""
        return self._read_loss()


class Step(ABC):
    """One global batch. Every rank must make the same updates on it."""

    index: int  # completed steps
    epoch: int  # completed epochs
    total_steps: int | None  # None for a stream's epochs, whose length shows only at their end
    models: Mapping[str, Any]  # the user's own modules
    optimizers: list[str]

    @abstractmethod
    def update(
        self,
        name: str | Sequence[str],
        fn: LossFunction,
        count: CountFunction | None = None,
        *,
        batch_loss: LossFunction | None = None,
    ) -> Update:
        """Step the optimizer `name`, or several, on the gradient of `fn` over the whole global batch.

        Args:
            name: Every other optimizer's parameters are frozen meanwhile.
            fn: Takes `(batch, ctx)` and returns the mean loss over that micro-batch, or a dict of terms to add up.
            count: Takes `batch`, or `(batch, ctx)`, and returns what that mean is over, or a dict of that by term.
                The default is the task's `count`.
            batch_loss: For a loss that compares examples. `fn` then returns a tensor, or a dict of tensors, with a row
                for each example. This takes `(outputs, ctx)`, with the whole global batch's rows, and returns the loss.
        """

    @abstractmethod
    def infer(self, fn: Callable[[Any, Context], Mapping[str, Any] | None], *, whole_weights: bool = True) -> None:
        """Call `fn(batch, ctx)` on each micro-batch without gradients, as for generating rollouts.

        Args:
            fn: What it puts into `ctx.cache`, or returns in a dict, is in `ctx.cache` for the step's later updates.
            whole_weights: Gather sharded models once, so that each rank may run them as often as it likes. With False
                they stay sharded, and every rank must make the same forwards.
        """

    @abstractmethod
    def log(self, **values: float | torch.Tensor) -> None:
        """Record rank 0's numbers under these names, in the next row of the metrics."""

    @abstractmethod
    def constrain(self, name: str, fn: Callable[[str, torch.Tensor], object]) -> None:
        """Change the weights that the optimizer `name` trains, as WGAN's clipping does.

        Args:
            fn: Takes a parameter's name and this rank's range of it, and changes that in place, element by element.
        """


class Evaluation(ABC):
    """One evaluation. Every rank must call `mean` and `collect` alike, because they combine all ranks' results."""

    step: int  # completed steps
    models: Mapping[str, Any]  # the user's own modules
    device: torch.device
    sets: list[str]  # all but "train"

    @abstractmethod
    def mean(
        self,
        data: str,
        fn: LossFunction,
        count: CountFunction | None = None,
        *,
        name: str = "loss",
        batch_loss: LossFunction | None = None,
    ) -> float:
        """The count-weighted mean of `fn(batch, ctx)` over the set `data`, in which each example counts once.

        It is recorded as "<data>/<name>", and its terms and what `fn` passes to `ctx.log` are recorded beside it.
        A `batch_loss` is as in `step.update`, and gets `batch_size` examples at a time.
        """

    @abstractmethod
    def collect(self, data: str, fn: Callable[[Any, Context], Any]) -> Any:
        """What `fn(batch, ctx)` gives for each example of the set `data`, in the set's order, on every rank's CPU.

        `fn` returns a tensor or a list with a row for each example, or a tuple or dict of them.
        """

    @abstractmethod
    def log(self, **values: float | torch.Tensor) -> None:
        """Record rank 0's numbers as "val/<name>". A name with a slash, from a dict, is kept as it is."""

    @abstractmethod
    def images(self, name: str, images: torch.Tensor, *, columns: int | None = None) -> None:
        """Write rank 0's `images`, (N, 1 or 3, height, width) and from 0 to 1, to samples/<name>-<step>.png."""

    @abstractmethod
    def text(self, name: str, text: str | Sequence[str]) -> None:
        """Write rank 0's `text`, or several, to samples/<name>-<step>.txt."""


class Task:
    """Subclass this with `models`, `data`, and `loss` or `train_step`. The constructor receives `task_args`."""

    def models(self) -> Mapping[str, Model | Callable[[], nn.Module] | nn.Module]:
        """The models, by name."""
        raise UsageError(f"{type(self).__name__} needs a models() method that returns {{name: st.Model(...)}}.")

    def data(self) -> Mapping[str, Any]:
        """The datasets by name: "train", and any to evaluate on."""
        raise UsageError(f"{type(self).__name__} needs a data() method that returns {{'train': st.Data(...)}}.")

    def loss(self, batch: Any, ctx: Context) -> Loss:
        """The mean loss over one micro-batch, or a dict of such terms."""
        raise UsageError(f"{type(self).__name__} needs a loss(batch, ctx) method, or a train_step(step) of its own.")

    def count(self, batch: Any) -> Counted:
        """What the loss is a mean over, such as tokens, or a dict by term. None means examples.

        `batch` is still on the CPU.
        """
        return None

    def flops(self, batch: Any) -> float | None:
        """The floating-point operations of a whole step on this micro-batch, for `speed/mfu`. It is on the CPU."""
        return None

    def train_step(self, step: Step) -> None:
        """One step. By default, one update of every optimizer from `loss`."""
        step.update(step.optimizers, self.loss)

    def evaluate(self, ev: Evaluation) -> None:
        """Runs on every rank, in eval mode and without gradients. By default, `loss` over each other set."""
        for name in ev.sets:
            ev.mean(name, self.loss)

    def optimizer(self, name: str, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | None:
        """Build the optimizer `name` over `groups`, or return None for the one in the config.

        It is called more than once, and the tensors in `groups` may be flat shards.
        """
        return None

    def callbacks(self) -> Sequence[Callback]:
        """The task's callbacks. They run in this order, before those that the config names."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """The task's own state, for checkpoints. Rank 0's is stored, and every rank gets it back."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            raise UsageError(
                f"The checkpoint holds task state, but {type(self).__name__} has no load_state_dict(state). Add one."
            )


def overrides(task: Task | type[Task], method: str) -> bool:
    """Whether the task has a `method` of its own, in place of the default."""
    found = getattr(task, method)
    return getattr(found, "__func__", found) is not getattr(Task, method)


def numbers(values: Mapping[str, Any], caller: str) -> dict[str, float | torch.Tensor]:
    """`values`, each as one number. Tensors stay on their device."""
    checked: dict[str, float | torch.Tensor] = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            checked[name] = value.detach().reshape(()).float()
        elif hasattr(value, "__float__") and not getattr(value, "ndim", 0):
            checked[name] = float(value)
        else:
            raise UsageError(f"{caller}({name}=...) takes one number, not {describe(value)}. Log its mean.")
    return checked


def describe(value: Any) -> str:
    """A value's kind, for error messages."""
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if value is None:
        return "None"
    return f"a {type(value).__name__}"
