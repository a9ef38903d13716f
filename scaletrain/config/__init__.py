"""The schema of a config, and how files and launchers feed into it."""
