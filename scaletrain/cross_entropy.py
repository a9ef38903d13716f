"""A language model's head and loss in one, a chunk of tokens at a time, so that the logits never exist whole."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from scaletrain.errors import UsageError
from scaletrain.torch_internals import is_fake

_REDUCTIONS = ("mean", "sum", "none")
_CHUNK_BYTES = {"cpu": 2**27, "accelerator": 2**29}  # of logits: enough rows for an efficient matrix product
_SOFTMAX_VALUES = {"cpu": 2**18, "accelerator": 2**26}  # what fits a CPU's cache, or is worth a kernel's launch


class Sharing(NamedTuple):
    """Ranks that all have the same tokens, as under tensor parallelism. Each computes the logits of a share of them."""

    rank: int
    ranks: int
    sum: Callable[[Tensor], Tensor]  # over the ranks
    average_gradient: Callable[[Tensor, bool], None]  # of a tensor; False is for a parameter, whose engine does that


_sharing = [Sharing(0, 1, lambda values: values, lambda tensor, always: None)]  # the last one applies


@contextmanager
def shared_by(sharing: Sharing) -> Iterator[None]:
    """Surrounds code in which those ranks call `chunked_cross_entropy` alike."""
    _sharing.append(sharing)
    try:
        yield
    finally:
        _sharing.pop()


_unrounded = ContextVar("unrounded", default=False)


@torch.compiler.disable  # its loops depend on the labels
def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    scale: float = 1.0,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    chunk_size: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias).float(), labels)`, without ever holding all the logits.

    Args:
        hidden: The head's input, (..., width).
        weight: The head's weight, (classes, width). It may be tied, frozen or sharded.
        labels: The class for each row of `hidden`, (...). Nothing is shifted here.
        softcap: Bounds the logits by `softcap * tanh(logits / softcap)`, as Gemma does.
        scale: Multiplies the logits, before `softcap`.
        ignore_index: Rows with this label never reach the head.
        reduction: The mean of no labels is 0. "none" gives the shape of `labels`, with 0 where there is no label.
        chunk_size: The tokens whose logits are held at once. By default, 128 MiB of them, or 512 MiB on a GPU.
    """
    sharing = _sharing[-1]
    hidden = _shared_view(hidden, sharing)
    weight = _shared_view(weight, sharing)
    if bias is not None:
        bias = _shared_view(bias, sharing)
    _check_shapes(hidden, weight, labels, bias)
    _check_settings(softcap, reduction, chunk_size)

    targets = labels.reshape(-1).long()
    if is_fake(hidden):  # the planner's tensors have no values, and it plans for the worst case
        labelled = torch.arange(len(targets))
    else:
        labelled = _labelled_rows(targets, ignore_index, classes=len(weight)).to(hidden.device)
    rows = labelled[sharing.rank :: sharing.ranks]
    inputs = hidden.reshape(-1, hidden.shape[-1]).index_select(0, rows)
    targets = targets.to(hidden.device)[rows]

    head = _Head(_compute_dtype(hidden, weight), softcap, scale, chunk_size)
    losses: Tensor = _Loss.apply(inputs, weight, bias, targets, head, reduction != "none", torch.is_grad_enabled())
    if reduction == "none":
        return sharing.sum(losses.new_zeros(labels.numel()).index_copy(0, rows, losses).view(labels.shape))
    if reduction == "sum":
        return sharing.sum(losses)
    return sharing.sum(losses) / max(1, len(labelled))


def _shared_view(tensor: Tensor, sharing: Sharing) -> Tensor:
    view = tensor.view_as(tensor)  # for a sharded parameter, this is where the backend gathers it
    if view.requires_grad:
        sharing.average_gradient(view, not isinstance(tensor, torch.nn.Parameter))
    return view


@contextmanager
def unrounded_logits() -> Iterator[None]:
    """Inside, the logits are in fp32 at least. In 16 bits, a token's loss may depend on how many share a chunk."""
    token = _unrounded.set(True)
    try:
        yield
    finally:
        _unrounded.reset(token)


