"""A pretrained causal language model, whole or under LoRA, as an st.Model."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

import scaletrain as st
from scaletrain.recipes.corpus import end_of_turn_ids
from scaletrain.recipes.language.lora import add_lora, read_settings
from scaletrain.recipes.pretrained import Pretrained

log = logging.getLogger("scaletrain")


class LanguageModel:
    """`name` is a name on the Hugging Face hub, or a folder. `lora` holds settings of peft's LoraConfig."""

    def __init__(
        self, name: str, lora_rank: int = 0, lora: dict[str, Any] | None = None, quantize: str | None = None
    ) -> None:
        self.name = name
        self._settings = read_settings(lora_rank, lora)
        self.has_lora = bool(lora_rank) or lora is not None
        self.lora = self._settings.model_dump(exclude_unset=True)
        self.quantize = quantize
        if quantize not in (None, "nf4", "4bit", "8bit"):
            raise st.UsageError(f'task_args.quantize should be "nf4", "4bit" or "8bit", not {quantize!r}.')
        if quantize and not self.has_lora:
            raise st.UsageError("task_args.quantize needs LoRA, since quantized weights can't train. Add lora_rank: 8.")
        try:
            self.pretrained = Pretrained(name)
        except (OSError, ValueError) as error:
            raise st.UsageError(f"task_args.model: can't open {name!r}: {str(error).splitlines()[0]}") from None
        self._why_whole = self._reason_to_load_whole()
        if quantize and self._why_whole:
            raise st.UsageError(
                f"task_args.quantize reads the model tensor by tensor, but {self._why_whole}. Remove one of the two."
            )

    def _reason_to_load_whole(self) -> str | None:
        if not self.pretrained.complete:
            return f"{self.name} can't be read tensor by tensor"
        if self._settings.needing_values():
            return f"lora.{self._settings.needing_values()[0]} needs the base model's values"
        return None

    def build(self) -> Any:
        """The module. Where the pretrained weights can be read one tensor at a time, it doesn't have them yet."""
        if not self._why_whole:
            model = self.pretrained.blank()
        elif self._settings.needing_values():  # PiSSA's remainder would be rounded in 16 bits
            model = AutoModelForCausalLM.from_pretrained(self.name).float()
        else:
            model = AutoModelForCausalLM.from_pretrained(self.name)
        model.name_or_path = model.config.name_or_path = self.name  # an adapter's export points there
        if not self.has_lora:
            return model
        return add_lora(model, self._settings)

    def build_for(self, max_length: int, tokenizer: Any, is_chat: bool) -> Any:
        """The module, if it takes examples of `max_length`. For chats, its generation stops at the end of a turn."""
        module = self.build()
        limit = getattr(module.config, "max_position_embeddings", max_length)
        if max_length > limit:
            raise st.UsageError(f"task_args.max_length is {max_length}, but {self.name} takes {limit} at most.")
        if is_chat:
            _stop_at(module.generation_config, end_of_turn_ids(tokenizer))
        return module

    def init(self, module: Any) -> None:
        """Gives the adapters their first values, which the pretrained weights don't hold."""
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", self._settings.init_lora_weights)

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
        if not self._why_whole:
            init = init or self.init
            return st.Model(
                build, weights=self.pretrained, init=init, files=files, frozen=frozen, quantize=self.quantize
            )
        log.warning("%s, so every rank loads it whole, and a checkpoint of it holds all its weights.", self._why_whole)
        return st.Model(build, files=files, frozen=frozen)


def _stop_at(generation_config: Any, ids: list[int]) -> None:
    """A base model knows only the end of a text, and would go on after the end of its turn."""
    known = generation_config.eos_token_id
    if isinstance(known, int):
        known = [known]
    generation_config.eos_token_id = list(dict.fromkeys([*(known or []), *ids])) or None
