"""Words for why a model or a loss can't be split."""

from torch import nn

from scaletrain.train_module.context.trace import Difference, Layer
from scaletrain.train_module.losses import HOW_TO_COUNT_SLICES, Miscount

_POSITIONS = (
    "If it counts positions from 0, as torch.arange(length) does, make them in collate instead, name them in "
    "`sequence`, and pass them in, to a transformers model as position_ids."
)
_SET_TO_ONE = "Set parallel.context to 1 for this model."
FOUND_LATE = "This didn't show at the start, so the steps since then may be wrong too."


def of_difference(difference: Difference, function: str) -> str:
    layer = difference.layer
    if layer is None:
        return (
            f"parallel.context: {function} gives a model other inputs on a slice than that slice has in the whole "
            f"sequence. Shift tokens in collate, and not here. {_POSITIONS}"
        )
    start = f"parallel.context can't split {layer}"
    if isinstance(layer.module, nn.RNNBase):
        return f"{start}: it is a recurrent layer along the sequence. {_SET_TO_ONE}"
    if hasattr(layer.module, "kernel_size"):
        return f"{start}: it is a convolution or pooling along the sequence. {_SET_TO_ONE}"
    if difference.in_integers:
        return f"{start}: it computes other positions on a slice than in the whole sequence. {_POSITIONS}"
    return _of_other_attention(layer) or (
        f"{start}: its results on a slice are not those in the whole sequence. Positions may mix only through "
        "F.scaled_dot_product_attention or st.whole_attention, and not through a recurrence, a convolution, a mean "
        f"or an attention of another kind. {_POSITIONS}"
    )


def _of_other_attention(layer: Layer) -> str | None:
    """For an attention layer of transformers' that doesn't call torch's function."""
    implementation = getattr(getattr(layer.module, "config", None), "_attn_implementation", None) or "sdpa"
    if "sdpa" in implementation or "attention" not in type(layer.module).__name__.lower():
        return None
    return (
        f"parallel.context can't split {layer}: it attends by {implementation!r}. "
        'Build the model with attn_implementation="sdpa".'
    )


def of_pooling(layer: Layer) -> str:
    return (
        f"parallel.context can't split {layer}: it gives one result for each example, as after pooling, from its "
        "slice alone. Pool st.whole_sequence(hidden) instead, or set parallel.context to 1."
    )


def of_rows(function: str) -> str:
    return (
        f"parallel.context: {function} gives the batch_loss other rows on a slice than on whole sequences. "
        "Compute them from st.whole_sequence(hidden)."
    )


def of_loss(function: str, term: str, whole: float, combined: float, has_count: bool) -> str:
    if term:
        function = f"the term {term!r} of {function}"
    weighted = "by their lengths, since there is no count"
    if has_count:
        weighted = "by their counts"
    return (
        f"parallel.context: in a test, {function} is {whole:.6g} on whole sequences, but {combined:.6g} on their "
        f"slices, weighted {weighted}. It must be a mean over positions, with a count(batch) of those that it is "
        "over, and with labels that are shifted in collate. Any other loss can use st.whole_sequence(values)."
    )


def of_count(function: str, found: Miscount) -> str:
    return (
        f"parallel.context: {function} gives {found.whole:g} for a micro-batch, but {found.added:g} for its slices "
        f"together. {HOW_TO_COUNT_SLICES}"
    )


def of_failure(function: str, error: Exception, running: list[Layer], sliced: bool, unnamed: list[str]) -> str:
    place = function
    if running:
        place = str(running[-1])
        other_attention = _of_other_attention(running[-1])
        if other_attention:
            return other_attention
    inputs = "a micro-batch that is cut to a few positions"
    if sliced:
        inputs = "slices, though not on whole sequences"
    advice = "The model must take sequences of any length, and `sequence` must name every key that follows them."
    if sliced and running and "attention" in type(running[-1].module).__name__.lower():
        advice = "An attention must go through F.scaled_dot_product_attention or st.whole_attention."
    elif unnamed:
        advice = f"Should `sequence` name {unnamed} too?"
    return f"parallel.context: in a test, {place} fails on {inputs} ({type(error).__name__}: {error}). {advice}"
