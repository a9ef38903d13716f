"""A pretrained causal language model, whole or under LoRA, as an st.Model."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

import scaletrain as st
from scaletrain.recipes.language.lora import add_lora
from scaletrain.recipes.pretrained import Pretrained

log = logging.getLogger("scaletrain")


class LanguageModel:
    """`name` is a name on the Hugging Face hub, or a folder. `lora` holds settings of peft's LoraConfig."""

    def __init__(
        self, name: str, lora_rank: int = 0, lora: dict[str, Any] | None = None, quantize: str | None = None
    ) -> None:
        if quantize is not None:
            raise st.UsageError("task_args.quantize is not supported.")
        self.name = name
        self.has_lora = bool(lora_rank) or lora is not None
        self.lora = {"r": lora_rank or 8} | (lora or {})
        try:
            self.pretrained = Pretrained(name)
        except (OSError, ValueError) as error:
            raise st.UsageError(f"task_args.model: can't open {name!r}: {str(error).splitlines()[0]}") from None

    def build(self) -> Any:
        """The module. Where the pretrained weights can be read one tensor at a time, it doesn't have them yet."""
        if self.pretrained.complete:
            model = self.pretrained.blank()
        else:
            model = AutoModelForCausalLM.from_pretrained(self.name)
        model.name_or_path = model.config.name_or_path = self.name  # an adapter's export points there
        if not self.has_lora:
            return model
        return add_lora(model, self.lora)

    def init(self, module: Any) -> None:
        """Gives the adapters their first values, which the pretrained weights don't hold."""
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", True)

    def declare(
        self,
        tokenizer: Any,
        build: Callable[[], Any] | None = None,
        init: Callable[[Any], None] | None = None,
        frozen: bool = False,
    ) -> st.Model:
        """The model for `Task.models`. `build` and `init` are the task's own, where it has them."""
        with tempfile.TemporaryDirectory() as folder:  # so that the export holds the tokenizer too
            tokenizer.save_pretrained(folder)
            files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}
        build = build or self.build
        if self.pretrained.complete:
            return st.Model(build, weights=self.pretrained, init=init or self.init, files=files, frozen=frozen)
        log.warning("%s can't be read tensor by tensor, so every rank loads it whole.", self.name)
        return st.Model(build, files=files, frozen=frozen)
