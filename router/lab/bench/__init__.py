"""Open-loop measurement of any compatible endpoint, and comparison of the runs."""
