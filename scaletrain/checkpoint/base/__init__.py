"""The base model under LoRA, which a checkpoint refers to and doesn't hold."""
