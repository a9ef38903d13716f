"""What the steps measure, and metrics.jsonl, where it is kept."""
