"""The subcommands that search for a setting."""
