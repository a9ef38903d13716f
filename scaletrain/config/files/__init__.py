"""Config files: JSON and YAML, and the lines that their keys stand on."""
