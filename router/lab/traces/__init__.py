"""Reads recorded traffic, in each of the public formats, as a workload."""
