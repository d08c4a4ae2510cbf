"""Decides what becomes of a request. It knows no transport; `Decider.decide` is the place to start."""
