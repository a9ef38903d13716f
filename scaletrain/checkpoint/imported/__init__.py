"""Reads the checkpoints of other trainers, and works out which of their tensors are which of ours."""
