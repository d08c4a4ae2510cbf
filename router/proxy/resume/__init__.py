"""Goes on with a cut stream on another replica. docs/resilience.md says which streams can."""
