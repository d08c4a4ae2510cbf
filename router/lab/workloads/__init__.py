"""Traffic to measure with: seeded generators, recorded traces, and text for both."""
