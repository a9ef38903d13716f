"""Models under context parallelism: readying them for slices, and the backward of a slice that counts nothing."""