class _Gradients(NamedTuple):
    inputs: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True)
class _Head:
    """How logits are made from a head's inputs, and how many at a time."""

    dtype: torch.dtype  # of the matrix products
    softcap: float | None
    scale: float
    chunk_size: int | None

    def run(
        self,
        tensors: tuple[Tensor, Tensor, Tensor | None, Tensor],
        wanted: tuple[bool, ...],
        factors: Tensor | None = None,
    ) -> tuple[Tensor, _Gradients]:
        """Each token's loss, and the `wanted` gradients of their sum, in which each is multiplied by its factor."""
        inputs, weight, bias, targets = tensors
        exact = torch.promote_types(self.dtype, torch.float32)
        losses = inputs.new_empty(len(inputs), dtype=exact)
        gradients = _Gradients(
            _zeros_if(wanted[0], inputs, self.dtype),
            _zeros_if(wanted[1], weight, exact),
            _zeros_if(wanted[2], bias, exact),
        )
        inputs = inputs.to(self.dtype)
        weight = weight.to(self.dtype)
        chunk_rows, softmax_rows = self._sizes(len(inputs), len(weight), inputs.device)
        buffer = inputs.new_empty(chunk_rows, len(weight))

        end = len(inputs)
        if is_fake(inputs):  # to the planner, the first rows show the memory of all
            end = min(end, softmax_rows)

        with torch.autocast(inputs.device.type, enabled=False):
            for chunk in _slices(0, end, chunk_rows):
                logits = buffer[: chunk.stop - chunk.start]
                if bias is None:
                    torch.mm(inputs[chunk], weight.T, out=logits)
                else:
                    torch.addmm(bias.to(self.dtype), inputs[chunk], weight.T, out=logits)

                # The logits' gradient takes their place in the buffer.
                for rows in _slices(chunk.start, chunk.stop, softmax_rows):
                    block = logits[rows.start - chunk.start : rows.stop - chunk.start]
                    losses[rows], gradient = self._softmax(block.to(exact), targets[rows], any(wanted))
                    if gradient is not None:
                        if factors is not None:
                            gradient *= factors[rows, None]
                        block.copy_(gradient)
                _add_gradients(gradients, chunk, logits, inputs, weight)
        return losses, gradients

    def _softmax(self, logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        """The losses of some rows, and their gradient with respect to `logits`."""
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            squashed = (logits / self.softcap).tanh_()
            logits = squashed * self.softcap
        log_probabilities = logits.log_softmax(-1)
        losses = -log_probabilities.gather(1, targets[:, None])
        if not with_gradient:
            return losses.squeeze(1), None

        gradient = log_probabilities.exp_()
        gradient.scatter_(1, targets[:, None], torch.expm1(-losses))  # the probability less one
        if self.softcap:
            gradient *= 1 - squashed.square_()
        if self.scale != 1:
            gradient *= self.scale
        return losses.squeeze(1), gradient

    def _sizes(self, tokens: int, classes: int, device: torch.device) -> tuple[int, int]:
        """The rows of one matrix product, and of one softmax."""
        kind = "cpu" if device.type == "cpu" else "accelerator"
        most = self.chunk_size or max(1, _CHUNK_BYTES[kind] // (classes * self.dtype.itemsize))
        chunks = max(1, math.ceil(tokens / most))
        return max(1, math.ceil(tokens / chunks)), max(1, _SOFTMAX_VALUES[kind] // classes)


class _Loss(torch.autograd.Function):
    """A sum's gradients are known, but for one factor, while its logits are at hand. So they are computed right then.

    Otherwise the backward computes the logits again, which costs a fourth matrix product.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: _Head,
        summed: bool,
        grad_enabled: bool,
    ) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(inputs, weight, bias, targets)
        ctx.gradients = None
        # fp16's gradients need the loss scale, which only the backward brings.
        if summed and grad_enabled and head.dtype != torch.float16:
            losses, ctx.gradients = head.run((inputs, weight, bias, targets), ctx.needs_input_grad[:3])
        else:
            losses, _ = head.run((inputs, weight, bias, targets), (False, False, False))
        if summed:
            return losses.sum()
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError(
                "chunked_cross_entropy can't be differentiated twice, as create_graph=True asks. "
                "Use F.cross_entropy on the logits for this loss."
            )
        gradients = ctx.gradients
        ctx.gradients = None  # they are scaled in place, so a second backward computes its own
        if gradients is None:
            tensors = ctx.saved_tensors
            factors = upstream.expand(len(tensors[0]))
            _, gradients = ctx.head.run(tensors, ctx.needs_input_grad[:3], factors)
        else:
            for gradient in gradients:
                if gradient is not None:
                    gradient *= upstream
        return *gradients, None, None, None, None


def _add_gradients(gradients: _Gradients, chunk: slice, of_logits: Tensor, inputs: Tensor, weight: Tensor) -> None:
    """Carry the gradient of one chunk's logits back through the head. The sums over chunks are in fp32."""
    if gradients.inputs is not None:
        gradients.inputs[chunk] = of_logits @ weight
    if gradients.weight is not None:
        if gradients.weight.dtype == of_logits.dtype:
            torch.addmm(gradients.weight, of_logits.T, inputs[chunk], out=gradients.weight)
        else:
            gradients.weight.add_(of_logits.T @ inputs[chunk])
    if gradients.bias is not None:
        gradients.bias.add_(of_logits.sum(0, dtype=gradients.bias.dtype))


def _zeros_if(wanted: bool, like: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if not wanted or like is None:
        return None
    return like.new_zeros(like.shape, dtype=dtype)


def _slices(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _compute_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """What F.linear would compute in."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if _unrounded.get():
        return torch.promote_types(dtype, torch.float32)
    if torch.is_autocast_enabled(hidden.device.type) and dtype != torch.float64:
        return torch.get_autocast_dtype(hidden.device.type)
    return dtype


def _labelled_rows(targets: Tensor, ignore_index: int, classes: int) -> Tensor:
    targets = targets.cpu()  # the one wait for the device
    rows = (targets != ignore_index).nonzero().squeeze(1)
    found = targets[rows]
    outside = found[(found < 0) | (found >= classes)]
    if len(outside):
        raise UsageError(
            f"chunked_cross_entropy: the label {int(outside[0])} is not one of the head's {classes:,} classes. Check "
            f"that the tokenizer is the model's, and mark tokens without a label with ignore_index, {ignore_index}."
        )
    return rows


def _check_shapes(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise UsageError(
            f"chunked_cross_entropy: weight has the shape {tuple(weight.shape)}, and hidden {tuple(hidden.shape)}. "
            "Give the head's input, (..., width), and its weight as nn.Linear holds it, (classes, width)."
        )
    if labels.shape != hidden.shape[:-1]:
        raise UsageError(
            f"chunked_cross_entropy: labels has the shape {tuple(labels.shape)}, but hidden has rows in the shape "
            f"{tuple(hidden.shape[:-1])}. Give one label for each row, as in hidden[:, :-1] and tokens[:, 1:]."
        )
    if labels.is_floating_point():
        raise UsageError(f"chunked_cross_entropy: labels must be class numbers, not {labels.dtype}. Use labels.long().")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UsageError(
            f"chunked_cross_entropy: bias has the shape {tuple(bias.shape)}. Give one value for each of the "
            f"{len(weight):,} classes."
        )


def _check_settings(softcap: float | None, reduction: str, chunk_size: int | None) -> None:
    if reduction not in _REDUCTIONS:
        raise UsageError(f"chunked_cross_entropy: reduction is {reduction!r}. Choose one of {_REDUCTIONS}.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise UsageError(f"chunked_cross_entropy: softcap is {softcap}. Give a positive number, or None.")
    if chunk_size is not None and chunk_size < 1:
        raise UsageError(f"chunked_cross_entropy: chunk_size is {chunk_size}. Give 1 or more tokens, or None.")
