"""Direct preference optimisation (DPO): a language model learns to prefer chosen answers more than it did at first."""

from typing import Any

import torch
import torch.nn.functional as F

import scaletrain as st
from scaletrain.recipes.corpus import open_pairs, open_tokenizer
from scaletrain.recipes.corpus.examples import Example
from scaletrain.recipes.language.batches import Batcher
from scaletrain.recipes.language.collating import Batch
from scaletrain.recipes.language.model import LanguageModel


class DPO(st.Task):
    """Trains `model` on the pairs in `data`. A larger `beta` keeps it closer to the reference, its frozen copy."""

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        data: str | list[str] | None = None,
        max_length: int = 512,
        beta: float = 0.1,
        *,
        validation_data: str | list[str] | None = None,
        chat_template: str | None = None,
        pack: bool | None = None,
        lora_rank: int = 0,
        lora: dict[str, Any] | None = None,
        quantize: str | None = None,
        cache_dir: str | None = None,
    ) -> None:
        if not 0 < beta < torch.inf:
            raise st.UsageError(f"task_args.beta must be above 0, such as 0.1, not {beta}.")
        if lora and lora.get("init_lora_weights") is False:
            raise st.UsageError("Remove task_args.lora.init_lora_weights: random adapters would change the reference.")
        self.beta = beta
        self.files = data
        self.validation_files = validation_data
        self.max_length = max_length
        self.cache_dir = cache_dir
        self.is_chat = False  # until the data has been read
        self.lm = LanguageModel(model, lora_rank, lora, quantize)
        self.tokenizer = open_tokenizer(model, chat_template)
        self.batcher = Batcher(self.lm, max_length, pack, dropout=False)

    def build(self) -> Any:
        module = self.lm.build_for(self.max_length, self.tokenizer, self.is_chat)
        self.batcher.prepare(module)
        return module

    def models(self) -> dict[str, st.Model]:
        """They start alike, since new adapters add nothing. Every start reads the reference from `model` again."""
        return {
            "lm": self.lm.declare(self.tokenizer, self.build),
            "reference": self.lm.declare(self.tokenizer, self.build, frozen=True),
        }

    def data(self) -> dict[str, st.Data]:
        sets = {"train": self.open(self.files, "train")}
        if self.validation_files is not None:
            sets["val"] = self.open(self.validation_files, "validation")
        return sets

    def open(self, files: str | list[str] | None, split: str) -> st.Data:
        pairs = open_pairs(files, self.tokenizer, self.max_length, self.cache_dir, split=split)
        self.is_chat |= pairs.is_chat
        return self.batcher.declare(pairs, self.collate)

    def collate(self, pairs: list[tuple[Example, Example]]) -> Batch:
        """The chosen examples, and then the rejected ones."""
        chosen, rejected = zip(*pairs, strict=True)
        return self.batcher.collate([*chosen, *rejected])

    def loss(self, batch: Batch, ctx: st.Context) -> torch.Tensor:
        with torch.no_grad():
            reference = self.batcher.log_probabilities(ctx.models["reference"], batch)
        policy = self.batcher.log_probabilities(ctx.models["lm"].eval(), batch)  # dropout would drown the margin
        chosen, rejected = (self.beta * (policy - reference)).chunk(2)
        margin = chosen - rejected
        ctx.log(chosen_reward=chosen.mean(), rejected_reward=rejected.mean())
        ctx.log(margin=margin.mean(), accuracy=(margin > 0).float().mean())
        return -F.logsigmoid(margin).mean()
