"""The config described for its users: what each key means, and the JSON Schema for their editors."""
