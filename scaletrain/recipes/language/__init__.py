"""The model side of the language-model recipes: loading, LoRA, packing and the loss."""

from importlib.util import find_spec

import scaletrain as st

if find_spec("transformers") is None:
    raise st.UsageError("This recipe needs the `recipes` extra, or: pip install transformers datasets")
