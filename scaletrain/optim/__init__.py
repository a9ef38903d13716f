"""Optimizers, parameter groups, learning-rate schedules, clipping and loss scaling."""
