"""A transformers checkpoint as a source of single tensors, so that no rank has to hold the whole model."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

import scaletrain as st

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


class Pretrained:
    """Called with a name in the model's state dict, it reads that tensor. `complete` says that it has them all."""

    def __init__(self, name: str) -> None:
        self.folder = Path(name)
        if not self.folder.is_dir():
            patterns = ["model.safetensors*", "model-*.safetensors", "*config.json"]
            self.folder = Path(snapshot_download(name, allow_patterns=patterns))
        with torch.device("meta"):
            model = self.blank()
        self.size = model.num_parameters()
        self.readers: dict[str, Callable[[], torch.Tensor]] = {}
        # transformers dequantizes some models as it loads them, and these can't be read one tensor at a time.
        if any(self.folder.glob("model.safetensors*")) and not getattr(model.config, "quantization_config", None):
            self.readers = st.open_weights(model, self.folder)
        tensors = model.state_dict(keep_vars=True)
        stored = {id(tensors[key]): key for key in self.readers}  # a tied weight is stored under one of its names
        self._tied = {key: stored[id(tensor)] for key, tensor in tensors.items() if id(tensor) in stored}
        self.complete = all(id(parameter) in stored for parameter in model.parameters())

    def blank(self) -> PreTrainedModel:
        """The model from its config alone, without the pretrained weights."""
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.folder))
        if (self.folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        return model

    def __call__(self, key: str) -> torch.Tensor | None:
        is_copy = ".modules_to_save." in key
        key = _PEFT_WRAPPERS.sub("", key.removeprefix("base_model.model."))
        if is_copy:  # it is no longer tied, so nothing else fills it
            key = self._tied.get(key, key)
        if key not in self.readers:
            return None
        return self.readers[key]()
