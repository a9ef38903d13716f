"""Accelerate's state, this rank's device, the mesh's axes, and the collectives that steer a run."""
