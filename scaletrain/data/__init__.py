"""Which examples each step and each rank gets."""
