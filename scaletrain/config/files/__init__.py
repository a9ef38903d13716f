"""Config files: JSON and YAML, the lines that their keys stand on, and the JSON Schema for editors."""
