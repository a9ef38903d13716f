"""Mixtures of datasets, and sampling weights."""
