"""What engines need to run any torch optimizer on shards."""
