"""The test that a task gives on slices what it gives on whole sequences, before context parallelism trains it."""
