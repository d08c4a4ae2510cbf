"""The `audit`, `demo` and `explain` commands."""
