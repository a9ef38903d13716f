"""Trains a transformers causal language model, whole or through LoRA, on text, completions or chats."""

import logging
from functools import cached_property
from typing import Any

import torch

import scaletrain as st
from scaletrain.recipes.corpus import open_tokenizer
from scaletrain.recipes.corpus.examples import IGNORED, Example
from scaletrain.recipes.language.batches import Batcher
from scaletrain.recipes.language.collating import Batch
from scaletrain.recipes.language.model import LanguageModel
from scaletrain.recipes.language.sets import Corpora, Files
from scaletrain.recipes.texts import Document, read_documents

log = logging.getLogger("scaletrain")


class CausalLM(st.Task):
    """Trains `model`, a name on the Hugging Face hub or a folder. docs/language-models.md describes the arguments."""

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        data: Files | None = None,
        max_length: int = 128,
        lora_rank: int = 0,
        sample_prompt: str = "The",
        *,
        validation_data: Files | None = None,
        mixture: dict[str, float] | None = None,
        loss_by_source: bool | None = None,
        chat_template: str | None = None,
        pack: bool | None = None,
        lora: dict[str, Any] | None = None,
        quantize: str | None = None,
        cache_dir: str | None = None,
    ) -> None:
        if max_length < 2 or lora_rank < 0:
            raise st.UsageError("task_args: max_length must be 2 or more, and lora_rank 0 or more.")
        own_model = False
        if pack is None and type(self) is not CausalLM:
            log.info("Examples are padded, as a subclass may expect. If it takes packed ones, give it pack=True.")
            pack = False
            own_model = (type(self).build, type(self).models) != (CausalLM.build, CausalLM.models)
        self.name = model
        self.files = data
        self.max_length = max_length
        self.lora_rank = lora_rank
        self.sample_prompt = sample_prompt
        self.validation_files = validation_data
        self.mixture = mixture
        self.loss_by_source = loss_by_source
        self.cache_dir = cache_dir
        self.is_chat = False  # until the data has been read
        self.lm = LanguageModel(model, lora_rank, lora, quantize)
        self.pretrained = self.lm.pretrained
        self.tokenizer = open_tokenizer(model, chat_template)
        self.batcher = Batcher(self.lm, max_length, pack, own_model=own_model)

    def build(self) -> Any:
        model = self.lm.build_for(self.max_length, self.tokenizer, self.is_chat)
        self.batcher.prepare(model)
        return model

    def init_lora(self, module: Any) -> None:
        self.lm.init(module)

    def models(self) -> dict[str, st.Model]:
        return {"lm": self.lm.declare(self.tokenizer, self.build, self.init_lora)}

    @cached_property
    def documents(self) -> list[Document]:
        """The text in memory, for a subclass. If it reads or sets this, the training is on this list."""
        return read_documents(self.files)  # type: ignore[arg-type]  # which refuses several sources

    def data(self) -> dict[str, st.Data]:
        corpora = Corpora(self.tokenizer, self.max_length, self.cache_dir, self.loss_by_source)
        opened: dict[str, Any] = {}
        if "documents" in vars(self):
            opened["train"] = corpora.of_documents(self.documents)
        else:
            opened["train"] = corpora.open(self.files, self.mixture)
        if self.validation_files is not None:
            opened["val"] = corpora.open(self.validation_files, split="validation")
        self.is_chat = corpora.has_chats
        self.batcher.look_at(opened["train"])
        return {name: self.batcher.declare(examples, self.collate) for name, examples in opened.items()}

    def collate(self, examples: list[Example]) -> Batch:
        return self.batcher.collate(examples)

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def flops(self, batch: Batch) -> float:
        per_parameter = 4 if self.lm.has_lora else 6  # frozen weights need no gradient
        return per_parameter * self.pretrained.size * batch["labels"].numel()

    def loss(self, batch: Batch, ctx: st.Context) -> torch.Tensor:
        return self.batcher.cross_entropy(ctx.models["lm"], batch)

    def evaluate(self, ev: st.Evaluation) -> None:
        super().evaluate(ev)
        if self.is_chat:
            question = [{"role": "user", "content": self.sample_prompt}]
            prompt = self.tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
        else:
            prompt = self.tokenizer(self.sample_prompt, return_tensors="pt")
        length = prompt["input_ids"].shape[1] + min(40, self.max_length // 2)
        tokens = ev.models["lm"].generate(
            **prompt.to(ev.device), max_length=length, do_sample=True, pad_token_id=self.tokenizer.eos_token_id
        )
        ev.text("sample", self.tokenizer.decode(tokens[0], skip_special_tokens=True))
