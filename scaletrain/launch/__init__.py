"""Starting and stopping ranks: SLURM, subprocesses, signals and time limits."""
