"""Which examples each step and each rank gets."""

STACK_ACTIVITY = "loading data"  # for hang reports
