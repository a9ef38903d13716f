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
    """`model` is a name on the Hugging Face hub or a folder. `data` is text or JSON Lines."""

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
        self.name, self.max_length, self.lora_rank, self.sample_prompt = model, max_length, lora_rank, sample_prompt
        self.documents = read_documents(data)
        try:
            self.pretrained, self.tokenizer = Pretrained(model), AutoTokenizer.from_pretrained(model)
        except (OSError, ValueError) as error:
            raise st.UsageError(f"task_args.model: can't open {model!r}: {str(error).splitlines()[0]}") from None

    def build(self) -> Any:
        model = self.pretrained.blank() if self.pretrained.complete else AutoModelForCausalLM.from_pretrained(self.name)
        model.name_or_path = model.config.name_or_path = self.name  # an adapter's export points there
        if self.max_length > (limit := getattr(model.config, "max_position_embeddings", self.max_length)):
            raise st.UsageError(f"task_args.max_length is {self.max_length}, but {self.name} takes {limit} at most.")
        if not self.lora_rank:
            return model
        from peft import LoraConfig, get_peft_model

        size = {"r": self.lora_rank, "lora_alpha": 2 * self.lora_rank}
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=lora_targets(model), **size))

    def models(self) -> dict[str, st.Model]:
        with tempfile.TemporaryDirectory() as folder:  # so that the export holds the tokenizer too
            self.tokenizer.save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}
        if self.pretrained.complete:
            return {"lm": st.Model(self.build, weights=self.pretrained, init=self.init_lora, files=files)}
        log.warning("%s can't be read tensor by tensor, so every rank loads it whole.", self.name)
        return {"lm": st.Model(self.build, files=files)}

    def init_lora(self, module: Any) -> None:
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", True)

    def data(self) -> dict[str, st.Data]:
        prompts = self.tokenizer([prompt for prompt, _ in self.documents], verbose=False)["input_ids"]
        texts = self.tokenizer([text for _, text in self.documents], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        examples, cut = [], 0
        for (written, _), prompt, text in zip(self.documents, prompts, texts, strict=True):
            text += [self.tokenizer.eos_token_id] * (self.tokenizer.eos_token_id is not None)
            tokens, labels = torch.tensor(prompt + text), torch.tensor([IGNORED] * len(prompt) + text)
            # Plain text goes on in further examples. A completion would lose its prompt there, so it is cut short.
            cut += bool(written) and len(tokens) > self.max_length
            for start in range(0, 1 if written else len(tokens) - 1, self.max_length - 1):
                examples.append((tokens[start : start + self.max_length], labels[start : start + self.max_length]))
        if cut:
            log.warning("%d example(s) are longer than max_length, %d tokens, and are cut short.", cut, self.max_length)
        return {"train": st.Data(examples, collate=self.collate, length=lambda index: len(examples[index][0]))}

    def collate(self, examples: list[tuple[torch.Tensor, torch.Tensor]]) -> Batch:
        """Padding follows the text, where causal attention never looks, so it needs no mask."""
        tokens, labels = zip(*examples, strict=True)
        return {
            "tokens": pad_sequence(list(tokens), True)[:, :-1],
            "labels": pad_sequence(list(labels), True, IGNORED)[:, 1:],
        }

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def flops(self, batch: Batch) -> float:
        return (4 if self.lora_rank else 6) * self.pretrained.size * batch["tokens"].numel()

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
    targets = ["q_proj", "v_proj"] if {"q_proj", "v_proj"} <= names else "all-linear"
    log.info("peft lists no LoRA targets for %s, so they are: %s.", model.config.model_type, targets)
    return targets
