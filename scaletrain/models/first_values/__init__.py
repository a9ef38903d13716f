"""How a model gets its first values: from its builder, from files, or on the meta device once it is sharded."""
