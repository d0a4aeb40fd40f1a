"""`harness bisect`: finds the commit that made an engine slower, or broke it."""
