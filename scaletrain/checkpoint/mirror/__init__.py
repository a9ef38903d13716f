"""A second copy of a run's checkpoints, on any fsspec filesystem."""
