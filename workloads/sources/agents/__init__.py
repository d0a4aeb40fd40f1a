"""Recorded sessions of agents. Each format is a module that reads it into `logs` (with text) or `blocks` (without)."""
