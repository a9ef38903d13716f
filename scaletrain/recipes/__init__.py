"""Complete tasks to run or copy. They use the public names alone."""
