"""Makes an attention mask for the whole sequence from those that the slices have."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scaletrain.context.exchange import Exchange
from scaletrain.errors import UsageError

_DTYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ENCODED = 12  # integers for one mask


class Form(NamedTuple):
    """What the other ranks need to know of a mask. Its last two dimensions are the queries and the keys."""

    dtype: torch.dtype
    requires_grad: bool
    shape: tuple[int, ...]

    @staticmethod
    def of(mask: Tensor | None) -> "Form | None":
        if mask is None:
            return None
        if mask.dtype not in _DTYPES:
            raise UsageError(f"An attention mask must be of bool or floating point, but it is of {mask.dtype}.")
        return Form(mask.dtype, mask.requires_grad, tuple(mask.shape))

    @staticmethod
    def encode(form: "Form | None") -> list[int]:
        numbers = []
        if form:
            numbers = [len(form.shape), _DTYPES.index(form.dtype), form.requires_grad, *form.shape]
        return numbers + [0] * (_ENCODED - len(numbers))

    @staticmethod
    def decode(numbers: Sequence[int]) -> "list[Form | None]":
        """Several, from their encodings end to end."""
        forms: list[Form | None] = []
        for start in range(0, len(numbers), _ENCODED):
            ndim, dtype, requires_grad, *shape = numbers[start : start + _ENCODED]
            if ndim:
                forms.append(Form(_DTYPES[dtype], bool(requires_grad), tuple(shape[:ndim])))
            else:
                forms.append(None)
        return forms


def narrowed(mask: Tensor | None) -> Tensor | None:
    """With a dimension for the queries, which has one entry where the mask is only expanded along it."""
    if mask is None:
        return None
    if mask.ndim < 2:
        return mask.reshape(1, -1)
    if mask.stride(-2) == 0:
        return mask.narrow(-2, 0, 1)
    return mask


def whole_mask(exchange: Exchange, mask: Tensor | None, forms: Sequence[Form | None]) -> Tensor | None:
    """For all positions. `forms` are those of every rank's mask, and a slice without one hides nothing."""
    slices = exchange.slices
    given = [(form, size) for form, size in zip(forms, slices.sizes, strict=True) if form]
    if not given:
        return None
    if any(form.shape[-2:] == (size, size) for form, size in given):
        raise UsageError(
            "parallel.context: the model makes an attention mask from its slice alone, which says nothing of the other "
            "slices. In place of a triangle, pass is_causal=True. Any other mask must have the shape "
            "(rows, 1, 1, keys), or be for the whole sequence, which st.whole_sequence gives."
        )

    own_forms = {_resized(form, size, slices.size) for form, size in given}
    form = own_forms.pop()
    cut_dims = [dim for dim in (-1, -2) if form.shape[dim] == slices.size]
    if own_forms or (len(given) < slices.ranks and not cut_dims):
        shapes = [form and form.shape for form in forms]
        raise UsageError(
            f"parallel.context: the slices give an attention masks of different kinds, with the shapes {shapes}. "
            "Make the mask in the same way on every slice, whatever it holds."
        )
    if mask is None:
        nothing_hidden = form.dtype == torch.bool  # True, or else a bias of zero
        mask = torch.full(form.shape, nothing_hidden, dtype=form.dtype, device=exchange.device)
        mask.requires_grad_(form.requires_grad)  # so that every rank joins in its backward
    for dim in cut_dims:
        mask = exchange.gather(mask, dim)
    return mask


def combined(masks: Sequence[Tensor | None], is_causal: bool, query: Tensor) -> Tensor | None:
    """One that hides what any of them hides, and the future if `is_causal`. None if there are none."""
    given = [mask for mask in masks if mask is not None]
    if not given:
        return None
    if is_causal:
        shape = query.shape[-2], given[0].shape[-1]
        given.append(torch.ones(shape, dtype=torch.bool, device=query.device).tril())
    if len(given) == 1:
        return given[0]
    first, *others = [_as_bias(mask, query.dtype) for mask in given]
    return sum(others, first)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def _resized(form: Form, size: int, other_size: int) -> Form:
    """As a slice of `other_size` positions would have it."""
    shape = list(form.shape)
    for dim in (-1, -2):
        if shape[dim] == size:
            shape[dim] = other_size
    return form._replace(shape=tuple(shape))
