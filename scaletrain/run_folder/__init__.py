"""A run's folder over its life: where the run resumes from, and what it saves there."""
