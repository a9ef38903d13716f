"""Metrics, samples and the console."""
