"""Lets the task's own code read and write parameters as in plain torch, sharded or not."""
