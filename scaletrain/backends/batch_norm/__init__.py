"""BatchNorm over the micro-batches that all ranks run together."""
