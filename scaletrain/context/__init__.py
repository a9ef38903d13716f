"""Context parallelism: each rank of a group runs the model on a slice of every sequence."""
