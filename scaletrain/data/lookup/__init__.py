"""Finds the examples of any step, without training."""
