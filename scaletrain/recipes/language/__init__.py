"""The model side of the language-model recipes: loading, LoRA, packing and the loss."""
