"""Plain weight files: loading them into a model, and exporting a consolidated checkpoint."""
