"""A simulated vLLM: its scheduler and cache, and an HTTP server around them."""
