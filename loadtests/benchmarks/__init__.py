"""Speed and memory figures. docs/benchmarks.md gives each command and its current result."""
