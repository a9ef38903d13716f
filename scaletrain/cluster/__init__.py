"""Ranks, devices and launching."""
