"""Follows whether each server is alive and working."""
