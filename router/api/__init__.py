"""What the APIs look like: routes, error shapes, stream events and usage. It knows no transport."""
