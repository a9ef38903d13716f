"""The models and their optimizers together: updates, gradient accumulation and evaluation passes."""
