"""A stand-in for a task of which only the number of parameters is known: a Llama of that size, under AdamW."""

from dataclasses import dataclass

from scaletrain.backends.footprint import Sizes
from scaletrain.tools.metering.axes import Axes
from scaletrain.tools.metering.usage import Moment, Usage
from scaletrain.tools.tracing import Survey, Variant

# Llama 3's proportions.
_HEAD_WIDTH = 128
_KEY_VALUE_HEADS = 8
_MLP_RATIO = 3.5
_VOCABULARY = 128_256
_WIDTH_CUBED = 8.5  # for each parameter


@dataclass(frozen=True)
class Shape:
    """A Llama's sizes."""

    layers: int
    heads: int

    @classmethod
    def of(cls, total: int) -> "Shape":
        """That of Llama 3 for 8 and 70 billion parameters."""
        heads = (_WIDTH_CUBED * total) ** (1 / 3) / _HEAD_WIDTH
        step = 16 if heads > 12 else 2
        one_layer = cls(1, max(1, step * round(heads / step)))
        layers = (total - 2 * one_layer.vocabulary * one_layer.width) / one_layer.block
        return cls(max(1, round(layers)), one_layer.heads)

    @property
    def width(self) -> int:
        return self.heads * _HEAD_WIDTH

    @property
    def key_value_heads(self) -> int:
        """Each serves equally many heads of queries."""
        return max(number for number in range(1, _KEY_VALUE_HEADS + 1) if self.heads % number == 0)

    @property
    def key_width(self) -> int:
        return self.key_value_heads * _HEAD_WIDTH

    @property
    def vocabulary(self) -> int:
        return min(_VOCABULARY, 32 * self.width)

    @property
    def block(self) -> int:
        """A layer's parameters."""
        return int(self.width * ((2 + 3 * _MLP_RATIO) * self.width + 2 * self.key_width))

    def __str__(self) -> str:
        heads = f"{self.heads} heads, {self.key_value_heads} of them for keys and values"
        return f"{self.layers} layers of width {self.width}, and {heads}"


def typical_model(total: int, length: int | None, mixed: bool) -> Survey:
    """Without the `length` of a sequence, the activations are unknown."""
    shape = Shape.of(total)
    if length is None:
        part = total // 32
        sizes = Sizes(total, total, block=part, outside=part, tensor=part // 4, slot_bytes=8, sliced=total - part)
        problem = "To plan for parallel.context, give --sequence-length."
        return Survey({"model": sizes}, activations={}, axes=_axes(shape, {"context": problem}))

    embedding = min(shape.vocabulary * shape.width, total // 4)
    in_blocks = total - 2 * embedding
    sizes = Sizes(total, total, in_blocks // shape.layers, 2 * embedding, embedding, slot_bytes=8, sliced=in_blocks)
    usages = {
        Variant(recompute, half_weights): _usage(shape, mixed, half_weights, recompute).times(length)
        for recompute in (False, True)
        for half_weights in {False, mixed}
    }
    flops = length * (6 * total + 6 * shape.layers * shape.width * length)
    return Survey.of(usages, sizes={"model": sizes}, flops=flops, axes=_axes(shape, {}))


def _axes(shape: Shape, problems: dict[str, str]) -> Axes:
    def tensor_refusal(size: int) -> str | None:
        if shape.key_value_heads % size:
            return f"parallel.tensor: {size} doesn't divide the {shape.key_value_heads} heads of keys and values."
        return None

    return Axes(problems, frozenset([(shape.heads, True)]), tensor_refusal)


def _usage(shape: Shape, mixed: bool, half_weights: bool, recompute: bool) -> Usage:
    """For one token, at the start of the last layer's backward. The loss is taken to hold no logits."""
    width = shape.width
    size = 2 if mixed else 4  # of a product's inputs and outputs
    stream = 2 if half_weights else 4  # of the residual stream, and so of a layer's input
    linear_inputs = 2  # one for the attention, and one for the MLP
    if stream != size:
        linear_inputs = 5  # autocast makes a copy for each product
    whole = width * (2 * (4 + stream) + linear_inputs * size)  # each norm keeps its input in fp32, and its output
    attention = size * 2 * (width + shape.key_width)
    sliced = attention + size * 4 * _MLP_RATIO * width

    held = shape.layers
    inputs = 0
    if recompute:
        held = 1
        inputs = shape.layers * stream * width
    gradients = Moment(whole=2 * stream * width, sliced=2 * size * _MLP_RATIO * width)
    peak = Moment(inputs + held * whole + gradients.whole, held * sliced + gradients.sliced, held * size * width)
    summed = shape.layers * 2 * size * width  # after attention and after the MLP
    return Usage([peak], checkpointed=recompute, exchanged=shape.layers * attention, summed=summed)
