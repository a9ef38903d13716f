"""Decides between padding and packing for a language model, and computes its loss on either."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import scaletrain as st
from scaletrain.recipes.corpus.examples import Example
from scaletrain.recipes.language.attention import separate_documents, separates_documents
from scaletrain.recipes.language.collating import (
    PACKED_SEQUENCE,
    PADDED_SEQUENCE,
    Batch,
    model_inputs,
    packed,
    padded,
    sums_by_example,
)
from scaletrain.recipes.language.head import Head, full_cross_entropy
from scaletrain.recipes.language.model import LanguageModel
from scaletrain.recipes.language.probe import Findings, probe

log = logging.getLogger("scaletrain")

_LENGTHS_SAMPLED = 1000
_FULL_ENOUGH = 0.99


class Batcher:
    """Micro-batches for `lm`, and losses on them.

    Args:
        pack: None packs if that changes nothing but the speed.
        own_model: The task builds the model in its own way, which may change the logits, so the loss uses them all.
        dropout: False says that the task runs the model in eval mode.
    """

    def __init__(
        self,
        lm: LanguageModel,
        max_length: int,
        pack: bool | None = None,
        *,
        own_model: bool = False,
        dropout: bool = True,
    ) -> None:
        if not isinstance(pack, bool | None):
            raise st.UsageError(f"task_args.pack is {pack!r}. Give true or false, or leave it out.")
        self._lm = lm
        self._max_length = max_length
        self._wanted = pack
        self._own_model = own_model
        self._dropout = dropout
        self._said_full_logits = False

    def look_at(self, examples: Any) -> None:
        """Before `pack` is read: examples of one length, as from token files, have no padding to save."""
        if self._wanted is not None or "pack" in vars(self):
            return
        stride = 1 + len(examples) // _LENGTHS_SAMPLED
        lengths = [examples.length(index) for index in range(0, len(examples), stride)]
        if sum(lengths) >= _FULL_ENOUGH * len(lengths) * max(lengths):
            log.info("Examples are not packed, since they need next to no padding.")
            self._wanted = False

    @cached_property
    def pack(self) -> bool:
        """Whether examples are packed. The first read tests the model."""
        findings = self._findings
        if self._wanted is False:
            return False
        name = self._lm.name
        if findings.packing_problem and self._wanted:
            raise st.UsageError(f"task_args.pack is true, but {name} {findings.packing_problem}. Set pack to false.")
        if findings.packing_problem:
            log.warning("Examples are padded, not packed, because %s %s.", name, findings.packing_problem)
            return False
        if not self._wanted and self._has_dropout():
            log.info(
                "Examples are padded, since packing would draw other dropout masks. task_args.pack=true is faster."
            )
            return False
        log.info("Examples are packed. A test of %s found no leak between documents.", name)
        return True

    def prepare(self, module: Any) -> None:
        """Make a newly built module ready for these micro-batches."""
        if self.pack:
            separate_documents(_without_adapters(module))

    def declare(self, examples: Any, collate: Callable[[list[Any]], Batch]) -> st.Data:
        """The set for `Task.data`. `collate` is the task's, which goes through this one's."""
        sequence: Sequence[str] = PADDED_SEQUENCE
        if self.pack:
            sequence = PACKED_SEQUENCE
        return st.Data(examples, collate=collate, length=examples.length, pack=self.pack, sequence=sequence)

    def collate(self, examples: Sequence[Example]) -> Batch:
        if self.pack:
            return packed(examples)
        return padded(examples)

    def cross_entropy(self, module: Any, batch: Batch, reduction: str = "mean") -> Tensor:
        """The loss over the labelled tokens, without logits wherever the head allows it."""
        if "documents" in batch:
            _require_prepared(module)
        problem = self._findings.head_problem or self._changed_head(module)
        if not problem:
            return self._findings.head.cross_entropy(module, model_inputs(batch), batch["labels"], reduction)
        self._say_full_logits(problem)
        return full_cross_entropy(module, model_inputs(batch), batch["labels"], reduction)

    def log_probabilities(self, module: Any, batch: Batch) -> Tensor:
        """For each example, in their order, the log-probability of all its labelled tokens."""
        return -sums_by_example(st.whole_sequence(self.cross_entropy(module, batch, "none")), batch)

    @cached_property
    def _findings(self) -> Findings:
        return probe(self._lm.pretrained.blank, self._max_length)

    def _has_dropout(self) -> bool:
        in_adapters = bool(self._lm.lora.get("lora_dropout"))
        return self._dropout and (self._findings.has_dropout or in_adapters)

    def _changed_head(self, module: Any) -> str | None:
        """The probe has seen the plain model. A task may have built more around it."""
        if self._own_model:
            return "is built by a subclass. If that leaves the logits alone, give pack as true or false"
        model = _without_adapters(module)
        if type(model).forward is not self._findings.kind.forward:
            return "is inside a module of the task's own"
        if type(model.get_output_embeddings()).forward is not nn.Linear.forward:
            return "has a head that is no plain linear layer, as under an adapter"
        if Head.from_config(model.config) != self._findings.head:
            return "has another scale or soft cap than its stored config"
        return None

    @torch.compiler.disable
    def _say_full_logits(self, problem: str) -> None:
        if not self._said_full_logits:
            log.warning("The loss builds all the logits, which takes more memory: %s %s.", self._lm.name, problem)
            self._said_full_logits = True


def _without_adapters(module: Any) -> Any:
    if hasattr(module, "get_base_model"):
        return module.get_base_model()
    return module


def _require_prepared(module: Any) -> None:
    """A model that ignores the documents' bounds would train on, and be wrong."""
    if not separates_documents(_without_adapters(module)):
        raise st.UsageError(
            "The examples are packed, but the task has built a model that doesn't keep them apart. Start from the "
            "recipe's own build(), and keep its attention, or set task_args.pack to false."
        )
