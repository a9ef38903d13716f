"""The planner's search among layouts: sizes of the context and tensor axes, simplest first."""
