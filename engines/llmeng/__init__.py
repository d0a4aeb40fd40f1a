"""The in-tree inference engine: an HTTP process in front of a step loop. Run it with `python -P -m engines.llmeng`."""
