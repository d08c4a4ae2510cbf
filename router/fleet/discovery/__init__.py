"""Finds the replicas."""
