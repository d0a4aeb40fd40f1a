"""Runs jobs on a Slurm cluster, whose nodes share this machine's files."""
