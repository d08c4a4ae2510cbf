"""Settings: their schema, and reading them from flags, variables and a file."""
