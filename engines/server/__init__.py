"""What the harness asks of a running server, other than to generate."""
