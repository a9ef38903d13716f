"""One module for each subcommand. Its docstring is the command's help."""
