"""Occupancy and load, shared between routers through Redis."""
