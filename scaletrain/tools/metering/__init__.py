"""What a traced step is given and what watches it: its memory, its operations, and the axes that it can use."""
