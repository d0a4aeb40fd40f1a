"""Runs an engine inside a Slurm allocation: on one node or several, from an environment or from an image."""
