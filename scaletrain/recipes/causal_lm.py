"""Fine-tunes a transformers causal language model, whole or through LoRA. Prompts are not trained on."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import scaletrain as st
from scaletrain.recipes.texts import read_documents

try:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from scaletrain.recipes.pretrained import Pretrained
except ImportError:
    raise st.UsageError("This recipe needs the `recipes` extra, or: pip install transformers") from None

log = logging.getLogger("scaletrain")
IGNORED = -100
Batch = dict[str, torch.Tensor]


class CausalLM(st.Task):
    """Fine-tunes `model`, a name on the Hugging Face hub or a folder, on `data`, which is text or JSON Lines."""

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        data: str | None = None,
        max_length: int = 128,
        lora_rank: int = 0,
        sample_prompt: str = "The",
    ) -> None:
        if max_length < 2 or lora_rank < 0:
            raise st.UsageError("task_args: max_length must be 2 or more, and lora_rank 0 or more.")
        self.name = model
        self.max_length = max_length
        self.lora_rank = lora_rank
        self.sample_prompt = sample_prompt
        self.documents = read_documents(data)
        try:
            self.pretrained = Pretrained(model)
            self.tokenizer = AutoTokenizer.from_pretrained(model)
        except (OSError, ValueError) as error:
            raise st.UsageError(f"task_args.model: can't open {model!r}: {str(error).splitlines()[0]}") from None

    def build(self) -> Any:
        model = self._base_model()
        model.name_or_path = model.config.name_or_path = self.name  # an adapter's export points there
        limit = getattr(model.config, "max_position_embeddings", self.max_length)
        if self.max_length > limit:
            raise st.UsageError(f"task_args.max_length is {self.max_length}, but {self.name} takes {limit} at most.")
        if not self.lora_rank:
            return model
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(
            task_type="CAUSAL_LM", target_modules=lora_targets(model), r=self.lora_rank, lora_alpha=2 * self.lora_rank
        )
        return get_peft_model(model, lora)

    def _base_model(self) -> Any:
        if self.pretrained.complete:
            return self.pretrained.blank()  # its weights are read later, one tensor at a time
        return AutoModelForCausalLM.from_pretrained(self.name)

    def models(self) -> dict[str, st.Model]:
        with tempfile.TemporaryDirectory() as folder:  # so that the export holds the tokenizer too
            self.tokenizer.save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}
        if self.pretrained.complete:
            return {"lm": st.Model(self.build, weights=self.pretrained, init=self.init_lora, files=files)}
        log.warning("%s can't be read tensor by tensor, so every rank loads it whole.", self.name)
        return {"lm": st.Model(self.build, files=files)}

    def init_lora(self, module: Any) -> None:
        """Gives the adapters their first values, which the pretrained weights don't hold."""
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", True)

    def data(self) -> dict[str, st.Data]:
        prompts = self.tokenizer([prompt for prompt, _ in self.documents], verbose=False)
        texts = self.tokenizer([text for _, text in self.documents], add_special_tokens=False, verbose=False)
        examples = []
        cut_short = 0
        for (prompt, _), prompt_ids, text_ids in zip(
            self.documents, prompts["input_ids"], texts["input_ids"], strict=True
        ):
            if self.tokenizer.eos_token_id is not None:
                text_ids.append(self.tokenizer.eos_token_id)
            tokens = torch.tensor(prompt_ids + text_ids)
            labels = torch.tensor([IGNORED] * len(prompt_ids) + text_ids)
            # Plain text goes on in further examples. A completion would lose its prompt there, so it is cut short.
            if prompt:
                examples.append((tokens[: self.max_length], labels[: self.max_length]))
                if len(tokens) > self.max_length:
                    cut_short += 1
            else:
                for start in range(0, len(tokens) - 1, self.max_length - 1):
                    end = start + self.max_length
                    examples.append((tokens[start:end], labels[start:end]))
        if cut_short:
            log.warning(
                "%d example(s) are longer than max_length, %d tokens, and are cut short.", cut_short, self.max_length
            )
        return {"train": st.Data(examples, collate=self.collate, length=lambda index: len(examples[index][0]))}

    def collate(self, examples: list[tuple[torch.Tensor, torch.Tensor]]) -> Batch:
        """Padding follows the text, where causal attention never looks, so it needs no mask."""
        tokens, labels = zip(*examples, strict=True)
        return {
            "tokens": pad_sequence(list(tokens), batch_first=True)[:, :-1],
            "labels": pad_sequence(list(labels), batch_first=True, padding_value=IGNORED)[:, 1:],
        }

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def flops(self, batch: Batch) -> float:
        per_parameter = 4 if self.lora_rank else 6  # frozen weights need no gradient
        return per_parameter * self.pretrained.size * batch["tokens"].numel()

    def loss(self, batch: Batch, ctx: st.Context) -> torch.Tensor:
        tokens = batch["tokens"]
        logits = ctx.models["lm"](input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten(), ignore_index=IGNORED)

    def evaluate(self, ev: st.Evaluation) -> None:
        super().evaluate(ev)
        prompt = self.tokenizer(self.sample_prompt, return_tensors="pt").to(ev.device)
        length = prompt["input_ids"].shape[1] + min(40, self.max_length // 2)
        tokens = ev.models["lm"].generate(
            **prompt, max_length=length, do_sample=True, pad_token_id=self.tokenizer.eos_token_id
        )
        ev.text("sample", self.tokenizer.decode(tokens[0], skip_special_tokens=True))


def lora_targets(model: Any) -> list[str] | str | None:
    """None takes peft's choice. For a family that it doesn't list, we make its usual one."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    if model.config.model_type in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        return None
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    targets: list[str] | str = "all-linear"
    if {"q_proj", "v_proj"} <= names:
        targets = ["q_proj", "v_proj"]
    log.info("peft lists no LoRA targets for %s, so they are: %s.", model.config.model_type, targets)
    return targets
