"""Finds and loads each model's tokenizer."""
