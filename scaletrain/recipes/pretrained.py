"""A transformers checkpoint as a source of single tensors, so that no rank has to hold the whole model."""

import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel


class Pretrained:
    def __init__(self, name: str) -> None:
        patterns = ["model.safetensors*", "model-*.safetensors", "*config.json"]
        self.folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns))
        self.files: dict[str, Path] = {}
        for path in self.weight_files():
            with safe_open(path, "pt") as file:
                self.files |= dict.fromkeys(file.keys(), path)
        with torch.device("meta"):
            model = self.blank()
        self.prefix, self.size = f"{model.base_model_prefix}.", model.num_parameters()
        # transformers rearranges or dequantizes some tensors as it loads them, and these can't be read one by one.
        named_alike = all(self.stored_name(key) for key, _ in model.named_parameters())
        self.complete = named_alike and not getattr(model.config, "quantization_config", None)

    def weight_files(self) -> set[Path]:
        """Those that transformers would read. An earlier save may have left others beside them."""
        if (single := self.folder / "model.safetensors").exists():
            return {single}
        index = self.folder / "model.safetensors.index.json"
        names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
        return {self.folder / name for name in names}

    def blank(self) -> PreTrainedModel:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.folder))
        if (self.folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        return model

    def stored_name(self, key: str) -> str | None:
        key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")  # peft's additions
        return next((name for name in (key, key.removeprefix(self.prefix)) if name in self.files), None)

    def __call__(self, key: str) -> torch.Tensor | None:
        if (name := self.stored_name(key)) is None:
            return None
        with safe_open(self.files[name], "pt") as file:
            return file.get_tensor(name)
