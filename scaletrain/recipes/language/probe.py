"""Tests a model before it is trained: whether packed documents leak, and whether its loss can do without logits.

Both depend on the model's code and config, not on what it has learned. So the test runs on the CPU, on random weights
that share their memory, with one layer of each kind. It needs no other rank, and comes before any weight is loaded.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from scaletrain.recipes.corpus.examples import IGNORED
from scaletrain.recipes.language.attention import separate_documents
from scaletrain.recipes.language.collating import Batch, model_inputs, packed, padded
from scaletrain.recipes.language.head import Head, full_cross_entropy

_LENGTHS = (4, 9, 8, 3)  # two of them share a group in the attention
_CLASSES = 32
_PERIOD = 65_537  # of the random weights; a prime, so that no two rows are alike
_ROUNDING = 1e-3  # of a token's loss, which is near 20 here


@dataclass(frozen=True)
class Findings:
    """What the probe has found. Each problem is a phrase that follows the model's name."""

    kind: type[nn.Module]  # the class that was tested
    head: Head
    head_problem: str | None
    packing_problem: str | None
    has_dropout: bool


def probe(blank: Callable[[], Any], max_length: int) -> Findings:
    """Test the model that `blank` builds. It draws nothing from the run's random numbers."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        with init_empty_weights(include_buffers=False):
            model = blank()
        head = Head.from_config(model.config)
        texts = [torch.randint(3, _CLASSES, (length,)) for length in _LENGTHS]
        examples = [(tokens, tokens) for tokens in texts]
        try:
            _make_small(model)
            with_dropout = _losses(model.train(), padded(examples))
            expected = _losses(model.eval(), padded(examples))
        except Exception as error:  # such as code that runs on a GPU only
            problem = f"can't be tested on the CPU ({_first_line(error)})"
            return Findings(type(model), head, problem, problem, has_dropout=False)
        return Findings(
            kind=type(model),
            head=head,
            head_problem=_head_problem(model, head, padded(examples), expected),
            packing_problem=_problem_of_long_rows(model.config, max_length)
            or _packing_problem(model, packed(examples), expected),
            has_dropout=not torch.allclose(with_dropout, expected, rtol=0, atol=_ROUNDING),
        )


def _problem_of_long_rows(config: Any, max_length: int) -> str | None:
    """These show only after thousands of tokens, so they are looked up instead of tested."""
    text = config.get_text_config()
    if getattr(text, "attn_temperature_tuning", False):
        return "leaks between packed documents: it scales its attention by a token's place in the whole row"
    rope = getattr(text, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings") or getattr(text, "original_max_position_embeddings", 0)
    if rope.get("rope_type") == "longrope" and max_length - 1 > switch:  # an example's last token is no input
        return (
            f"leaks between documents: one of over {switch:,} tokens changes the rotary embedding of its whole "
            "micro-batch, padded too. A lower max_length avoids that, and so does micro_batch_size 1"
        )
    return None


def _packing_problem(model: Any, batch: Batch, expected: Tensor) -> str | None:
    try:
        separate_documents(model)
        difference = (_losses(model, batch) - expected).abs().max()
    except Exception as error:
        return f"can't keep packed documents apart, so they would leak into each other ({_first_line(error)})"
    if not difference <= _ROUNDING:
        return f"leaks between packed documents: in a test, a token's loss changed by {difference:.2g}"
    return None


def _head_problem(model: Any, head: Head, batch: Batch, expected: Tensor) -> str | None:
    try:
        chunked = head.cross_entropy(model, model_inputs(batch), batch["labels"], "none")
    except Exception as error:
        return f"doesn't make its logits by one call of a linear layer ({_first_line(error)})"
    if not (chunked[batch["labels"] != IGNORED] - expected).abs().max() <= _ROUNDING:
        return "changes its logits after its head"
    return None


def _losses(model: Any, batch: Batch) -> Tensor:
    """Each token's, from all the logits."""
    labels = batch["labels"]
    return full_cross_entropy(model, model_inputs(batch), labels, "none")[labels != IGNORED]


def _make_small(model: Any) -> None:
    """Leave the model few layers and few classes, and give it random weights."""
    config = model.config.get_text_config()
    for layers in list(model.modules()):
        if isinstance(layers, nn.ModuleList) and len(layers) == getattr(config, "num_hidden_layers", None):
            del layers[_layers_needed(layers, getattr(config, "layer_types", None)) :]
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear):
        head.weight = nn.Parameter(torch.empty(_CLASSES, head.in_features))
        if head.bias is not None:
            head.bias = nn.Parameter(torch.empty(_CLASSES))
    _fill_with_noise(model)
    if isinstance(head, nn.Linear):
        head.weight = nn.Parameter(8 * head.weight)  # logits that are large enough to show a soft cap
    model.float()
    model.set_experts_implementation("eager")  # the others need each expert in memory of its own


def _layers_needed(layers: nn.ModuleList, types: list[str] | None) -> int:
    """How many of the first layers hold one of each kind. A second lets a leak in the first reach other tokens."""
    first_of_kind: dict[Any, int] = {}
    for number, layer in enumerate(layers):
        names = tuple(name for name, _ in layer.named_parameters())
        first_of_kind.setdefault((names, types and types[number]), number)
    return max(2, 1 + max(first_of_kind.values()))


def _fill_with_noise(model: Any) -> None:
    """Make the matrices overlapping views of one buffer, so that together they take the memory of the largest."""
    matrices = []
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim < 2:
                setattr(module, name, nn.Parameter(torch.randn(parameter.shape)))
                continue
            strides = [1] * parameter.ndim
            if not isinstance(module, nn.Embedding):  # a matrix product would copy rows that overlap
                strides[-2] = parameter.shape[-1]
            matrices.append((module, name, parameter.shape, strides))

    reach = max(sum(map(operator.mul, shape, strides)) for _, _, shape, strides in matrices)
    noise = torch.randn(_PERIOD) / math.sqrt(model.get_input_embeddings().weight.shape[1])
    buffer = noise.repeat(1 + (reach + len(matrices)) // _PERIOD)
    for offset, (module, name, shape, strides) in enumerate(matrices):
        setattr(module, name, nn.Parameter(buffer.as_strided(shape, strides, offset)))


def _first_line(error: Exception) -> str:
    lines = str(error).splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}"
