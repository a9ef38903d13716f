"""The training loop, its state, and how a run starts and resumes."""
