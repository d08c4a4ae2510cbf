"""From a credential to a tenant to a salt."""
