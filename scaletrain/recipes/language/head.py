"""Runs a transformers model up to its output layer, and computes the loss from there without the logits."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import scaletrain as st


@dataclass(frozen=True)
class Head:
    """What a model does to the output of its head to make logits."""

    scale: float
    softcap: float | None

    @classmethod
    def from_config(cls, config: Any) -> "Head":
        """By the keys of Gemma, Cohere, Granite and Falcon-H1. The probe checks the result against the model."""
        text = config.get_text_config()
        scale = _number(text, "logit_scale") or _number(text, "lm_head_multiplier") or 1.0
        scale /= _number(text, "logits_scaling") or 1.0
        return cls(scale, _number(text, "final_logit_softcapping"))

    @torch.compiler.disable
    def cross_entropy(self, model: Any, inputs: dict[str, Any], labels: Tensor, reduction: Any) -> Tensor:
        """The whole model is called, so that everything around its layers takes effect, such as an adapter's hooks."""
        losses = []

        # Inside the head's call, where every backend has its weight gathered.
        def intercept(layer: nn.Linear, arguments: tuple[Tensor]) -> Tensor:
            (hidden,) = arguments
            loss = st.chunked_cross_entropy(
                hidden,
                layer.weight,
                labels,
                bias=layer.bias,
                softcap=self.softcap,
                scale=self.scale,
                reduction=reduction,
            )
            losses.append(loss)
            return hidden[:, :0].detach()

        with model.get_output_embeddings().register_forward_pre_hook(intercept):
            model(**inputs)
        (loss,) = losses
        return loss


def full_cross_entropy(model: Any, inputs: dict[str, Any], labels: Tensor, reduction: str) -> Tensor:
    """The same loss from all the logits, for a head that is no plain linear layer."""
    logits = model(**inputs).logits
    losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction=reduction)
    if reduction == "none":
        return losses.view_as(labels)
    return losses


def _number(config: Any, key: str) -> float | None:
    """Some families have a word under the same key."""
    value = getattr(config, key, None)
    if isinstance(value, int | float) and value:
        return float(value)
    return None
