"""What each step computes: admission, cache blocks, and the rules that constrain a sequence's next token."""
