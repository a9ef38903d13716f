"""A loss over the whole global batch, at the memory of one micro-batch."""
