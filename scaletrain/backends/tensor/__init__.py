"""Tensor parallelism: the plan, the split layers and their collectives, and the test of the split model."""
