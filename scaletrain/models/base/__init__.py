"""The frozen base model under LoRA: where it came from, its quantization, and what checkpoints leave out of it."""
