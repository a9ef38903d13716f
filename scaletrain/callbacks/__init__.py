"""The built-in callbacks: logging, checkpointing, evaluation, early stopping, EMA and profiling."""
