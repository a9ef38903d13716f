"""Momentum teachers and target networks: models that follow the weights of a trained one."""
