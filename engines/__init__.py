"""What is measured, and how it starts."""

PROJECT_VERSION = "0.1.0"  # pyproject.toml reads it here; containers that get only this package need it too
