"""The `torch.optim.lr_scheduler` classes that a config names."""
