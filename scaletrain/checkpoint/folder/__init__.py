"""A run's folder of checkpoints: which it holds, whose they are, and which may be deleted."""
