"""The HTTP front end. It asks for a decision, and carries the request and its reply."""
