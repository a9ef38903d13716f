"""Builds the task's models: meta-device init, blocks, activation checkpointing and compiling."""
