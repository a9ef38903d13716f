"""Holds `python -m scaletrain.cluster.port`, which users' batch scripts call."""
