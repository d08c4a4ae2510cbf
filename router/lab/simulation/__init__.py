"""The production routing code and the simulated engine, in virtual time."""
