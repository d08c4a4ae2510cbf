"""Proves what a server does with salts, prompts and transfers."""
