"""Context parallelism in a step: setting the models up for it, testing them, and slices that count nothing."""
